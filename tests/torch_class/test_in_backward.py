"""`in_backward=True` gives the ordinary step's results, or an error that says why it cannot."""

import copy
import gc

import pytest

import optrules
from optrules import adamw, sgd

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.needs_torch
Optimizer, nn = optrules.torch.Optimizer, torch.nn


class Model(nn.Module):
    """It has tied weights, a layer that some batches skip, and a sparse table."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(30, 8, sparse=sparse)
        self.tied, self.rare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, seed):
        x = self.tied(self.tied(self.table(torch.arange(seed, seed + 5))).tanh())
        return (self.rare(x) if seed % 3 == 1 else x).square().mean()


def made(rule=adamw, **options):
    model = Model()
    return model, Optimizer(rule, model.parameters(), in_backward=True, **options)


@pytest.mark.parametrize(
    ("text", "dtype", "sparse"),
    [
        ("adamw", torch.float32, True),
        ("low_precision(adamw, bits=8)", torch.bfloat16, False),
        ("ema(clip_each(accumulate(adam(lr=cosine(0.1, 4)), 2), 0.01))", torch.float32, False),
        ("partition({'*.weight': muon}, adam)", torch.float32, False),
        ("lower_triangular(adam)", torch.float32, False),  # Its masks belong to no tensor.
    ],
)
def test_an_unchanged_loop_gives_the_same_bits(text, dtype, sparse):
    ends = []
    for in_backward in (False, True):
        model, rule = Model(sparse).to(dtype), optrules.from_config(text)
        model.tied.bias.requires_grad_(False)
        optimizer = Optimizer(rule, model.named_parameters(), in_backward=in_backward)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for seed in range(7):
            model.tied.bias.requires_grad_(seed > 2)
            optimizer.zero_grad()
            model(seed).backward()
            optimizer.step(), scheduler.step()
        ends.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-6 * ("muon" in text))  # BLAS minds alignment.


@pytest.mark.parametrize("compiles", [False, True])
def test_a_loop_may_be_compiled_or_keep_gradients_of_zero(compiles):
    def iteration(model, optimizer, seed):
        optimizer.zero_grad(set_to_none=compiles)
        model(seed).backward()
        optimizer.step()

    run, ends = torch.compile(iteration, backend="eager", disable=not compiles), []
    for in_backward in (False, True):
        optimizer = Optimizer(adamw, (model := Model()).parameters(), in_backward=in_backward)
        for seed in (0, 1, 0):
            (run if in_backward else iteration)(model, optimizer, seed)
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_zeroed_gradients_move_no_frozen_layer_nor_one_that_only_has_loaded_state():
    model, first = made()
    model(1).backward(), first.step()
    (second := Optimizer(adamw, model.parameters(), in_backward=True)).load_state_dict(
        first.state_dict()
    )
    model(0).backward(), second.step()
    model.tied.bias.requires_grad_(False)
    before = copy.deepcopy([model.tied.bias, model.rare.bias])
    second.zero_grad(set_to_none=False), model(0).backward(), second.step()
    torch.testing.assert_close([model.tied.bias, model.rare.bias], before, rtol=0, atol=0)


def test_state_may_be_replaced_during_the_backward_pass():
    def move(_):
        for slots in optimizer.state.values():
            slots.update({key: x.clone() for key, x in slots.items()})

    ends = []
    for moves in (False, True):
        model, optimizer = made()
        if moves:
            model.tied.bias.register_post_accumulate_grad_hook(move)
        for seed in range(3):
            model(seed).backward(), optimizer.step()
        ends.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_each_gradient_is_freed_before_the_next_is_made():
    model, optimizer = made()
    start, seen = model.tied.weight.detach().clone(), []
    model.table.weight.register_hook(lambda _: seen.append(repr(model.tied.weight.grad)))
    model(0).backward()
    assert "used and freed" in seen[0]
    assert not torch.equal(model.tied.weight, start)
    optimizer.step()
    assert all(p.grad is None for p in model.parameters())
    assert optrules.metrics(optimizer)["step"] == 1


def test_a_norm_can_be_logged_and_a_clip_that_would_act_raises():
    (model, optimizer), plain = made(), Model()
    model(0).backward(), plain(0).backward()
    norms = [nn.utils.clip_grad_norm_(x.parameters(), float("inf")) for x in (model, plain)]
    torch.testing.assert_close(*norms)
    norm = (grad := next(model.parameters()).grad).norm(dtype=torch.float64)
    assert norm.dtype == torch.float64 and grad.norm().mul_(2) == 2 * grad.norm()
    optimizer.step()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        model(0).backward()
        with pytest.raises(RuntimeError, match="clip_each"):
            clip(model.parameters(), 1e-6)
        optimizer.step()


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda model, x: model(3).backward(), "second backward pass"),
        (lambda model, x: (model.zero_grad(), model(3).backward()), "second backward pass"),
        (lambda model, x: x.zero_grad(), "was cleared"),
        (lambda model, x: x.param_groups[0].update(lr=0.5), "options then changed"),
    ],
)
def test_a_loop_that_would_go_wrong_is_told_why(between, message):
    model, optimizer = made()
    model(0).backward()
    with pytest.raises(RuntimeError, match=message):
        between(model, optimizer), optimizer.step()


def test_a_loss_scaler_is_refused(device):
    (model, optimizer), scaler = made(), torch.amp.GradScaler(device)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("text", ["clip(adam)", "nan_guard(adam)", "prodigy", "plateau(sgd)"])
def test_a_stack_that_needs_all_gradients_is_refused_by_name(text):
    with pytest.raises(ValueError, match=rf"^{text[:4]}.*all the gradients at once"):
        made(optrules.from_config(text))


def test_a_copy_steps_its_own_model_and_a_dropped_optimizer_steps_none():
    model, optimizer = made(sgd, lr=1)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    del optimizer
    gc.collect()
    model(0).backward(), twin(0).backward(), its_optimizer.step()
    torch.testing.assert_close(twin.tied.bias, model.tied.bias - model.tied.bias.grad)


def test_a_table_may_turn_dense_and_a_newer_optimizer_takes_over():
    ends = []
    for in_backward in (False, True):
        model, kept = Model(sparse=True), []
        for seed in range(6):
            if seed in (0, 4):
                kept.append(
                    Optimizer(sgd, model.parameters(), in_backward=in_backward, lr=seed + 1)
                )
            model.table.sparse = seed < 2
            model.zero_grad()
            model(seed).backward()
            kept[-1].step()
        ends.append(list(model.parameters()))
    assert all(map(torch.equal, *ends))


def test_state_that_was_just_made_can_be_cleared():
    p = torch.ones(2, dtype=torch.float64, requires_grad=True)
    optimizer = Optimizer(optrules.adam, [p], in_backward=True, lr=0.1)
    p.grad = torch.ones_like(p)
    optimizer.step(), optimizer.state.clear()
    (-p.sum()).backward(), optimizer.step()
    torch.testing.assert_close(p, torch.ones_like(p))
    assert optimizer.state[p]["step"] == 1


def test_a_load_undoes_a_backward_pass_that_failed():
    model, optimizer = made()
    saved = copy.deepcopy(optimizer.state_dict())
    with model.table.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(0).backward()
    optimizer.load_state_dict(saved)
    model(0).backward()
    optimizer.step()
    assert [int(x["step"]) for x in optimizer.state.values()] == [1, 1, 1]
