"""`optrules.torch.Optimizer`, beside torch's own optimizers."""

import copy
import io
import re

import numpy as np
import pytest
from harness import ROOT, Run, assert_close, assert_same_steps, normal, python

import optrules
from optrules import adam, adamw, clip, nan_guard, sgd

pytestmark = pytest.mark.needs_torch
torch = pytest.importorskip("torch")
Optimizer, schedulers = optrules.torch.Optimizer, torch.optim.lr_scheduler


def network(dtype=torch.float64):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))
    return model.to(dtype=dtype, memory_format=torch.channels_last)


def backward(model, seed=0, scale=lambda loss: loss):
    model.zero_grad()
    x = torch.tensor(normal(seed, [(5, 3, 4, 4)])[0]).to(model[0].weight.dtype)
    loss = (model(x) - 1).square().mean()
    scale(loss).backward()
    return loss


def train(model, optimizer, seeds=range(6), scheduler=None):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return values(model)


def values(model):
    return [p.detach().double().numpy().copy() for p in model.parameters()]


def groups(model, **options):
    return [{"params": model[0].parameters()}, {"params": model[3].parameters(), **options}]


@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        (adamw, "AdamW", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0, "amsgrad": True}),
        (sgd, "SGD", {"momentum": 0.8, "nesterov": True, "foreach": False}),
        (
            optrules.rmsprop(rho=0.99, epsilon=1e-8, epsilon_in_root=False),
            "RMSprop",
            {"alpha": 0.5},
        ),
    ],
)
def test_groups_take_torchs_options(rule, name, options):
    a, b = network(), network()
    ours = Optimizer(rule, groups(a, lr=0.02, **options), lr=0.01)
    theirs = getattr(torch.optim, name)(groups(b, lr=0.02, **options), lr=0.01)
    assert_same_steps(train(a, ours), train(b, theirs), values(network()), 1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: schedulers.OneCycleLR(x, [0.1, 0.01], total_steps=8),
        lambda x: schedulers.LambdaLR(x, lambda k: k / 5),
        lambda x: schedulers.CosineAnnealingLR(x, 4),
    ],
)
def test_schedulers(make):
    a, b = network(), network()
    ours, theirs = Optimizer(adamw, groups(a, lr=0.1)), torch.optim.AdamW(groups(b, lr=0.1))
    ends = [train(model, x, scheduler=make(x)) for model, x in [(a, ours), (b, theirs)]]
    assert_same_steps(*ends, values(network()), 1e-9)
    assert_close(optrules.metrics(ours)["learning_rate"], theirs.param_groups[0]["lr"])


def test_a_wrapper_spans_the_groups_and_selectors_see_names():
    a, b = network(), network()
    rule = clip(optrules.freeze(adam, only="0.bias"), 0.1)
    named = list(a.named_parameters())
    ours = Optimizer(rule, [{"params": named[:2]}, {"params": named[2:]}])
    b[0].bias.requires_grad_(False)
    theirs = torch.optim.Adam(b.parameters())

    @theirs.register_step_pre_hook
    def _clip(*_):
        torch.nn.utils.clip_grad_norm_(b.parameters(), 0.1)

    assert_same_steps(train(a, ours), train(b, theirs), values(network()))


def test_lr_scales_a_rule_that_has_a_schedule():
    rule = sgd(learning_rate=lambda k: 0.5**k)
    p = torch.zeros(1, requires_grad=True)
    optimizer, p.grad = Optimizer(rule, [p]), torch.ones(1)
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.step(), scheduler.step()
    assert p.item() == -(1 + 1 / 4 + 1 / 16)
    with pytest.raises(ValueError, match="no single constant rate"):
        Optimizer(rule, [p], lr=0.1)


