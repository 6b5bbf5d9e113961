import gc
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytensor
import pytest
from hypothesis import HealthCheck, settings

import optrules
from optrules.defining import definition

gc.set_threshold(100_000)  # Compiling makes many small objects, and few cycles.
os.environ["MPLBACKEND"] = "agg"  # Plots open no window.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytensor.config.on_opt_error = "raise"  # Or else a rewrite that fails is only logged.
# For the tests that start another interpreter.
_paths = [str(Path(__file__).parent / "helpers"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
# PyTorch mode then runs the same graph eagerly, in seconds instead of minutes.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run tests/gpu on a real GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_torch") and not find_spec("torch"):
        pytest.skip("torch is not installed")


def pytest_configure(config):
    if not config.getoption("hardware"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_runtest_logfinish():
    # What outlives a test is mostly modules and compiled code. Later collections skip it.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _forget_rules_that_a_test_defines():
    before = dict(definition.RULES_AND_WRAPPERS)
    yield
    definition.RULES_AND_WRAPPERS.clear()
    definition.RULES_AND_WRAPPERS.update(before)


@pytest.fixture
def set_threads():
    """Puts the number of threads back afterwards, however it was changed."""
    before = optrules.get_num_threads()
    yield optrules.set_num_threads
    optrules.set_num_threads(before)


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys, set_threads):
    """Runs a file as `python` would, but with no wait for imports, and gives what it prints."""

    def run(path, *args, mode="FAST_COMPILE"):  # Most are too short to repay compiling.
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.setattr(sys, "argv", [str(path), *args])
        with pytensor.config.change_flags(mode=mode):
            runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def native_jax(monkeypatch):
    """JAX mode calls the kernels for a step of any size, as it does for a large one."""
    pytest.importorskip("jax")
    monkeypatch.setattr("optrules.fusion.in_jax.SMALL_NODES", 0)


@pytest.fixture(autouse=True)
def _no_cxx_unless_asked_for(request, monkeypatch):
    """From a cold cache, g++ would spend minutes on folding constants and on loops' bodies."""
    asked = "CVM" in request.node.name or request.node.get_closest_marker("uses_cxx")
    is_the_default = pytensor.__version__.startswith("2.")
    if asked or is_the_default:
        yield
        return
    monkeypatch.setenv("PYTENSOR_FLAGS", "cxx=", prepend=",")  # For other interpreters.
    with pytensor.config.change_flags(cxx=""):
        yield
