"""torch's words mean in `optrules.torch.Optimizer` what they mean in `torch.optim`."""

import copy
from functools import partial

import numpy as np
import pytest
from harness import Run, assert_close, assert_same_steps, finish, normal, python
from hypothesis import given, settings
from hypothesis import strategies as st

import optrules
from optrules import adam, adamw, muon, partition, sgd, weight_decay

pytestmark = pytest.mark.needs_torch
torch = pytest.importorskip("torch")
Optimizer, schedulers = optrules.torch.Optimizer, torch.optim.lr_scheduler

SHAPES = [(3, 4), (4,), (), (2, 3)]
MOMENTS = {"betas": [(0.9, 0.999), (0.5, 0.7)], "eps": [1e-8, 0.1]}
SWITCH = {"decoupled_weight_decay": [False, True]}
# By torch's name: our rule, and some values of each option. All take the `COMMON` ones too.
CLASSES = {
    "SGD": ("sgd", {"momentum": [0.9, 0.3], "nesterov": [False, True]}),
    "Adam": ("adam", MOMENTS | SWITCH | {"amsgrad": [False, True]}),
    "AdamW": ("adamw", MOMENTS),
    "Adamax": ("adamax", MOMENTS),
    "NAdam": ("nadam", MOMENTS | SWITCH | {"momentum_decay": [0.004, 0.3]}),
    "RAdam": ("radam", MOMENTS | SWITCH),
    "Adagrad": ("adagrad", {"eps": [1e-10, 0.1]}),
    "Adadelta": ("adadelta", {"rho": [0.9, 0.5], "eps": [1e-6, 0.1]}),
    "RMSprop": (
        "rmsprop",
        {"alpha": [0.99, 0.5], "eps": [0.1], "momentum": [0.5, 0.9], "centered": [False, True]},
    ),
    "Rprop": ("rprop", {"etas": [(0.5, 1.2), (0.3, 1.5)], "step_sizes": [(1e-6, 50)]}),
}
COMMON = {"lr": [0.1, 0.003], "weight_decay": [0, 0.2], "maximize": [False, True]}
SCHEDULERS = [
    lambda x: schedulers.StepLR(x, 2, 0.1),
    lambda x: schedulers.LambdaLR(x, lambda k: k % 3 / 2),
    lambda x: schedulers.OneCycleLR(
        x, [0.1, 0.01], total_steps=12, cycle_momentum=bool({"betas", "momentum"} & {*x.defaults})
    ),
]


def tensors(shapes=SHAPES, dtype="float64"):
    return [torch.tensor(x, requires_grad=True) for x in normal(0, shapes, dtype)]


def zero():
    return torch.zeros(1, dtype=torch.float64, requires_grad=True)


def trained(optimizer, params, presence, scheduler=None):
    for seed, row in enumerate(presence, 1):
        grads = normal(seed, [p.shape for p in params])
        for p, g, is_present in zip(params, grads, row, strict=False):
            p.grad = torch.tensor(g, dtype=p.dtype) if is_present else None
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [p.detach().numpy() for p in params]


def repeat(optimizer, steps, *params):
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize("name", CLASSES)
@settings(max_examples=3)
@given(data=st.data())
def test_any_groups_scheduler_and_missing_gradients(name, data):
    text, own = CLASSES[name]
    choices = {k: x for k, x in (COMMON | own).items() if (name, k) != ("Rprop", "weight_decay")}
    options = st.fixed_dictionaries({key: st.sampled_from(x) for key, x in choices.items()})
    first, second = data.draw(options), data.draw(options)
    schedule = data.draw(st.sampled_from(SCHEDULERS))
    presence = np.random.default_rng(data.draw(st.integers(0, 99))).random((10, 4)) < 0.7
    ends = []
    for make in (getattr(torch.optim, name), partial(Optimizer, optrules.from_config(text))):
        params = tensors()
        optimizer = make([{"params": params[:2]}, {"params": params[2:], **second}], **first)
        ends.append(trained(optimizer, params, presence, schedule(optimizer)))
    assert_same_steps(ends[1], ends[0], normal(0, SHAPES), 1e-6)


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_muon_takes_torchs_steps(adjust, imported):
    shapes, ends = [(64, 16), (16, 64)], []
    options = {"lr": 0.02, "momentum": 0.8, "weight_decay": 0.1, "adjust_lr_fn": adjust}
    block = optrules.from_config({"_target_": "torch.optim.Muon", **options})
    for make in (
        lambda x: torch.optim.Muon(x, **options),
        lambda x: Optimizer(block, x) if imported else Optimizer(muon, x, **options),
    ):
        optimizer = make(params := tensors(shapes))
        scheduler = schedulers.OneCycleLR(optimizer, 0.02, total_steps=8)
        ends.append(trained(optimizer, params, [[1, 1], [0, 1], [1, 1], [1, 0]], scheduler))
    for theirs, ours, start in zip(*ends, normal(0, shapes), strict=True):
        # torch iterates in bfloat16.
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs - start)


