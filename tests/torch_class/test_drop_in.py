"""torch's own tools work on the optimizer, and a run moves between its classes and ours."""

import copy
import io
from collections import UserDict
from functools import partial

import numpy as np
import pytest
from harness import assert_close, assert_same_steps, normal

import optrules
from optrules import adam, adamw, clip, low_precision, nan_guard, sgd

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.needs_torch
Optimizer, nn = optrules.torch.Optimizer, torch.nn
StorageWeakRef = torch.multiprocessing.reductions.StorageWeakRef

SHAPES = [(12, 6), (6, 12)]
CLASSES = {
    "Adam": ("adam", {"weight_decay": 0.1, "amsgrad": True}),
    "AdamW": ("adamw", {"betas": (0.8, 0.9)}),
    "SGD": ("sgd", {"momentum": 0.9, "nesterov": True}),
    "RMSprop": ("rmsprop", {"momentum": 0.5, "centered": True}),
    "Adagrad": ("adagrad", {}),
    "Muon": ("muon", {"adjust_lr_fn": "match_rms_adamw"}),
}


def tensors(dtype="float64"):
    return [torch.tensor(x, requires_grad=True) for x in normal(0, SHAPES, dtype)]


def train(optimizer, params, seeds):
    for seed in seeds:
        for p, g in zip(params, normal(seed, SHAPES), strict=True):
            p.grad = torch.tensor(g).to(p.dtype)
        optimizer.step()
    return [p.detach().double().numpy().copy() for p in params]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("starts_ours", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_a_run_moves_between_torchs_class_and_ours(name, starts_ours):
    (text, options), theirs = CLASSES[name], getattr(torch.optim, name)
    ours, params, reference = partial(Optimizer, optrules.from_config(text)), tensors(), tensors()
    whole = theirs(reference, lr=0.01, **options)
    options = {key: x for key, x in whole.defaults.items() if x is not None}
    makers = [ours, theirs, ours] if starts_ours else [theirs, ours, theirs]
    optimizer = (
        ours(params, **options) if starts_ours else theirs(params, lr=0.01, **CLASSES[name][1])
    )
    for part, make in enumerate(makers):
        if part:
            state, optimizer = through_a_file(optimizer.state_dict()), make(params)
            optimizer.load_state_dict(state)
        end = train(optimizer, params, range(3 * part + 1, 3 * part + 4))
    wanted = train(whole, reference, range(1, 10))
    # torch's Muon iterates in bfloat16.
    assert_same_steps(end, wanted, normal(0, SHAPES), 0.05 if name == "Muon" else 1e-7)
    if starts_ours and name not in ("SGD", "Muon"):
        assert optrules.metrics(optimizer)["step"] == 9


def test_torchs_state_loads_into_a_wrapped_narrow_rule():
    theirs = torch.optim.AdamW(params := tensors("float32"))
    train(theirs, params, range(3))
    ours = Optimizer(
        optrules.ema(clip(low_precision(adamw, bits=8), 100)), copies := copy.deepcopy(params)
    )
    ours.load_state_dict(theirs.state_dict())
    start = [p.detach().numpy().copy() for p in params]
    assert_same_steps(train(ours, copies, [9]), train(theirs, params, [9]), start, 0.1)
    assert optrules.metrics(ours)["step"] == 4


def test_state_for_other_shapes_changes_nothing():
    ours = Optimizer(adam, params := tensors(), lr=0.5)
    train(ours, params, [1])
    theirs = torch.optim.Adam(others := tensors()[::-1])
    for p in others:
        p.grad = torch.ones_like(p)
    theirs.step()
    before = optrules.state_dict(ours)
    with pytest.raises(ValueError, match="nothing was loaded"):
        ours.load_state_dict(theirs.state_dict())
    np.testing.assert_equal(optrules.state_dict(ours), before)


@pytest.mark.parametrize(("bits", "dtype"), [(16, torch.bfloat16), (8, torch.int8)])
def test_a_state_dict_holds_the_live_narrow_tensors(bits, dtype):
    rule = nan_guard(low_precision(adamw, bits=bits))
    a, b = tensors("float32"), tensors("float32")
    first, second = Optimizer(rule, a), Optimizer(rule, b)
    train(first, a, range(3))
    held = first.state_dict()["state"][0]["exp_avg"]
    assert (held.dtype, held.data_ptr()) == (dtype, first.state[a[0]]["exp_avg"].data_ptr())
    for p, q in zip(a, b, strict=True):
        q.data.copy_(p)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_close(train(first, a, range(3)), train(second, b, range(3)), 0)


def test_state_is_live():
    optimizer = Optimizer(
        adam, [p := torch.zeros(2, dtype=torch.float64, requires_grad=True)], lr=0.1
    )
    p.grad = torch.ones_like(p)
    for _ in range(20):
        optimizer.step()
    assert optimizer.state[p].keys() == {"step", "exp_avg", "exp_avg_sq"}
    optimizer.state.clear()
    p.grad.neg_(), p.data.zero_(), optimizer.step()
    assert_close(p.tolist(), [0.1, 0.1], 1e-6)
    optimizer.state[p]["exp_avg"].zero_(), p.grad.zero_(), optimizer.step()
    assert_close(p.tolist(), [0.1, 0.1], 1e-6)


def test_torchs_tools_see_the_state():
    from torch.distributed.checkpoint import state_dict as tools

    model, seen = nn.Linear(3, 2), []
    optimizer = Optimizer(clip(adam), model.parameters())
    model(torch.ones(3)).sum().backward()
    torch.compile(optimizer.step, backend="eager")()
    optimizer.zero_grad()
    before = optrules.state_dict(optimizer)
    saved = tools.get_optimizer_state_dict(model, optimizer)
    assert saved["state"]["bias"]["step"] == 1
    optimizer.register_load_state_dict_pre_hook(lambda _, x: seen.append(len(x["state"])))
    optimizer.register_load_state_dict_post_hook(lambda x: seen.append(len(x.state)))
    tools.set_optimizer_state_dict(model, optimizer, copy.deepcopy(saved))
    assert seen == [2, 2]
    np.testing.assert_equal(optrules.state_dict(optimizer), before)


def test_a_new_group_or_a_scheduler_copies_no_state():
    optimizer = Optimizer(adamw, (params := tensors())[:1])
    train(optimizer, params, [1])
    held = optimizer.state[params[0]]["exp_avg"]
    optimizer.add_param_group({"params": params[1:]})
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    train(optimizer, params, [2])
    assert optimizer.state[params[0]]["exp_avg"] is held


def test_parameters_may_be_lazy_or_on_meta_at_first():
    layer, unused = nn.LazyLinear(2), nn.LazyLinear(2)
    optimizer = Optimizer(sgd, [*layer.parameters(), *unused.parameters()], lr=1)
    assert copy.deepcopy(optimizer).state_dict()["state"] == {}
    layer(torch.ones(3)).sum().backward()
    start = layer.weight.detach().clone()
    optimizer.step()
    torch.testing.assert_close(layer.weight, start - 1)
    optimizer = Optimizer(sgd, [p := nn.Parameter(torch.empty(2, device="meta"))], lr=1)
    optimizer.load_state_dict(optimizer.state_dict())
    torch.utils.swap_tensors(p, nn.Parameter(torch.zeros(2)))
    p.grad = torch.ones(2)
    optimizer.step()
    assert p.tolist() == [-1, -1]


@pytest.mark.parametrize("start", [1.0, -3e-6, 60000.0])
def test_float16_parameters_are_rounded_without_bias(start):
    p = torch.full((20_000,), start, dtype=torch.float16, requires_grad=True)
    first, gap = p[0].item(), abs(float(np.spacing(np.float16(start))))
    p.grad = torch.ones_like(p)
    Optimizer(sgd, [p], lr=gap / 8).step()
    assert len(p.unique()) == 2
    assert_close(p.double().mean().item() - first, -gap / 8, 0.06)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_a_sparse_gradient_steps_only_its_rows(name):
    rule, ends = adam(bias_correction="rate") if name == "SparseAdam" else optrules.adagrad, []
    for make in (getattr(torch.optim, name), partial(Optimizer, rule)):
        torch.manual_seed(0)
        table = nn.Embedding(500, 3, sparse=True).double()
        start, optimizer = table.weight.detach().clone(), make(table.parameters(), lr=0.1, eps=1e-6)
        for count in (5, 0, 300, 8):
            table.zero_grad()
            if count:
                table(torch.randint(400, (count,))).square().sum().backward()
            optimizer.step()
        ends.append(table.weight.detach())
    torch.testing.assert_close(*ends)
    assert torch.equal(ends[1][400:], start[400:])


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_gradient_may_turn_sparse_and_back(in_backward):
    ends = []
    for make in (
        torch.optim.Adagrad,
        partial(Optimizer, optrules.adagrad, in_backward=in_backward),
    ):
        table = torch.ones(9, 2, dtype=torch.float64, requires_grad=True)
        optimizer = make([table], lr=0.1, eps=1e-6)
        for row, sparse in enumerate([False, False, True, False, True]):
            optimizer.zero_grad()
            rows = nn.functional.embedding(torch.tensor([0, row]), table, sparse=sparse)
            rows.square().sum().backward()
            optimizer.step()
        ends.append(table.detach())
    torch.testing.assert_close(*ends)


def test_a_sparse_gradient_joins_a_global_norm_and_a_whole_table_rule_is_refused():
    table, bias = nn.Embedding(9, 1, sparse=True), torch.zeros(1, requires_grad=True)
    nn.init.zeros_(table.weight)
    optimizer = Optimizer(clip(sgd), [table.weight, bias], lr=1)
    (table(torch.tensor([2, 2, 2])).sum() + 4 * bias.sum()).backward()
    optimizer.step()
    assert_close([table.weight[2].item(), bias.item()], [-0.6, -0.8], 1e-6)
    with pytest.raises(ValueError, match=r"sparse gradient.*lamb needs the whole"):
        Optimizer(optrules.lamb, table.parameters())


def test_prodigy_takes_several_groups():
    one, two, three = tensors(), tensors(), tensors()
    whole = Optimizer(optrules.prodigy, one)
    split = Optimizer(optrules.prodigy, [{"params": [p]} for p in two])
    assert_close(train(split, two, [1] * 9), train(whole, one, [1] * 9))
    groups = [{"params": three[:1], "weight_decay": 0.1}, {"params": three[1:], "lr": 0}]
    optimizer = Optimizer(optrules.prodigy, groups, betas=(0.8, 0.9))
    assert_close(train(optimizer, three, [1] * 9)[1], normal(0, SHAPES)[1], 0)
    optimizer.param_groups[0]["betas"] = (0.5, 0.9)
    with pytest.raises(ValueError, match="same beta1"):
        optimizer.step()


def give_other_data(state, params):
    for x in (x for slots in state.values() for x in slots.values() if torch.is_tensor(x)):
        x.data = x.data * 2


def swap(state, params):
    state[params[0]], state[params[1]] = state[params[1]], state[params[0]]


def share(state, params):
    for x in (x for slots in state.values() for x in slots.values() if torch.is_tensor(x)):
        x.share_memory_()


@pytest.mark.parametrize("change", [give_other_data, swap, share, "put back"])
def test_state_may_be_moved_as_in_torch(change):
    ends = []
    for make in (torch.optim.Adam, partial(Optimizer, adam)):
        params = [torch.zeros(4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        state = (optimizer := make(params)).state
        for i in range(9):
            params[i > 3].grad = torch.arange(4.0).double() - i
            optimizer.step()
            if i == 4:
                state[params[0]]["note"] = "mine"
            if i == 5 and change != "put back":
                change(state, params)
            elif i == 5:
                kept = state.pop(params[0])
            elif i == 6 and change == "put back":
                state[params[0]] = kept
        assert [x["note"] for x in state.values() if "note" in x] == ["mine"]
        saved = optimizer.state_dict()["state"]
        slots = [saved[i][key] for i in (0, 1) for key in ("step", "exp_avg")]
        ends.append([x.detach().double().numpy() for x in params + slots])
    for theirs, ours in zip(*ends, strict=True):
        assert_close(ours, theirs, 1e-9)


def test_state_may_pass_to_another_parameter():
    ends = []
    for make in (torch.optim.Adam, partial(Optimizer, adam)):
        old, new = (torch.zeros(2, requires_grad=True) for _ in range(2))
        optimizer, old.grad = make([old, new]), torch.ones(2)
        optimizer.step(), optimizer.step()
        optimizer.state[new] = optimizer.state.pop(old)
        old.grad, new.grad = None, -torch.ones(2)
        optimizer.step()
        ends.append(new.detach())
    torch.testing.assert_close(*ends)


def test_the_users_own_keys_stay_live_and_are_saved():
    optimizer = Optimizer(adam, params := tensors())
    optimizer.state["count"] = 3
    (own := optimizer.state[params[0]]).update({"steps": 0, "mask": torch.ones(2), "a.b": 1})
    for seed in (1, 2):
        found = train(optimizer, params, [seed])
        own["steps"] += 1
    assert_close(found, train(torch.optim.Adam(others := tensors()), others, [1, 2]), 1e-9)
    assert own is optimizer.state[params[0]] and own["a.b"] == 1
    loaded = Optimizer(adam, tensors())
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (loaded, copy.deepcopy(optimizer)):
        own = each.state[each.param_groups[0]["params"][0]]
        assert (each.state["count"], own["steps"], own["step"], own["mask"].sum()) == (3, 2, 2, 2)


@pytest.mark.parametrize("name", ["NAdam", "Rprop", "ASGD"])
def test_another_rules_slots_are_not_taken_for_the_users_keys(name):
    train(theirs := getattr(torch.optim, name)(params := tensors()), params, [1])
    ours = Optimizer(adam if name == "NAdam" else sgd, params)
    with pytest.raises(ValueError, match="nothing was loaded"):
        ours.load_state_dict(ours.state_dict() | {"state": theirs.state_dict()["state"]})


def test_no_state_is_dropped_in_silence_at_a_load():
    train(theirs := torch.optim.Adam(params := tensors()), params, [1])
    saved, ours = theirs.state_dict(), Optimizer(adam, params)
    with pytest.raises(ValueError, match="nothing was loaded"):
        ours.load_state_dict(saved | {"state": {0: {"m": torch.ones(SHAPES[0])}}})
    ours.load_state_dict(saved | {"state": {str(i): x for i, x in saved["state"].items()}})
    assert ours.state[params[1]]["step"] == 1
    train(ours := Optimizer(optrules.prodigy, params), params, [1])
    saved = ours.state_dict()
    saved["state"][0] = {key: saved["state"][0][key] for key in ours.state[params[0]]}
    with pytest.raises(ValueError, match=r"prodigy\.d"):
        ours.load_state_dict(saved)


def test_a_slot_that_is_switched_off_is_freed():
    optimizer = Optimizer(optrules.rmsprop, params := tensors(), centered=True)
    for is_centered in (True, False):
        optimizer.param_groups[0]["centered"] = is_centered
        train(optimizer, params, [1])
        assert ("grad_avg" in optimizer.state[params[0]]) == is_centered


@pytest.mark.parametrize("offloads", [False, True])
def test_state_that_is_cleared_or_offloaded_is_freed_at_once(offloads):
    ends = []
    for make in (torch.optim.Adam, partial(Optimizer, adam)):
        train(optimizer := make(params := tensors()), params, [1, 2])
        memory = StorageWeakRef(optimizer.state[params[0]]["exp_avg"].untyped_storage())
        for slots in optimizer.state.values():
            slots.update(
                {key: x.clone() for key, x in slots.items()}
            ) if offloads else slots.clear()
        assert memory.expired()
        ends.append(train(optimizer, params, [3]))
    assert_close(*ends, 1e-9)


@pytest.mark.parametrize("offset", [0, 4, 10**6])
@pytest.mark.parametrize("label", ["Parameter", "gradient"])
def test_a_tensor_whose_storage_was_freed_is_refused(label, offset):
    p = torch.nn.Parameter(torch.ones(offset + 8)[offset:])
    p.grad = torch.ones(offset + 8)[offset:]
    (optimizer := Optimizer(adam, [p])).step()
    (p.grad if label == "gradient" else p).untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError), match=label):
        optimizer.step()


def test_a_parameters_state_may_be_any_mapping():
    ends = []
    for make in (torch.optim.Adam, partial(Optimizer, adam)):
        train(optimizer := make(params := tensors()), params, [1])
        slots = optimizer.state[params[0]] = UserDict(optimizer.state[params[0]])
        train(optimizer, params, [2])
        slots["exp_avg"] = torch.zeros_like(params[0])
        ends.append(train(optimizer, params, [3]))
    assert_close(*ends, 1e-9)


def test_state_whose_storage_was_freed_is_refused():
    train(optimizer := Optimizer(adam, params := tensors()), params, [1])
    optimizer.state[params[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"exp_avg .* has been freed"):
        optimizer.step()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("change", ["before", "dropped", "grown", "dtype"])
def test_a_parameter_may_be_resized_or_converted(change, in_backward):
    ends = []
    for make in (torch.optim.Adam, partial(Optimizer, adam, in_backward=in_backward)):
        optimizer, p = make(params := tensors()), params[1]
        for i in range(4):
            optimizer.zero_grad()
            if i == (0 if change == "before" else 2):
                edit = torch.Tensor.float if change == "dtype" else lambda x: x.repeat(2, 1)
                p.data, slots = edit(p.data), optimizer.state.pop(p, {})
                if change in ("grown", "dtype"):
                    optimizer.state[p] = {k: edit(x) if x.ndim else x for k, x in slots.items()}
            sum(x.sin().sum() for x in params).backward()
            optimizer.step()
        ends.append(p.detach())
    torch.testing.assert_close(*ends)


def test_a_resized_parameter_does_not_lose_its_state_in_silence():
    train(optimizer := Optimizer(adam, params := tensors()), params, [1])
    params[1].data, params[1].grad = params[1].data.repeat(2, 1), None
    with pytest.raises(ValueError, match=r"must have shape \(12, 12\), not \(6, 12\)"):
        optimizer.step()


def test_a_run_saves_in_inference_mode_and_after_its_rate_ends_below_zero():
    optimizer = Optimizer(adam, params := tensors())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for seed in range(10):
        train(optimizer, params, [seed]), scheduler.step()
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with torch.inference_mode():
        saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] < 0 and optimizer.state[params[0]]["step"] == 10


def test_a_named_group_may_be_extended_in_place():
    optimizer = Optimizer(adam, [("first", (params := tensors())[0])])
    optimizer.param_groups[0]["params"].append(params[1])
    wanted = train(torch.optim.Adam(others := tensors()), others, [1])
    assert_close(train(optimizer, params, [1]), wanted, 1e-9)


def test_torchs_sparse_momentum_loads():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    (theirs := torch.optim.SGD(table.parameters(), momentum=0.9)).step()
    (ours := Optimizer(sgd, table.parameters())).load_state_dict(theirs.state_dict())
    assert ours.state[table.weight]["momentum_buffer"][:, 0].tolist() == [0, 1, 0, 0]


def test_state_of_another_shape_is_refused():
    def stepped(rule, shape):
        (p := torch.ones(shape, requires_grad=True)).grad = torch.ones(shape)
        (optimizer := Optimizer(rule, [p])).step()
        return optimizer

    narrow = low_precision(adamw, bits=8)
    saved = through_a_file(stepped(narrow, (16, 32)).state_dict())
    stepped(adamw, (16, 32)).load_state_dict(saved)
    for rule in (narrow, adamw):
        with pytest.raises(ValueError, match=r"\(32, 16\), but its state is for \[16, 32\]"):
            stepped(rule, (32, 16)).load_state_dict(saved)
    optimizer = stepped(adamw, (4,))
    next(iter(optimizer.state.values()))["exp_avg"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"exp_avg .* must have shape \(4,\), not \(3,\)"):
        optimizer.step()


def test_what_is_no_state_dict_is_refused():
    train(optimizer := Optimizer(adamw, params := tensors()), params, [1])
    saved = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="but this has optimizer"):
        optimizer.load_state_dict({"optimizer": saved})
    saved["state"][0]["step"] *= -1
    with pytest.raises(ValueError, match="step count of -1"):
        optimizer.load_state_dict(saved)


def test_adamw_goes_on_from_an_adam_that_has_no_decay():
    params, copies = tensors(), tensors()
    train(theirs := torch.optim.Adam(params), params, [1])
    train(torch.optim.Adam(copies), copies, [1])
    (ours := Optimizer(adamw, copies)).load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_same_steps(train(ours, copies, [2]), train(theirs, params, [2]), normal(0, SHAPES))
