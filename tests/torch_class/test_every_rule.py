"""For every rule and wrapper, what can happen to a torch optimizer leaves its run as it was."""

import copy

import pytest
from catalogue import DEFINITIONS, FROM_PARAMETERS, NOT_ON_ARRAYS, VARIED, build
from harness import assert_close, normal, slow_unless

import optrules

torch = pytest.importorskip("torch")
SHAPES = {"a": (12, 6), "b": (6,), "c": (6, 12)}
LEFT_OUT = [*FROM_PARAMETERS, *NOT_ON_ARRAYS, *optrules.distributed.__all__]
pytestmark = [
    pytest.mark.needs_torch,
    pytest.mark.slow_on_oldest,
    pytest.mark.parametrize(
        "definition",
        [slow_unless(x.name in VARIED, x) for x in DEFINITIONS if x.name not in LEFT_OUT],
        ids=lambda x: x.name,
    ),
]


def made(definition, **options):
    params = [torch.tensor(x, requires_grad=True) for x in normal(0, SHAPES.values())]
    named = dict(zip(SHAPES, params, strict=True))
    return optrules.torch.Optimizer(build(definition), named, **options), params


def train(optimizer, params, steps):
    """The first tensor starts late, and the last one misses steps."""
    for step in steps:
        grads, is_used = normal(step + 1, SHAPES.values()), [step > 1, True, step % 3 != 1]
        terms = [(p * torch.tensor(g)).sum() for p, g in zip(params, grads, strict=True)]
        optimizer.zero_grad()
        sum(x for x, used in zip(terms, is_used, strict=True) if used).backward()
        optimizer.step(loss=1.0)
    return [p.detach().numpy().copy() for p in params]


def with_weights_of(run, params):
    for p, q in zip(run[1], params, strict=True):
        p.data.copy_(q)
    return run


def test_it_goes_on_from_a_state_dict_a_checkpoint_or_other_state_tensors(definition, tmp_path):
    wanted, run = train(*made(definition), range(7)), made(definition)
    train(*run, [0])  # The first tensor has no state yet.
    saved, run = copy.deepcopy(run[0].state_dict()), with_weights_of(made(definition), run[1])
    run[0].load_state_dict(saved)
    train(*run, [1, 2])
    for slots in run[0].state.values():
        slots.update({key: x.clone() for key, x in slots.items()})
    train(*run, [3])
    optrules.save(tmp_path / "run", run[0])
    optrules.load(tmp_path / "run", (run := made(definition))[0])
    train(*run, [4])
    assert_close(train(*copy.deepcopy(run), [5, 6]), wanted)


def test_it_steps_alike_in_the_backward_pass_or_is_refused(definition):
    try:
        run = made(definition, in_backward=True)
    except ValueError as error:
        assert "all the gradients at once" in str(error)
    else:
        assert_close(train(*run, range(7)), train(*made(definition), range(7)))
