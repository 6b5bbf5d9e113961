"""Refuses a stack that would take one rank's shard of a model for the whole."""

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from optrules.calling.rules import Rule
from optrules.plan.dataflow import NO_PARAMETER, REDUCTIONS, Dataflow

_NEED_WHOLE_TENSORS = (*REDUCTIONS, "norm_root", "norm_unit", "call")


def refuse_flattened(rule: Rule[...], flow: Dataflow, tensors: list[torch.Tensor]) -> None:
    """FSDP1 gives each rank a slice of the parameters, laid end to end."""
    flattened = any(getattr(x, "_fsdp_flattened", False) for x in tensors)
    reduces = any(x.op in _NEED_WHOLE_TENSORS and x.owner is not None for x in flow.nodes)
    if flattened and has_ranks() and (reduces or spans_tensors(flow)):
        raise ValueError(
            f"{rule!r} needs whole tensors, but FullyShardedDataParallel gives each rank a slice. "
            "Use a rule that works element by element, and clip with model.clip_grad_norm_."
        )


def watch_for_zero(
    optimizer: torch.optim.Optimizer, rule: Rule[...], flow: Dataflow
) -> RemovableHandle | None:
    """Nothing tells an optimizer that ZeRO holds it, but ZeRO's own step can be seen.

    Returns a handle whose `remove` ends the watch, or None.
    """
    if not has_ranks() or not spans_tensors(flow):
        return None
    watched, text = id(optimizer), repr(rule)

    def refuse(outer: torch.optim.Optimizer, *_: object) -> None:
        is_zero = any(x.__name__ == "ZeroRedundancyOptimizer" for x in type(outer).__mro__)
        if is_zero and id(getattr(outer, "optim", None)) == watched:
            raise ValueError(
                f"{text} needs all the gradients, but ZeroRedundancyOptimizer gives each rank only "
                "some. Use a rule that steps each tensor alone, and clip with clip_grad_norm_."
            )

    return register_optimizer_step_pre_hook(refuse)


def has_ranks() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and (distributed.get_world_size() > 1)
    )


def spans_tensors(flow: Dataflow) -> bool:
    """Whether anything for the whole model, or for another tensor, depends on a tensor."""
    uses = [(node.owner, x) for node in flow.nodes for x in node.args]
    uses += [(write.owner, write.value) for write in flow.writes]
    uses += [(None, x.condition) for x in flow.requirements]
    pairs = {(user, flow.nodes[x].owner) for user, x in uses}
    return any(used is not None and used != user and used < NO_PARAMETER for user, used in pairs)