def test_muon_steps_each_matrix_of_a_stack_and_decays_a_vector():
    stack, vector = tensors([(4, 64, 16), (3,)])
    each = [x.detach().clone().requires_grad_() for x in stack]
    stack.grad, vector.grad = torch.tensor(normal(1, [stack.shape])[0]), torch.zeros_like(vector)
    for x, g in zip(each, stack.grad, strict=True):
        x.grad = g
    start = vector.detach().clone()
    Optimizer(muon, [stack, vector, *each], lr=0.5, weight_decay=0.1).step()
    torch.testing.assert_close(stack, torch.stack(each))
    torch.testing.assert_close(vector, 0.95 * start)


def test_a_late_tensor_and_a_rare_one_move_at_the_rate():
    early, late, rare = zero(), zero(), zero()
    optimizer = Optimizer(adamw(weight_decay=0), [early, rare], lr=1e-3)
    repeat(optimizer, 3000, early)
    optimizer.add_param_group({"params": [late]})
    for _ in range(100):
        repeat(optimizer, 1, late, rare)
        late.grad = rare.grad = None
        repeat(optimizer, 19)
    assert_close([late.item(), rare.item()], [-0.1, -0.1], 1e-6)


def test_momentum_stops_with_the_rate():
    optimizer = Optimizer(sgd, [p := zero()], lr=0.1, momentum=0.9)
    scheduler = schedulers.StepLR(optimizer, 2, 0.1)
    for _ in range(4):
        repeat(optimizer, 1, p), scheduler.step()
    optimizer.param_groups[0]["lr"] = 0
    repeat(optimizer, 50)
    assert_close(p.item(), -0.35149)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_a_frozen_tensor_has_no_state_and_any_dtype(dtype):
    frozen, p = torch.ones(1000, 1000, dtype=dtype), torch.ones(3, requires_grad=True)
    optimizer = Optimizer(adamw, [frozen, p])
    repeat(optimizer, 2, p)
    assert list(optimizer.state) == [p]
    assert set(optimizer.state_dict()["state"]) == {1}
    if dtype == torch.float32:
        repeat(optimizer, 1, frozen.requires_grad_())
        assert_close(frozen[0, 0].item(), 1 - 1e-3 - 1e-5, 1e-6)


def test_each_part_of_a_partition_is_a_group_with_its_real_rate():
    layer = torch.nn.Linear(2, 2).double()
    rule = partition({"weight": muon}, adamw(weight_decay=0))
    optimizer, start = Optimizer(rule, layer.named_parameters()), layer.bias.detach().clone()
    assert [x["lr"] for x in optimizer.param_groups] == [0.02, 1e-3]
    schedulers.OneCycleLR(optimizer, 5e-4, total_steps=9, div_factor=1)
    repeat(optimizer, 1, *layer.parameters())
    assert_close((layer.bias - start).tolist(), [-5e-4] * 2, 1e-6)


def test_a_groups_decay_reaches_the_wrapper_and_names_outlast_a_new_group():
    layers = [torch.nn.Linear(1, 1).double() for _ in range(3)]
    rule = weight_decay(sgd(learning_rate=1), 0.5, only="weight")
    optimizer = Optimizer(rule, layers[0].named_parameters())
    optimizer.add_param_group({"params": layers[1].named_parameters()})
    optimizer.add_param_group({"params": layers[2].named_parameters(), "weight_decay": 0})
    params = [p for layer in layers for p in layer.parameters()]
    for p in params:
        p.data.fill_(1)
        p.grad = torch.zeros_like(p)
    optimizer.step()
    assert [p.item() for p in params] == [0.5, 1, 0.5, 1, 1, 1]


def test_a_selector_may_be_a_tensor_and_metrics_skip_an_empty_group():
    a, b = zero(), zero()
    groups = [{"params": [], "lr": 7}, {"params": [a, b], "lr": 0.5}]
    optimizer = Optimizer(optrules.freeze(sgd, only=[a]), groups)
    repeat(optimizer, 1, a, b)
    assert (a.item(), b.item(), optrules.metrics(optimizer)["learning_rate"]) == (0, -0.5, 0.5)


@pytest.mark.parametrize("has_dlpack_api", [True, False])
def test_a_lazily_negated_gradient_keeps_its_sign(has_dlpack_api, monkeypatch):
    """Nothing but the sign tells these two gradients apart."""
    if not has_dlpack_api:  # As before torch 2.10.
        monkeypatch.setattr("optrules.arrays.dlpack.reader_for", lambda _: 0)
    p, absent, z = torch.zeros(2, requires_grad=True), zero(), torch.tensor([1j, 2j])
    optimizer = Optimizer(sgd, [absent, p], lr=1)
    for sign in (1, 1, -1, -1, 1, -1):
        before, p.grad = p.detach().clone(), z.imag if sign > 0 else z.conj().imag
        optimizer.step()
        assert (before - p).tolist() == [sign, 2 * sign]


