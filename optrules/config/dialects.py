"""What other libraries' optimizer classes and their keys mean here.

The tables follow torch 2.13, DeepSpeed 0.20, mmengine 0.10 and Keras 3.16.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optrules.defining.kinds import Choice


class Option(NamedTuple):
    """Sets the rule's option, or one for each item of a pair. Two keys for one option add up.

    If it has `meanings`, they give our value for each of the library's.
    """

    name: str | tuple[str, str]
    default: Any
    meanings: dict[str | None, object] | None = None

    def value(self, key: str, given: object) -> object:
        if self.meanings is None:
            return given
        return self.meanings[Choice(tuple(self.meanings)).clean(given, key)]


class Wrap(NamedTuple):
    """Unless it is 0 or null, it is the option of a wrapper. Earlier keys go further out.

    A flag sets that option to `if_true`.
    """

    wrapper: str
    option: str
    neutral: float = 0
    if_true: float | None = None


class Only(NamedTuple):
    """It has no counterpart, so it must have the value that does nothing."""

    value: Any


class Switch(NamedTuple):
    """When it has this value, the other keys are read by another table. The first one counts."""

    value: bool
    table: "Table"


Meaning = Option | Wrap | Only | Switch | None


class Table(NamedTuple):
    """`fixed` has the options that the library does not offer. A key of None is passed over."""

    rule: str
    keys: dict[str, Meaning]
    fixed: dict[str, object] = {}  # noqa: RUF012


def _rate(default: float) -> Option:
    return Option("learning_rate", default)


def _epsilon(default: float) -> Option:
    return Option("epsilon", default)


def _same(**defaults: object) -> dict[str, Option]:
    return {name: Option(name, default) for name, default in defaults.items()}


def _torch(rule: str, fixed: Mapping[str, object] | None = None, /, **keys: Meaning) -> Table:
    common = dict.fromkeys(["foreach", "fused", "capturable", "differentiable"])
    climbing = Wrap("scale_gradient", "factor", if_true=-1)
    return Table(
        rule, common | {"maximize": climbing, "params": Only(None)} | keys, dict(fixed or {})
    )


def _with_decay_switch(
    rule: str, fixed: Mapping[str, object] | None = None, /, **keys: Meaning
) -> Table:
    decoupled = _torch(rule, fixed, **keys, weight_decay=_DECAY, decoupled_weight_decay=None)
    return _torch(
        rule, fixed, **keys, weight_decay=_L2, decoupled_weight_decay=Switch(True, decoupled)
    )


_L2, _DECAY = Wrap("penalty", "l2"), Wrap("weight_decay", "rate")
_ACCUMULATE, _CLIP = Wrap("accumulate", "every", neutral=1), Wrap("clip", "max_norm")
_MOMENTS = {"betas": Option(("beta1", "beta2"), (0.9, 0.999)), "eps": _epsilon(1e-8)}
_ADAM = {"lr": _rate(1e-3), **_MOMENTS, **_same(amsgrad=False)}
_OUTSIDE_ROOT, _AS_TORCH = {"epsilon_in_root": False}, {"as_torch": True}

TORCH = {
    "SGD": _torch(
        "sgd",
        _AS_TORCH,
        lr=_rate(1e-3),
        **_same(momentum=0, nesterov=False),
        dampening=Only(0),
        weight_decay=_L2,
    ),
    "Adam": _with_decay_switch("adam", **_ADAM),
    "AdamW": _torch(
        "adamw", **_ADAM, **_same(weight_decay=0.01), decoupled_weight_decay=Only(True)
    ),
    "Adamax": _torch("adamax", lr=_rate(2e-3), **_MOMENTS, weight_decay=_L2),
    "NAdam": _with_decay_switch("nadam", lr=_rate(2e-3), **_MOMENTS, **_same(momentum_decay=4e-3)),
    "RAdam": _with_decay_switch("radam", _AS_TORCH, lr=_rate(1e-3), **_MOMENTS),
    "RMSprop": _torch(
        "rmsprop",
        _OUTSIDE_ROOT | _AS_TORCH,
        lr=_rate(0.01),
        alpha=Option("rho", 0.99),
        eps=_epsilon(1e-8),
        **_same(momentum=0, centered=False),
        weight_decay=_L2,
    ),
    "Adagrad": _torch(
        "adagrad",
        _OUTSIDE_ROOT,
        lr=_rate(0.01),
        eps=_epsilon(1e-10),
        lr_decay=Only(0),
        initial_accumulator_value=Only(0),
        weight_decay=_L2,
    ),
    "Adadelta": _torch(
        "adadelta", lr=_rate(1), **_same(rho=0.9), eps=_epsilon(1e-6), weight_decay=_L2
    ),
    "Rprop": _torch(
        "rprop",
        _AS_TORCH,
        lr=_rate(0.01),
        etas=Option(("eta_minus", "eta_plus"), (0.5, 1.2)),
        step_sizes=Option(("min_step_size", "max_step_size"), (1e-6, 50)),
    ),
    "Muon": _torch(
        "muon",
        _AS_TORCH,
        lr=_rate(1e-3),
        momentum=Option("beta", 0.95),
        eps=_epsilon(1e-7),
        **_same(weight_decay=0.1, nesterov=True, ns_steps=5),
        ns_coefficients=Only((3.4445, -4.775, 2.0315)),
        adjust_lr_fn=Option(
            "match_adam", None, {None: False, "original": False, "match_rms_adamw": True}
        ),
    ),
}


def _deepspeed(table: Table, **keys: Meaning) -> Table:
    ignored = dict.fromkeys(["adam_w_mode", "torch_adam", "set_grad_none", "fp32_optimizer_states"])
    return table._replace(keys=table.keys | ignored | {"bias_correction": Only(True)} | keys)


# Its Adam is AdamW unless told otherwise. Only torch's class has a decay by default.
_FUSED_ADAMW = _deepspeed(
    TORCH["AdamW"], **_same(weight_decay=0), torch_adam=Switch(True, _deepspeed(TORCH["AdamW"]))
)
_LION = {"lr": _rate(1e-3), "betas": _MOMENTS["betas"], **_same(weight_decay=0)}
# Any other class is torch's, except for its own Muon.
DEEPSPEED = {name: x for name, x in TORCH.items() if name != "Muon"} | {
    "Adam": _FUSED_ADAMW._replace(
        keys=_FUSED_ADAMW.keys | {"adam_w_mode": Switch(False, _deepspeed(TORCH["Adam"]))}
    ),
    "AdamW": _FUSED_ADAMW,
    "Lion": Table("lion", {**_LION, "set_grad_none": None}),
}
# Keys that stand beside the optimizer's block.
DEEPSPEED_FILE = {"gradient_accumulation_steps": _ACCUMULATE, "gradient_clipping": _CLIP}
TORCHTUNE_FILE = {"gradient_accumulation_steps": _ACCUMULATE, "clip_grad_norm": _CLIP}
TRAINER_FILE = {"gradient_accumulation_steps": _ACCUMULATE, "max_grad_norm": _CLIP}

MMENGINE_WRAPPER = {"accumulative_counts": _ACCUMULATE}
MMENGINE_CLIPS: dict[str, dict[str, Meaning]] = {
    "norm": {"max_norm": _CLIP, "norm_type": Only(2), "foreach": None},
    "value": {"clip_value": Wrap("clip_value", "limit"), "foreach": None},
}


def _keras(rule: str, fixed: Mapping[str, object] | None = None, /, **keys: Meaning) -> Table:
    common: dict[str, Meaning] = {
        "learning_rate": _rate(1e-3),
        "gradient_accumulation_steps": _ACCUMULATE,
        "clipnorm": Wrap("clip_each", "max_norm"),
        "global_clipnorm": _CLIP,
        "clipvalue": Wrap("clip_value", "limit"),
        "weight_decay": _DECAY,
        "use_ema": Only(False),
        "loss_scale_factor": Only(None),
        **dict.fromkeys(["name", "jit_compile", "is_legacy_optimizer"]),
        # These act only with use_ema.
        **dict.fromkeys(["ema_momentum", "ema_overwrite_frequency"]),
    }
    return Table(rule, common | keys, dict(fixed or {}))


_KERAS_MOMENTS = _same(beta1=0.9, beta2=0.999, epsilon=1e-7)
_KERAS_ADAM = _KERAS_MOMENTS | _same(amsgrad=False)
_ON_THE_RATE = {"bias_correction": "rate"}

KERAS = {
    "SGD": _keras("sgd", learning_rate=_rate(0.01), **_same(momentum=0, nesterov=False)),
    "Adam": _keras("adam", _ON_THE_RATE, **_KERAS_ADAM),
    "AdamW": _keras("adamw", _ON_THE_RATE, **_KERAS_ADAM, **_same(weight_decay=0.004)),
    "Adamax": _keras("adamax", {"epsilon_in_max": False}, **_KERAS_MOMENTS),
    "Nadam": _keras("nadam", {"momentum_decay": 1}, **_KERAS_MOMENTS),
    "RMSprop": _keras("rmsprop", **_same(rho=0.9, momentum=0, epsilon=1e-7, centered=False)),
    "Adagrad": _keras("adagrad", epsilon=_epsilon(1e-7), initial_accumulator_value=_epsilon(0.1)),
    "Adadelta": _keras("adadelta", **_same(rho=0.95, epsilon=1e-7)),
    "Lion": _keras("lion", {"weight_decay": 0}, **_same(beta1=0.9, beta2=0.99)),
}
