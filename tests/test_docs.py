"""Runs the examples in the README, the docs and examples/. tests/gpu runs those in gpu.md."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import python

import optrules
from optrules.core.definition import RULES_AND_WRAPPERS

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
DIGITS = str(ROOT / "examples" / "digits.py")


@pytest.mark.parametrize("page", sorted(name for name in CODE if CODE[name] and name != "gpu.md"))
def test_code_blocks_run(page):
    assert python("-c", "\n".join([*CODE[page], "print('done')"])).endswith("done\n")


@pytest.mark.parametrize("name", [definition.name for definition in RULES_AND_WRAPPERS.values()])
def test_the_reference_gives_the_real_defaults(name):
    (heading,) = re.findall(rf"^### `{name}\((.*)\)`$", "\n".join(PAGES.values()), re.MULTILINE)
    documented = inspect.signature(eval(f"lambda {heading}: None")).parameters
    real = inspect.signature(getattr(optrules, name)).parameters
    assert {key: x.default for key, x in documented.items()} == {
        key: x.default
        for key, x in real.items()
        if key not in ("loss_or_grads", "params", "loss", "fused")
    }


def accuracy(printed):
    return float(re.search(r"Final held-out accuracy: ([\d.]+)%", printed)[1])


def test_digits_passes_95_percent():
    printed = python(DIGITS)
    assert "clip(nan_guard(adam" in printed
    assert accuracy(printed) > 95


def test_digits_takes_an_expression():
    printed = python(DIGITS, "--rule", "Momentum(SGD(lr=0.05))", "--epochs", "5")
    assert "Compiling momentum(sgd(learning_rate=0.05))" in printed
    assert accuracy(printed) > 90


def test_digits_explains_an_unknown_rule():
    done = subprocess.run(
        [sys.executable, DIGITS, "--rule", "adan"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Did you mean 'adam'" in done.stderr
