"""Run by test_sharded.py: `on_shards.py FOLDER DEVICE` compares sharded runs with one process."""

import sys
import tracemalloc
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import optrules
import optrules.torch
from optrules.graph.blocks import from_blocks
from optrules.torch import Optimizer
from optrules.torch.dtensors import local_memory, placed_like

FOLDER, DEVICE = sys.argv[1:]
STACKS = [
    "ema(clip(nan_guard(adamw(lr=0.05)), 0.1), 0.5)",
    "muon",
    "lamb",
    "max_norm(adafactor(min_dim_size_to_factor=2), 0.4, axis=0)",
    "gradient_noise(prodigy, seed=0)",
]
SAVED = {
    "exact": STACKS[0],
    "halved": "freeze(low_precision(adamw(lr=0.05)), only='0.bias')",
    "narrow": "low_precision(adamw(lr=0.05), bits=8)",
    "flattened": "low_precision(adamw(lr=0.05), bits=8)",
}


def built(text, mesh=None, **options):
    """Among three ranks, its shards are uneven, and some are empty."""
    torch.manual_seed(0)
    layers = nn.Linear(40, 128), nn.Tanh(), nn.Linear(128, 2), nn.Linear(2, 128), nn.Linear(128, 1)
    model = nn.Sequential(*layers).double()
    if mesh:
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
    return model, Optimizer(optrules.from_config(text), model.named_parameters(), **options)


def trained(model, optimizer, seeds, poisoned=None):
    for seed in seeds:
        x = torch.randn(6, 40, generator=torch.Generator(DEVICE).manual_seed(seed)).double()
        is_sharded = hasattr(model, "unshard")
        model(
            x.chunk(dist.get_world_size())[dist.get_rank()] if is_sharded else x
        ).square().mean().backward()
        if seed == poisoned and not (is_sharded and dist.get_rank()):
            grad = model[0].weight.grad
            (grad.to_local() if is_sharded else grad)[0, 0] = torch.nan
        optimizer.step(), optimizer.zero_grad()
    return whole(model)


def whole(model):
    return [p.full_tensor() if hasattr(p, "placements") else p.clone() for p in model.parameters()]


def assert_same(a, b, tolerance=1e-9):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def check_against_one_process(mesh):
    for text in STACKS:
        poisoned, runs = 1 if "guard" in text else None, [built(text, mesh), built(text)]
        assert_same(*(trained(*run, range(4), poisoned) for run in runs))
        if "ema" in text:
            with optrules.averaged(runs[0][1]), optrules.averaged(runs[1][1]):
                assert_same(*(whole(model) for model, _ in runs))
    for text in ("adamw", "clip_each(adamw, 0.01)", "muon"):  # The last two exchange values.
        runs = built(text, mesh, in_backward=True), built(text)
        assert_same(*(trained(*run, range(3)) for run in runs))


def check_collectives_and_state(mesh):
    model, optimizer = built("clip(nan_guard(adamw))", mesh)
    calls, gather = [], dist.all_gather
    dist.all_gather = lambda *args: calls.append(1) or gather(*args)
    trained(model, optimizer, [0])
    dist.all_gather = gather
    assert len(calls) == 1
    p = model[0].weight
    held = optimizer.state[p]["exp_avg"]
    assert (held.placements, held.to_local().shape) == (p.placements, p.to_local().shape)
    with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
        optrules.save(f"{FOLDER}/refused", optimizer)


def stepped(text, mesh, shape, placement, steps=2):
    """Neighbouring entries differ widely in size, so a wrong scale shows."""
    torch.manual_seed(0)
    place = (lambda x: distribute_tensor(x, mesh, [placement])) if placement else (lambda x: x)
    p = nn.Parameter(place(torch.ones(shape)))
    optimizer = Optimizer(optrules.from_config(text), [p])
    for _ in range(steps):
        p.grad = place(torch.randn(shape) * (2 * torch.randn(shape)).exp())
        optimizer.step()
    return p, optimizer


def moment(p, optimizer):
    """All of the first moment, from the live state."""
    held = optimizer.state[p]["exp_avg"]
    if held.dtype == torch.int8:
        held = torch.tensor(from_blocks(np, held.cpu().numpy(), local_memory(p).shape))
        held = placed_like(held, p) if isinstance(p, DTensor) else held
    return (held.full_tensor() if isinstance(held, DTensor) else held).float()


