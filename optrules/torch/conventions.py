"""Changes a stack so that torch's words mean in it what they mean in torch."""

from collections.abc import Mapping

from optrules.calling.rules import Rule, Wrapper
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import Adjustment, Layer, Stack
from optrules.toolkit import Inner, PerParameter, State, Tensor, wrapper
from optrules.torch.branches import decay_option
from optrules.torch.param_groups import GroupOptions
from optrules.wrappers.scaling import scale_gradient


def apply(stack: Stack, group_options: Mapping[Parameter, GroupOptions]) -> None:
    """Give a stack torch's conventions, and each parameter what its group sets."""
    for layer in stack.all_layers:
        is_open = layer.options.get("as_torch", False) is None
        is_old = any(group_options[p].is_old for p in layer.chosen)
        if is_open and not is_old and not _would_lose_rate(layer, stack):
            options = {**layer.options, "as_torch": True}
            layer.rule = Rule(layer.definition, options, layer.rule.inner)
        changed = [p for p in layer.chosen if _decay_wrapper(group_options[p]) == layer.scope]
        if changed and (option := decay_option(layer)):
            rates = dict.fromkeys(layer.chosen, layer.options[option])
            rates |= {p: group_options[p].options["weight_decay"] for p in changed}
            kind = _l2 if option == "l2" else _decoupled
            layer.rule, layer.numbers = kind(layer.rule.inner, {"*": 1}), {"rates": rates}
    for leaf in stack.leaves:
        base = leaf.layers[-1]
        each = {x: Adjustment(x.rate_factor, x.options) for x in set(group_options.values())}
        if base.definition.joint:  # `Grouping` sees to it that the groups agree on the rest.
            first, free = group_options[base.chosen[0]].options, base.definition.by_parameter
            for x in each:
                options = {
                    name: (x.options if name in free else first).get(name)
                    for name in {*x.options, *first}
                }
                each[x] = Adjustment(
                    x.rate_factor, {k: v for k, v in options.items() if v is not None}
                )
        base.adjustments = {p: each[group_options[p]] for p in base.chosen}
        leaf.layers[-1:-1] = _decays(base, group_options)
    if climbing := [p for p in stack.trained if "maximize" in group_options[p].options]:
        for layer in (x for x in stack.all_layers if x.definition.needs_loss):
            raise ValueError(
                f"{layer.scope} expects its loss to fall, so it cannot maximize. Negate the loss."
            )
        rule = scale_gradient(stack.layers[0].rule, -1)
        stack.layers.insert(0, Layer(rule, "maximize", climbing))


def _would_lose_rate(layer: Layer, stack: Stack) -> bool:
    """torch's Rprop reads its rate once, so it would not follow a schedule or `plateau`."""
    names = [x.definition.name for x in stack.all_layers]
    is_constant = type(layer.options.get("learning_rate")) is float and "plateau" not in names
    return layer.definition.name == "rprop" and not is_constant


def _decay_wrapper(group_options: GroupOptions) -> str | None:
    """The scope of the wrapper whose rate these options change."""
    layer = group_options.branch.decay
    return layer.scope if layer and "weight_decay" in group_options.options else None


def _decays(base: Layer, group_options: Mapping[Parameter, GroupOptions]) -> list[Layer]:
    """torch's `weight_decay`, for a rule that has none."""
    rates: dict[Wrapper[...], dict[Parameter, Tensor]] = {_l2: {}, _decoupled: {}}
    for p in base.chosen:
        branch, options = group_options[p].branch, group_options[p].options
        if "weight_decay" in options and not (branch.has_decay or branch.decay):
            kind = _decoupled if options.get("decoupled_weight_decay") else _l2
            rates[kind][p] = options["weight_decay"]
    return [
        Layer(kind(base.rule, {"*": 1}), f"{base.scope}{kind!r}", list(x), numbers={"rates": x})
        for kind, x in rates.items()
        if x
    ]


@wrapper(alike=True, any_shape=True)
def _l2(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    rates: PerParameter,
) -> list[Tensor]:
    return inner([g + rate * p for p, g, rate in zip(params, grads, rates, strict=True)])


@wrapper(alike=True, any_shape=True)
def _decoupled(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    rates: PerParameter,
) -> list[Tensor]:
    each = zip(params, inner(grads, follow=True), rates, strict=True)
    return [step - inner.learning_rate_of(p) * rate * p for p, step, rate in each]
