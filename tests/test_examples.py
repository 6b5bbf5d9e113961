"""Runs examples/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import python
from safetensors.numpy import load_file

import optrules

EXAMPLES = Path(__file__).parent.parent / "examples"
DIGITS = str(EXAMPLES / "digits.py")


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


def test_digits_ends_with_the_same_bits_after_being_killed(tmp_path):
    def command(name):
        return [DIGITS, "--config", EXAMPLES / "digits.yaml", "--checkpoint", tmp_path / name]

    assert accuracy(python(*command("alone"))) > 95
    with subprocess.Popen([sys.executable, *command("killed")], stdout=subprocess.PIPE) as run:
        next(line for line in run.stdout if line.startswith(b"epoch   3"))
        run.kill()
    resumed_after = int(re.search(r"Resuming after epoch (\d+)", python(*command("killed")))[1])
    assert 3 <= resumed_after < 40
    alone, killed = (load_file(tmp_path / name) for name in ("alone", "killed"))
    assert {k: x.tobytes() for k, x in alone.items()} == {k: x.tobytes() for k, x in killed.items()}


def test_digits_explains_an_unknown_rule():
    done = subprocess.run(
        [sys.executable, DIGITS, "--rule", "adan"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Did you mean 'adam'" in done.stderr


@pytest.fixture
def example(tmp_path):
    def run(name, *args):
        # These runs are too short to repay compiling.
        quick = os.environ | {"PYTENSOR_FLAGS": "mode=FAST_COMPILE,cxx=", "OMP_NUM_THREADS": "1"}
        printed = python(EXAMPLES / f"{name}.py", *args, cwd=tmp_path, env=quick)
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return printed

    return run


def numbers(pattern, printed):
    return [float(x) for x in re.findall(pattern, printed)]


def test_every_rule_is_compared(example):
    losses = numbers(r"loss (\S+)", example("compare_rules", "--epochs", "3"))
    assert len(losses) == len(optrules.names()) - 2
    assert max(losses) < 2.3


def test_mean_normalize_rescues_shifted_digits(example):
    printed = example("shifted_digits")
    assert numbers(r"at best (\S+)%", printed)[0] < 60
    assert numbers(r"accuracy (\S+)%", printed)[1] > 95


def test_the_recurrent_model_needs_its_clip(example):
    printed = example("characters", "--steps", "100")
    assert re.search(r"^sgd +blew up", printed)
    assert numbers(r"(\S+) at the end", printed)[0] < 2.6


def test_embeddings_learn(example):
    assert (
        numbers(r"(\S+) at the end", example("embeddings", "--steps", "300"))[0] < 3.2
    )  # From 4.2.


def test_the_posterior_is_plotted(example):
    default, ours = numbers(r"KL (\S+)", example("posterior", "--steps", "2000"))
    assert default > 1000
    assert ours < 0.5