def test_lazily_negated_state_keeps_its_sign():
    optimizer = Optimizer(sgd, [p := torch.zeros(2, requires_grad=True)], lr=1, momentum=0.5)
    repeat(optimizer, 1, p)
    slots = optimizer.state[p]
    slots["momentum_buffer"] = torch._neg_view(slots["momentum_buffer"])
    repeat(optimizer, 1, p)
    assert p.tolist() == [-1.5, -1.5]


def test_a_checkpoint_keeps_the_schedulers_rate(tmp_path):
    old, new = (Optimizer(adam, [zero()], lr=0.01) for _ in range(2))
    old.param_groups[0]["lr"] = 0.00125
    optrules.save(tmp_path / "run", old), optrules.load(tmp_path / "run", new)
    assert new.param_groups[0]["lr"] == 0.00125


@pytest.mark.slow_on_oldest
def test_a_shard_is_not_taken_for_the_whole(tmp_path):
    (tmp_path / "ranks.py").write_text(f"""
import functools, pytest, torch, optrules, optrules.torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

def rank(number):
    store = "file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
    rule, model = optrules.clip(optrules.sgd, 0.1), torch.nn.Linear(2, 2)
    make = functools.partial(optrules.torch.Optimizer, rule)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), make).step()
    sharded = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="FullyShardedDataParallel"):
        make(sharded.parameters())
    optrules.torch.Optimizer(optrules.adam, sharded.parameters())
    torch.distributed.destroy_process_group()

torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
print("refused")
""")
    assert python(str(tmp_path / "ranks.py")) == "refused\n"


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize(
    "own", [{"weight_decay": 0}, {"weight_decay": 0.1, "maximize": True}, {"maximize": False}]
)
def test_a_groups_options_replace_those_of_an_imported_block(name, own):
    options, ends = {"lr": 0.1, "weight_decay": 0.1, "maximize": True}, []
    block = optrules.from_config({"_target_": f"torch.optim.{name}", **options})
    for make in (partial(Optimizer, block), partial(getattr(torch.optim, name), **options)):
        params = tensors()
        optimizer = make([{"params": params[:2]}, {"params": params[2:], **own}])
        ends.append(trained(optimizer, params, np.ones((3, 4))))
        assert optimizer.param_groups[0]["weight_decay"] == 0.1
    assert_same_steps(*ends, normal(0, SHAPES), 1e-9)


def test_a_part_that_starts_late_joins_the_schedule():
    a, b = zero(), zero().requires_grad_(False)
    each = sgd(learning_rate=optrules.schedules.linear(1, 0, 10))
    optimizer = Optimizer(partition({"a": each}, each), {"a": a, "b": b})
    repeat(optimizer, 9, a)
    repeat(optimizer, 1, b.requires_grad_())
    assert_close(b.item(), -0.1)


def test_a_decay_that_the_wrapper_cannot_give_is_refused():
    rule = weight_decay(sgd, 0.1, exclude="b")
    for own in ({"weight_decay": 0.5}, {"decoupled_weight_decay": False}):
        with pytest.raises(ValueError, match="cannot give parameter group 1"):
            Optimizer(rule, [{"params": [("a", zero())]}, {"params": [("b", zero())], **own}])


def test_later_changes_and_other_spellings_count(tmp_path):
    a, b = zero(), zero()
    optimizer = Optimizer(optrules.rmsprop, [{"params": [a], "alpha": 0.9}], lr=1, rho=0.99)
    optimizer.defaults["lr"] = 0.5
    optimizer.add_param_group({"params": [b]})
    optimizer.param_groups[0]["eps"] = optimizer.param_groups[1]["eps"] = 1.0
    optimizer.param_groups[1]["maximize"] = True
    optrules.save(tmp_path / "run", optimizer)
    optimizer.param_groups[1]["maximize"] = False
    optrules.load(tmp_path / "run", optimizer)
    repeat(optimizer, 1, a, b)
    assert_close([a.item(), b.item()], [-1 / (0.1**0.5 + 1), 0.5 / 1.1])


def test_no_state_is_taken_or_changed_while_the_parameters_are_averages():
    optimizer = Optimizer(optrules.ema(sgd), [p := zero()])
    repeat(optimizer, 2, p)
    with optrules.averaged(optimizer):
        for action in (optimizer.step, optimizer.state_dict, lambda: copy.deepcopy(optimizer)):
            with pytest.raises(RuntimeError, match="inside `averaged`"):
                action()


def test_a_run_from_format_1_keeps_its_mathematics():
    rule, params = optrules.max_norm(optrules.radam(epsilon=0.1), 0.5), tensors([(3, 4)])
    optimizer, run = Optimizer(rule, params), Run(rule, *normal(0, [(3, 4)]))
    saved = optimizer.state_dict()
    slots = {"radam.m": torch.zeros(3, 4).double(), "radam.v": torch.zeros(3, 4).double()}
    saved["state"] = {0: slots, "model": {"radam.t": torch.tensor(0)}}
    del saved["param_groups"][0]["optrules_format"]
    optimizer.load_state_dict(saved)
    wanted = finish(run, lambda seed: normal(seed, [(3, 4)]), 8)
    assert_close(trained(optimizer, params, np.ones((8, 1))), wanted)