@pytest.mark.parametrize("text", ["clip(nan_guard(low_precision(adamw)))", "soap(every=2)"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_resumes_bit_for_bit(text, dtype):
    rule, model, file = optrules.from_config(text), network(dtype), io.BytesIO()
    optimizer = Optimizer(rule, groups(model, betas=(0.5, 0.6)), lr=0.05)
    middle = train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    twin = copy.deepcopy((model, optimizer))
    wanted, model = train(model, optimizer), network(dtype)
    assert not np.array_equal(wanted[0], middle[0])
    optimizer = Optimizer(rule, groups(model))
    file.seek(0)
    for each, state in zip((model, optimizer), torch.load(file, weights_only=True), strict=True):
        each.load_state_dict(state)
    assert_close(train(model, optimizer), wanted, 0)
    assert_close(train(*twin), wanted, 0)


def test_another_optimizers_state_is_refused():
    model = network()
    theirs, ours = (
        torch.optim.SGD(model.parameters(), 0.5, 0.9),
        Optimizer(adamw, model.parameters()),
    )
    train(model, theirs)
    with pytest.raises(ValueError, match="adamw has no option for 'momentum'"):
        ours.load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match=r"nothing was loaded.*adamw\.m"):
        ours.load_state_dict(ours.state_dict() | {"state": theirs.state_dict()["state"]})
    assert ours.param_groups[0]["lr"] == 1e-3


def test_a_closure_gives_its_loss_to_the_rule():
    @optrules.rule
    def by_loss(p, g, state, t, *, loss):
        return -loss * g

    model = network()
    with torch.no_grad():
        loss = Optimizer(by_loss, model.parameters()).step(lambda: backward(model))
    steps = [-loss.item() * p.grad.numpy() for p in model.parameters()]
    assert_close(values(model), [x + s for x, s in zip(values(network()), steps, strict=True)])


def test_grad_scaler_unscales_and_skips(device):
    a, b = network(torch.float32), network(torch.float32)
    ours, scaler = Optimizer(sgd, a.parameters(), lr=0.1), torch.amp.GradScaler(device)
    for seed in range(4):
        backward(a, seed, scaler.scale)
        if seed == 1:
            a[0].bias.grad[0] = np.inf
        scaler.step(ours), scaler.update()
    wanted = train(b, torch.optim.SGD(b.parameters(), 0.1), [0, 2, 3])
    assert_same_steps(values(a), wanted, values(network(torch.float32)))


def test_storage_may_move_and_groups_may_be_added():
    ends = []
    for make in (
        lambda x: Optimizer(sgd, x, lr=0.1, momentum=0.5),
        lambda x: torch.optim.SGD(x, 0.1, 0.5),
    ):
        model = network()
        optimizer = make(model[0].parameters())
        train(model, optimizer)
        model.to(memory_format=torch.contiguous_format)
        model[0].bias.data = model[0].bias.data.clone()
        train(model, optimizer)
        optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.05})
        ends.append(train(model, optimizer))
    assert_same_steps(*ends, values(network()), 1e-9)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("has_dlpack_api", [True, False])
def test_a_gradient_of_another_form_is_noticed_in_a_steady_run(has_dlpack_api, monkeypatch):
    if not has_dlpack_api:  # As before torch 2.10.
        monkeypatch.setattr("optrules.arrays.dlpack.reader_for", lambda _: 0)
    p, g = torch.zeros(4, 4), torch.arange(16.0).reshape(4, 4)
    optimizer = optrules.Optimizer(sgd(learning_rate=1), [p])
    for other in (g.T, g.bfloat16(), g[0].expand(4, 4)):
        optimizer.step([g]), optimizer.step([g.clone()])
        p.zero_()
        optimizer.step([other])
        assert torch.equal(p, -other.float())
    for bad in (g.reshape(2, 8), g.int(), g.to_sparse(), g.to_sparse_csr(), g.to("meta")):
        optimizer.step([g]), optimizer.step([g.clone()])
        with pytest.raises((TypeError, ValueError), match="The gradient of"):
            optimizer.step([bad])


def test_state_follows_a_model_to_another_dtype():
    a, b = network(), network()
    ours = Optimizer(adam, a.parameters())
    train(a, ours, range(3))
    wanted = train(b, torch.optim.Adam(b.parameters()))
    assert_same_steps(train(a.float(), ours, range(3, 6)), wanted, values(network()), 1e-3)


def test_autograd_notices_each_kind_of_write(tmp_path):
    p, frozen = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer, p.grad = Optimizer(sgd, [p, frozen]), torch.ones(2)
    optrules.save(tmp_path / "run", optimizer)
    for write in (optimizer.step, lambda: optrules.load(tmp_path / "run", optimizer)):
        loss = (p * p).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    loss = (frozen * frozen).sum()
    optimizer.step(), loss.backward()