def check_narrow_state_dicts(mesh):
    """They stay narrow, and other runs read them as the same values, however those are placed."""
    cases = [(4, 256), 0], [(5, 70), 0], [(2, 3, 50), 0], [(70, 5), 1], [(3, 7, 30), 1]
    cases += [(300,), 0], [(2, 70), 1]  # These are too thin for scales.
    for shape, axis in cases:
        p, optimizer = stepped(SAVED["narrow"], mesh, shape, Shard(axis))
        saved, wanted = optimizer.state_dict(), moment(p, optimizer)
        gathered = tree_map_only(DTensor, DTensor.full_tensor, saved)
        size = sum(x.nbytes for x in tree_leaves(gathered["state"][0]["exp_avg"]))
        live, is_thin = optimizer.state[p]["exp_avg"], p.numel() // shape[axis] < 3
        if is_thin:
            assert saved["state"][0]["exp_avg"] is live and live.dtype == torch.bfloat16
            saved = deepcopy(saved)
        else:
            assert size <= p.numel() * 1.04 + 24  # The cut and the step.
        optimizer.step()  # It must not reach the codes alone.
        replicated = tree_map_only(DTensor, lambda x: x.redistribute(mesh, [Replicate()]), saved)
        for text, placement in product(["adamw", SAVED["narrow"]], [Shard(0), Shard(p.ndim - 1)]):
            # New blocks keep all but what is 2^-16 of their largest entry.
            is_exact = text == "adamw" or placement == Shard(axis)
            floor = 0 if is_exact else 2**-15 * wanted.abs().max()
            rounding = 2**-4 if is_thin and not is_exact else 0  # From 16 bits to the nearest in 8.
            other = stepped(text, mesh, shape, placement, 0)
            for state in (saved, gathered, replicated):
                other[1].state.clear(), other[1].load_state_dict(state)
                torch.testing.assert_close(moment(*other), wanted, rtol=rounding, atol=floor)
        other = stepped("adamw", mesh, shape, None, 0)
        for state in (saved, gathered, replicated):
            other[1].state.clear(), other[1].load_state_dict(state)
            assert_same(moment(*other), wanted, 0)


def check_unsharded_narrow_state(mesh):
    for shape in [(5, 256), (300,)]:
        p, optimizer = stepped(SAVED["narrow"], mesh, shape, None)
        wanted = from_blocks(np, optimizer.state[p]["exp_avg"].cpu().numpy(), p.shape)
        for text, placement in product(["adamw", SAVED["narrow"]], [Shard(0), Replicate()]):
            other = stepped(text, mesh, p.shape, placement, 0)
            other[1].load_state_dict(optimizer.state_dict())
            assert_same(moment(*other), torch.tensor(wanted), 0)


def check_like_tensors_on_other_axes(mesh):
    """They are many, so only two of each kind are traced."""
    axes = [0, 1] * 4
    params = [nn.Parameter(distribute_tensor(torch.ones(2, 70), mesh, [Shard(x)])) for x in axes]
    for p in params:
        p.grad = torch.ones_like(p)
    (optimizer := Optimizer(optrules.from_config(SAVED["narrow"]), params)).step()
    held = [optimizer.state[p]["exp_avg"].dtype for p in params]
    assert held == [torch.int8, torch.bfloat16] * 4


def check_loading_makes_no_wide_copy(mesh):
    """The tensor has many slabs, whose borders meet neither the shards' nor the blocks'."""
    shape = 1021, 1031
    for old, new in [(None, Shard(0)), (Shard(0), None), (None, Shard(1)), (Shard(1), Shard(0))]:
        source = stepped(SAVED["narrow"], mesh, shape, old, 1)
        saved, wanted = source[1].state_dict(), moment(*source)
        other = stepped(SAVED["narrow"], mesh, shape, new, 0)
        tracemalloc.start()
        other[1].load_state_dict(saved)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        results = sum(other[1].state[other[0]][x].nbytes for x in ("exp_avg", "exp_avg_sq"))
        assert peak < results + 2**21  # One moment in float32 is twice that margin.
        assert_same(moment(*other), wanted, 2**-15 * wanted.abs().max())


def check_full_state_dict_of_an_unsharded_run(mesh):
    options, text = StateDictOptions(full_state_dict=True), SAVED["narrow"]
    trained(*(plain := built(text)), range(3))
    weights, state = deepcopy(get_state_dict(*plain))
    run = built(text, mesh)
    set_state_dict(*run, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_same(trained(*run, [3]), trained(*plain, [3]), 1e-4)


def check_loops_in_backward(mesh):
    """One may log the norm, as `Trainer` does, but may neither clip nor accumulate."""
    runs, x = [built("sgd", mesh, in_backward=flag) for flag in (False, True)], torch.ones(40)
    norms = []
    for model, _ in runs:
        model(x.double()).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), torch.inf).full_tensor())
    assert_same(*norms)
    with pytest.raises(RuntimeError, match="clip_each"):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="a second backward pass"):
        model(x.double()).sum().backward()


def check_offloaded_parameters(mesh):
    """Under FSDP2's `CPUOffloadPolicy`, shards are not on their mesh's device."""
    p, optimizer = stepped("adam", mesh, (4, 70), Shard(0), 0)
    p.grad = torch.ones_like(p)
    with mock.patch.object(type(mesh), "device_type", "meta"):
        optimizer.step()
    assert_same(moment(p, optimizer), torch.full(p.shape, 0.1), 1e-7)


