"""Records what a release saves and offers: `python recording.py FOLDER`.

Run it with the release installed, once for each PyTensor version that is tested, and then pack the
folder as COMMIT.tar.xz beside this file. Never edit an archive: later releases must read it.
"""

import inspect
import io
import json
import pickle
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

import optrules

PYTENSOR = ".".join(pytensor.__version__.split(".")[:2])
WRAPPED = [
    "accumulate(adam,2)",
    "accumulate(adam,2,steps)",
    "box(adam,-0.75,1)",
    "clip(adam)",
    "clip_adaptive(adam)",
    "clip_each(adam,1.5)",
    "clip_update(adam,0.0008)",
    "clip_value(adam,0.5)",
    "data_parallel(adam)",
    "decorrelate(adam,2)",
    "ema(adam,0.5)",
    "freeze(adam,only='b')",
    "gradient_noise(adam,seed=0)",
    "line_search(adam)",
    "local_average(adam,2)",
    "local_sgd(adam,2)",
    "lookahead(adam,2)",
    "lower_triangular(adam)",
    "max_norm(adam,1.5)",
    "momentum(adam)",
    "nan_guard(adam)",
    "non_negative(adam)",
    "normalize(adam)",
    "partition({'b':clip(rmsprop)},adam)",
    "penalty(adam,0.01,0.02)",
    "plateau(adam,patience=1,window=1)",
    "sam(adam)",
    "scale_gradient(adam,0.5)",
    "scale_update(adam,0.5)",
    "simplex(adam)",
    "svrg(adam)",
    "unit_norm(adam)",
    "variance_reduction(adam)",
    "weight_decay(adam,0.05)",
    "cautious(adam)",
    "low_precision(adam)",
    "scale_rate(adam,{'b':0.5})",
    "swa(adam)",
    "track_norms(adam)",
    "advi(20)",
    "soap(every=2)",
    "sgd(lr=warmup(restarts(cosine(0.1,4),4),2))",
]
STACK = "ema(clip(nan_guard(plateau(adam(lr=cosine(0.1,9)),patience=1,window=1),patience=3)),0.5)"
HOLDING_VARIABLES = {
    "levenberg_marquardt": lambda w, b: optrules.levenberg_marquardt(residuals=pt.sin(w) + b),
    "mean_normalize": lambda w, b: optrules.mean_normalize(optrules.adam, [(np.ones(3), w, b)]),
    "natural_gradient": lambda *params: optrules.natural_gradient(
        constraint=sum(((p - disconnected_grad(p)) ** 2).sum() for p in params)
    ),
    "project": lambda w, b: optrules.project(optrules.adam, pt.tanh),
    "sparse_rows": lambda w, b: optrules.sparse_rows(optrules.adam, {w: [2, 0, 0]}),
}
IN_TORCH = [
    "clip(nan_guard(low_precision(adamw)))",
    "sgd(lr=0.1,momentum=0.9)",
    "rprop",
    "accumulate(nadam,2)",
    "adam(lr=cosine(0.1,9))",
    "partition({'*.bias':sgd(lr=0.1,momentum=0.5)},adamw)",
    "muon",
]


