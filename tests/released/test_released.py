"""All that a release saved or offered still works. recording.py made the archives."""

import io
import json
import pickle
import re
import tarfile
from functools import cache

import numpy as np
import pytest
import recording
from harness import RELEASED, fused_steps, python, slow_unless, widened

import optrules

pytestmark = pytest.mark.oldest

# The steps of these were wrong in that release, so only the loading of a checkpoint is checked.
CORRECTED = {"1819164": ("soap", "sparse_rows"), "c614725": ("sparse_rows",)}
# What was stored keeps its meaning where a default has changed.
SPELLED_OUT = {("c614725", "muon"): "muon(input_axis=0)"}
MADE_BY_THE_ENGINE = ("State", "Inner", "Objective", "Rule", "Tensor")
every_release = pytest.mark.parametrize("release", CORRECTED)


@cache
def files(release):
    with tarfile.open(RELEASED / f"{release}.tar.xz") as archive:
        return {
            x.name.removeprefix("./"): archive.extractfile(x).read() for x in archive if x.isfile()
        }


# PyTensor's own pickles open only in the version that made them.
VERSION = recording.PYTENSOR if f"{recording.PYTENSOR}/runs.json" in files("1819164") else "3.4"
# The archives hold much the same runs, so in CI they take turns.
every_run = pytest.mark.parametrize(
    ("release", "stem", "text"),
    [
        slow_unless(
            number % len(CORRECTED) == turn,
            release,
            f"{VERSION}/{number}",
            run[0],
            id=f"{release}-{run}",
        )
        for turn, release in enumerate(CORRECTED)
        for number, run in enumerate(json.loads(files(release)[f"{VERSION}/runs.json"]))
    ],
)


def assert_goes_on(step, recorded, exact):
    found, wanted = recording.advanced(step), json.loads(recorded)
    found["state"] = widened(found["state"])
    for name in wanted["state"].keys() - found["state"].keys():  # Each tensor now has its own.
        found["state"][name] = found["state"][f"{name}[w]"]
    assert found["metrics"].keys() >= wanted["metrics"].keys()
    assert (found["average"] is None) == (wanted["average"] is None)
    if exact:
        pairs = [(found["state"][name], x) for name, x in wanted["state"].items()]
        pairs += [(found["average"], wanted["average"])] * (wanted["average"] is not None)
        for new, old in pairs:
            np.testing.assert_allclose(new, old, 1e-4, 1e-5 * np.abs(old).max(initial=0))
        for name, old in wanted["metrics"].items():
            assert found["metrics"][name] == pytest.approx(old, 1e-4)


@every_run
@pytest.mark.slow_on_oldest
def test_a_checkpoint_resumes(release, stem, text, tmp_path):
    (tmp_path / "run").write_bytes(files(release)[f"{stem}.safetensors"])
    step = recording.compiled(text)
    assert optrules.load(tmp_path / "run", step).extra == {"epoch": 1}
    assert_goes_on(step, files(release)[f"{stem}.json"], not text.startswith(CORRECTED[release]))


@pytest.mark.skipif(VERSION != recording.PYTENSOR, reason="none was recorded on this PyTensor")
@every_run
def test_a_compiled_function_goes_on(release, stem, text):
    step = pickle.loads(files(release)[f"{stem}.pickle"])
    assert_goes_on(step, files(release)[f"{stem}.json"], exact=True)