def check_bad_input(mesh):
    p = nn.Parameter(DTensor.from_local(torch.ones(2, 2), mesh, [Partial()]))
    with pytest.raises(ValueError, match="plain Shard on at most one dimension"):
        Optimizer(optrules.adam, [p])
    saved = stepped(SAVED["narrow"], mesh, (4, 70), Shard(0))[1].state_dict()
    _, other = stepped(SAVED["narrow"], mesh, (70, 4), Shard(0), 0)
    with pytest.raises(ValueError, match=r"has shape \(70, 4\), but its narrow state"):
        other.load_state_dict(saved)
    assert not other.state
    for placement in (None, Shard(0)):  # It has the shape of one rank's shard, and then of both.
        saved = stepped("adamw", mesh, (4, 70), placement)[1].state_dict()
        for rows in (7, 8):
            _, other = stepped("adamw", mesh, (rows, 70), Shard(0), 0)
            with pytest.raises(ValueError, match=r"but its state has shape \(4, 70\)"):
                other.load_state_dict(saved)
            assert not other.state
    # torch gives the other ranks none of the float32 moments, but does give them the step count.
    trained(*(wide := built("adamw", mesh)), range(3))
    full = get_optimizer_state_dict(*wide, options=StateDictOptions(True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.raises(ValueError, match="from another step") if dist.get_rank() else nullcontext():
        set_optimizer_state_dict(*built(SAVED["narrow"], mesh), full, options=options)


def check_other_placements(mesh):
    """A replicated tensor counts once in a norm."""
    torch.manual_seed(0)
    values, grads, ends = (
        [torch.randn(3, 5).double() for _ in "ab"],
        torch.randn(2, 3, 5).double(),
        [],
    )
    for placed in (
        lambda x, _: x.clone(),
        lambda x, how: distribute_tensor(x.clone(), mesh, [how]),
    ):
        params = [
            nn.Parameter(placed(x, how))
            for x, how in zip(values, [Shard(1), Replicate()], strict=True)
        ]
        for p, g, how in zip(params, grads, [Shard(0), Replicate()], strict=True):
            p.grad = placed(g, how)
        Optimizer(optrules.clip(optrules.unit_norm(optrules.sgd)), params, lr=1).step()
        ends.append(whole(nn.ParameterList(params)))
    assert_same(*ends)


def check_refusals_and_zero():
    model = nn.parallel.DistributedDataParallel(layer := nn.Linear(2, 2))
    start, optimizer = whole(layer), Optimizer(optrules.sgd, model.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        model(torch.ones(2)).sum().backward()
    assert_same(whole(layer), start, 0)
    layer = nn.Linear(2, 2)
    optimizer = ZeroRedundancyOptimizer(layer.parameters(), partial(Optimizer, optrules.adam))
    layer(torch.ones(2)).sum().backward()
    optimizer.step(), optimizer.consolidate_state_dict()
    if not dist.get_rank():
        assert [x["step"] for x in optimizer.state_dict()["state"].values()] == [1, 1]


def state_of(run, name):
    options = StateDictOptions(flatten_optimizer_state_dict=name == "flattened")
    return dict(zip(("model", "optimizer"), get_state_dict(*run, options=options), strict=True))


def save(mesh):
    for name, text in SAVED.items():
        trained(*(run := built(text, mesh)), range(3))
        checkpoint.async_save(state_of(run, name), checkpoint_id=f"{FOLDER}/{name}").result()
        torch.save(trained(*run, [3]), f"{FOLDER}/{name}{dist.get_rank()}.pt")


def resume(mesh):
    for name, text in SAVED.items():
        state = state_of(run := built(text, mesh), name)
        checkpoint.load(state, checkpoint_id=f"{FOLDER}/{name}")
        set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert optrules.metrics(run[1])["step"] == 3
        wanted = torch.load(f"{FOLDER}/{name}0.pt")
        assert_same(trained(*run, [3]), wanted, 1e-9 if name == "exact" else 5e-3)


def on_rank(rank, size):
    # NCCL needs a GPU for each rank.
    backend = "nccl" if DEVICE == "cuda" and size == 1 else "gloo"
    dist.init_process_group(backend, f"file://{FOLDER}/store{size}", rank=rank, world_size=size)
    torch.set_default_device(DEVICE)
    mesh = init_device_mesh(DEVICE, (size,))
    if size == 2:
        save(mesh), check_collectives_and_state(mesh), check_other_placements(mesh)
        check_bad_input(mesh), check_refusals_and_zero(), check_like_tensors_on_other_axes(mesh)
        check_loading_makes_no_wide_copy(mesh), check_full_state_dict_of_an_unsharded_run(mesh)
        check_offloaded_parameters(mesh), check_loops_in_backward(mesh)
    else:
        resume(mesh)
    if size == 3:
        check_against_one_process(mesh), check_narrow_state_dicts(mesh)
        check_unsharded_narrow_state(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    trained(*built("sgd"), [])  # So that each rank starts with everything imported.
    for size in (2, 3, 1):
        torch.multiprocessing.start_processes(on_rank, (size,), size, start_method="fork")
    print("same")
