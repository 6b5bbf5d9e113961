"""All that a release saved or offered still works. recording.py made the archive."""

import json
import pickle
import tarfile
from functools import cache

import numpy as np
import pytest
import recording
from harness import RELEASED

import optrules

# Its steps were wrong in that release, so only its loading is checked.
CORRECTED = ("soap",)


@cache
def files():
    with tarfile.open(RELEASED / "1819164.tar.xz") as archive:
        return {
            x.name.removeprefix("./"): archive.extractfile(x).read() for x in archive if x.isfile()
        }


# PyTensor's own pickles open only in the version that made them.
VERSION = recording.PYTENSOR if f"{recording.PYTENSOR}/runs.json" in files() else "3.4"
RUNS = json.loads(files()[f"{VERSION}/runs.json"])
every_run = pytest.mark.parametrize("number", range(len(RUNS)), ids=lambda i: str(RUNS[i]))


def assert_goes_on(step, number, exact):
    found, wanted = recording.advanced(step), json.loads(files()[f"{VERSION}/{number}.json"])
    assert found["state"].keys() >= wanted["state"].keys()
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
def test_a_checkpoint_resumes(number, tmp_path):
    text = RUNS[number][0]
    (tmp_path / "run").write_bytes(files()[f"{VERSION}/{number}.safetensors"])
    step = recording.compiled(text)
    assert optrules.load(tmp_path / "run", step).extra == {"epoch": 1}
    assert_goes_on(step, number, exact=not text.startswith(CORRECTED))


@pytest.mark.skipif(VERSION != recording.PYTENSOR, reason="none was recorded on this PyTensor")
@every_run
def test_a_compiled_function_goes_on(number):
    assert_goes_on(pickle.loads(files()[f"{VERSION}/{number}.pickle"]), number, exact=True)


def test_rules_and_configs_are_the_same_values():
    configs = json.loads(files()["configs.json"])
    for text, rule in pickle.loads(files()["rules.pickle"]).items():
        assert rule == optrules.from_config(text) == optrules.from_config(configs[text])
    stack = optrules.from_config(recording.STACK)
    assert pickle.loads(files()["on_gpu.pickle"]) == optrules.gpu.fused(stack)
    for name, value in pickle.loads(files()["public.pickle"]).items():
        assert value == eval(f"optrules.{name}")


def test_every_call_that_worked_still_does():
    now = recording.interface()
    for name, old in json.loads(files()["interface.json"]).items():
        required = {x[0] for x in old if x[2] is None}
        new = [[*x[:2], None] if x[0] in required else x for x in now[name]]  # It may gain one.
        assert all(x in new for x in old), name
        in_order = [x for x in old if x[1].startswith("POSITIONAL")]
        assert new[: len(in_order)] == in_order, name
        assert all(x[2] is not None or x[1].startswith("VAR") for x in new if x not in old), name


def test_no_path_of_a_machine_is_inside():
    for name, data in files().items():
        assert not any(x in data for x in (b"site-packages", b"/home/", b"/root/", b"/tmp/")), name