@pytest.mark.parametrize("form", ["pt", "pickle", "safetensors"])
@pytest.mark.parametrize("number", range(len(recording.IN_TORCH)), ids=recording.IN_TORCH)
@pytest.mark.needs_torch
def test_a_torch_run_goes_on(number, form, tmp_path):
    torch = pytest.importorskip("torch")
    saved = files("c614725")[f"torch/{number}.{form}"]
    run = (
        pickle.loads(saved) if form == "pickle" else recording.in_torch(recording.IN_TORCH[number])
    )
    if form != "pickle":
        states = torch.load(io.BytesIO(files("c614725")[f"torch/{number}.pt"]))
        for part, state in zip(run, states, strict=True):
            part.load_state_dict(state)
    if form == "safetensors":
        (tmp_path / "run").write_bytes(saved)
        run[1].state.clear()
        optrules.load(tmp_path / "run", run[1])
    wanted = json.loads(files("c614725")[f"torch/{number}.json"])
    pairs = list(zip(recording.trained(*run), wanted, strict=True))
    if recording.IN_TORCH[number] == "muon":  # Its steps on a kernel were wrong.
        return np.testing.assert_allclose(*pairs[0], atol=0.1)
    for new, old in pairs:
        np.testing.assert_allclose(new, old, 1e-5)


@every_release
def test_rules_and_configs_are_the_same_values(release):
    configs = json.loads(files(release)["configs.json"])
    for text, rule in pickle.loads(files(release)["rules.pickle"]).items():
        assert rule == optrules.from_config(configs[text])
        assert rule == optrules.from_config(SPELLED_OUT.get((release, text), text))
    stack = optrules.from_config(recording.STACK)
    assert pickle.loads(files(release)["on_gpu.pickle"]) == optrules.gpu.fused(stack)
    for name, value in pickle.loads(files(release)["public.pickle"]).items():
        assert value == eval(f"optrules.{SPELLED_OUT.get((release, name), name)}")


@every_release
def test_every_call_that_worked_still_does(release):
    texts = json.dumps(recording.interface()), files(release)["interface.json"].decode()
    now, then = (json.loads(re.sub(r" at 0x\w+", "", x)) for x in texts)
    for name, old in then.items():
        if name.removeprefix("toolkit.") in MADE_BY_THE_ENGINE:
            assert name in now
            continue
        required = {x[0] for x in old if x[2] is None}
        if (release, name) in SPELLED_OUT:
            old[old.index(["input_axis", "KEYWORD_ONLY", "0"])][2] = "None"
        new = [[*x[:2], None] if x[0] in required else x for x in now[name]]  # It may gain one.
        assert all(x in new for x in old), name
        in_order = [x for x in old if x[1].startswith("POSITIONAL")]
        assert new[: len(in_order)] == in_order, name
        assert all(x[2] is not None or x[1].startswith("VAR") for x in new if x not in old), name


@every_release
def test_no_path_of_a_machine_is_inside(release):
    for name, data in files(release).items():
        assert not any(x in data for x in (b"site-packages", b"/home/", b"/root/", b"/tmp/")), name


def test_each_old_pickle_opens_alone(tmp_path):
    """In these, no earlier name sets up the old ones."""
    names = ["advi\nadvi", "groups\npartition", "running_average\nrunning_average"]
    names += ["variational\nfit", "variational.advi\nadvi", "svrg\n_WithSnapshot"]
    script = f"""
import pickle, sys, optrules
for name in {names}:
    assert callable(pickle.loads(f"coptrules.{{name}}\\n.".encode()))
print("optrules.core" in sys.modules, callable(optrules.advi))
"""
    assert python("-c", script) == "False True\n"


def test_new_pickles_name_no_class_of_the_engine():
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            named.add((module, name, isinstance(found, type)))
            return found

    texts = [recording.STACK, "low_precision(gradient_noise(soap))", "lbfgs", "sparse_rows"]
    steps = [recording.compiled(text, fused=x) for text in texts for x in (True, False)]
    rules = [optrules.from_config(x) for x in recording.WRAPPED] + [optrules.svrg, optrules.clip]
    ops = [op for step in steps for op in fused_steps(step)]
    for data in [pickle.dumps([steps, rules]), *(pickle.dumps(x.flow.as_tuples()) for x in ops)]:
        Noting(io.BytesIO(data)).load()
    assert not [x for x in named if x[0].startswith("optrules") and x[2]]
    with pytest.raises(ValueError, match="Upgrade optrules"):
        optrules.pickling.load(optrules.pickling.FORMAT + 1, "Rule")
