import os

import pytensor
import pytest
from hypothesis import HealthCheck, settings

from optrules.core import definition

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytensor.config.on_opt_error = "raise"  # Or else a rewrite that fails is only logged.
# PyTorch mode then runs the same graph eagerly, in seconds instead of minutes.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run tests/gpu on a real GPU")


def pytest_configure(config):
    if not config.getoption("hardware"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(autouse=True)
def _forget_rules_that_a_test_defines():
    before = dict(definition.RULES_AND_WRAPPERS)
    yield
    definition.RULES_AND_WRAPPERS.clear()
    definition.RULES_AND_WRAPPERS.update(before)
