import os
import re
from pathlib import Path

import pytensor
import pytest
from hypothesis import HealthCheck, settings

from optrules.core import definition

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
    parser.addoption("--quick", action="store_true", help="leave out the cases in SLOW")


# Long compilations, each of code that other cases also run. CI has no time for them.
SLOW = re.compile(
    r"modes_agree\[(simplex|line_search|natural_gradient|decorrelate)-FAST_RUN"
    r"|matches_the_plain_graph\[(?!adam-).*-bare"
    r"|closed_form\[float64-JAX"
    r"|nothing_as_large_as_the_table_is_built\[CVM"
)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("quick") and SLOW.search(item.name):
            item.add_marker(pytest.mark.skip("slow"))


def pytest_configure(config):
    if not config.getoption("hardware"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(autouse=True)
def _forget_rules_that_a_test_defines():
    before = dict(definition.RULES_AND_WRAPPERS)
    yield
    definition.RULES_AND_WRAPPERS.clear()
    definition.RULES_AND_WRAPPERS.update(before)


@pytest.fixture
def native_jax(monkeypatch):
    """JAX mode calls the kernels for a step of any size, as it does for a large one."""
    pytest.importorskip("jax")
    monkeypatch.setattr("optrules.fusion.in_jax.SMALL_NODES", 0)


@pytest.fixture(autouse=True)
def _no_cxx_unless_asked_for(request):
    """From a cold cache, g++ would spend minutes on folding constants and on loops' bodies."""
    asked = "CVM" in request.node.name or request.node.get_closest_marker("uses_cxx")
    is_the_default = pytensor.__version__.startswith("2.")
    with pytensor.config.change_flags(**{} if asked or is_the_default else {"cxx": ""}):
        yield