def in_torch(text):
    """A model, its optimizer and a scheduler."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Linear(3, 3)).double()
    optimizer = optrules.torch.Optimizer(optrules.from_config(text), model.named_parameters())
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)


def trained(model, optimizer, scheduler=None):
    """The parameters after three more steps."""
    for x in (1.0, 0.5, 1.5):
        model.zero_grad()
        model(model[0].bias.new_tensor([[x, 1, 2, 3], [1, x, 0, 2]])).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [p.tolist() for p in model.parameters()]


def _torch_files():
    import torch

    for number, text in enumerate(IN_TORCH):
        run, file = in_torch(text), io.BytesIO()
        trained(*run)
        torch.save([x.state_dict() for x in run], file)
        yield f"torch/{number}.pt", file.getvalue()
        yield f"torch/{number}.pickle", pickle.dumps(run)
        with tempfile.TemporaryDirectory() as folder:
            optrules.save(Path(folder) / "run", run[1])
            yield f"torch/{number}.safetensors", (Path(folder) / "run").read_bytes()
        yield f"torch/{number}.json", json.dumps(trained(*run))


def compiled(text, mode="FAST_COMPILE", fused=True):
    w = pytensor.shared(np.linspace(-1, 2, 12).reshape(3, 4) ** 3 / 4, "w")
    b = pytensor.shared(np.linspace(1, 2, 4, dtype="float32"), "b")
    x = pt.dscalar("x")
    loss = ((pt.sin(w * x) + b) ** 2).sum()
    special = HOLDING_VARIABLES.get(text)
    rule = special(w, b) if special else optrules.from_config(text)
    updates = rule(loss, [w, b], fused=fused)
    return pytensor.function([x], [], updates=updates, mode=mode, name="step")


def advanced(step):
    """What the public functions report after three more calls."""
    for x in (1.0, 0.5, 1.5):
        step(x)
    seen = {"state": optrules.state_dict(step), "metrics": optrules.metrics(step)}
    try:
        with optrules.averaged(step):
            seen["average"] = optrules.state_dict(step)["w"]
    except ValueError:
        seen["average"] = None
    return json.loads(json.dumps(seen, default=np.ndarray.tolist))


def interface():
    """Each public name, with its arguments' names, kinds and defaults."""
    found, pending = {}, [("", optrules)]
    for prefix, module in pending:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                pending.append((f"{name}.", value))
            else:
                found[prefix + name] = _arguments(value)
    found["svrg.snapshot"] = _arguments(optrules.svrg.snapshot)
    for method in ("step", "synchronize"):
        found[f"gpu.Optimizer.{method}"] = _arguments(getattr(optrules.gpu.Optimizer, method))
    return found


def _arguments(value):
    if type(value).__module__ == "typing" or Warning in getattr(value, "__mro__", ()):
        return []
    return [
        [x.name, x.kind.name, None if x.default is x.empty else repr(x.default)]
        for x in inspect.signature(value).parameters.values()
    ]


def _files():
    configured = [*sorted(set(optrules.names()) - set(HOLDING_VARIABLES)), *WRAPPED, STACK]
    rules = {text: optrules.from_config(text) for text in configured}
    public = {x: getattr(optrules, x) for x in optrules.__all__}
    public |= {f"compat.{x}": getattr(optrules.compat, x) for x in optrules.compat.__all__}
    public |= {f"schedules.{x}": getattr(optrules.schedules, x) for x in optrules.schedules.__all__}
    public = {name: x for name, x in public.items() if name.islower() and callable(x)}
    yield "interface.json", json.dumps(interface())
    yield "configs.json", json.dumps({text: optrules.to_config(x) for text, x in rules.items()})
    yield "rules.pickle", pickle.dumps(rules)
    yield "public.pickle", pickle.dumps(public)
    yield "on_gpu.pickle", pickle.dumps(optrules.gpu.fused(rules[STACK]))

    if find_spec("torch"):
        yield from _torch_files()

    runs = [[text] for text in [*configured, *HOLDING_VARIABLES]]
    runs += [[STACK, "FAST_RUN"], [STACK, "FAST_COMPILE", False]]
    runs += [[STACK, "JAX"]] if find_spec("jax") else []
    yield f"{PYTENSOR}/runs.json", json.dumps(runs)
    for number, arguments in enumerate(runs):
        step = compiled(*arguments)
        advanced(step)
        with tempfile.TemporaryDirectory() as folder:
            optrules.save(Path(folder) / "run", step, extra={"epoch": 1})
            yield f"{PYTENSOR}/{number}.safetensors", (Path(folder) / "run").read_bytes()
        yield f"{PYTENSOR}/{number}.pickle", pickle.dumps(step)
        yield f"{PYTENSOR}/{number}.json", json.dumps(advanced(step))


if __name__ == "__main__":
    # A stack trace would put this machine's paths in the pickles.
    pytensor.config.traceback__limit = pytensor.config.traceback__compile_limit = 0
    for name, data in _files():
        (path := Path(sys.argv[1], name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