@pytest.mark.parametrize("text", ["muon", "soap(every=2)", "gradient_noise(adam, seed=0)"])
def test_array_functions_run_in_torch(text):
    rule, (start,) = optrules.from_config(text), normal(0, [(4, 4)])
    run, p = Run(rule, start), torch.tensor(start.T.copy()).T
    optimizer = optrules.Optimizer(rule, {"a": p})
    for g in normal(1, [(4, 4)] * 4):
        run.step(g), optimizer.step([torch.tensor(g)])
    assert_same_steps([p.numpy()], run.values, [start])


def test_what_would_be_ignored_is_refused():
    p = torch.ones(3, requires_grad=True)
    for options, error in [
        ({"dampening": 0.1}, "no option for 'dampening'"),
        ({"momentum": 0.9}, "no option for 'momentum'"),
        ({"betas": (0.9, 2)}, "betas in parameter group 0 must be"),
        ({"lr": -1}, "lr in parameter group 0 must be"),
        ({"learning_rate": 1}, "lr"),
        ({"epss": 1}, "Did you mean 'eps'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            Optimizer(nan_guard(adam), [p], **options)
    p = torch.ones(3, 2, requires_grad=True)
    p.grad = torch.ones(3, 2).to_sparse()
    with pytest.raises(TypeError, match=r"gradient of #0 .* torch\.sparse_coo"):
        Optimizer(adam, [p]).step()
    optimizer = Optimizer(adam, [p := torch.ones(3, device="meta", requires_grad=True)])
    p.grad = torch.ones_like(p)
    with pytest.raises(TypeError, match="on meta"):
        optimizer.step()
    with pytest.raises(TypeError, match="is complex"):
        Optimizer(adam, [torch.ones(3, dtype=torch.complex64, requires_grad=True)])


@pytest.mark.slow_on_oldest
def test_distributed_data_parallel(tmp_path):
    (tmp_path / "ranks.py").write_text(f"""
import torch, optrules.torch
from torch.nn.parallel import DistributedDataParallel

def trained(rows, wrap, make):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 2).double(), torch.randn(8, 3).double()
    model, optimizer = wrap(model), make(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(x[rows]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())

def rank(number):
    store = "file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
    ours = trained(
        slice(number, None, 2),
        lambda x: DistributedDataParallel(x, gradient_as_bucket_view=True),
        lambda x: optrules.torch.Optimizer(optrules.adamw, x),
    )
    alone = trained(..., lambda x: x, torch.optim.AdamW)
    torch.testing.assert_close(ours, alone, rtol=1e-10, atol=0)
    torch.distributed.destroy_process_group()

torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
print("same")
""")
    assert python(str(tmp_path / "ranks.py")) == "same\n"


def test_hugging_faces_trainer_trains_and_resumes(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    rows = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0), device="cpu")
    options = {"max_steps": 4, "save_steps": 2, "use_cpu": device == "cpu", "report_to": []}
    data = [{"input_ids": x, "labels": x} for x in rows]

    def trained(make, folder, resume=None):
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).double()
        start = values(model)
        arguments = transformers.TrainingArguments(str(tmp_path / folder), **options)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(make(model.named_parameters()), None)
        )
        with torch.device("cpu"):  # For its data loader.
            trainer.train(resume_from_checkpoint=resume)
        return values(model), start

    ours, start = trained(lambda x: Optimizer(adamw, x), "ours")
    assert_same_steps(ours, trained(torch.optim.AdamW, "theirs")[0], start)
    again, _ = trained(lambda x: Optimizer(adamw, x), "again", str(tmp_path / "ours/checkpoint-2"))
    assert_close(again, ours, 0)


@pytest.mark.slow
def test_the_leanest_trainer_learns_in_less_memory():
    pytest.importorskip("transformers")
    options = "--model=sentence-transformers/all-MiniLM-L6-v2", "--steps=40"
    printed = python(ROOT / "examples/lean_trainer.py", *options)
    lean, full = (map(float, x) for x in re.findall(r"(\d+) MB.*accuracy (\S+)%", printed))
    assert next(lean) < next(full) and next(lean) > 0.8 * next(full)


@pytest.mark.slow_on_oldest
def test_the_example_trains_past_a_broken_image(run_script):
    printed = run_script(ROOT / "examples/torch_digits.py")
    assert "epoch  15  bad steps skipped so far: 15" in printed
    assert float(printed.split()[-1].rstrip("%")) > 95
