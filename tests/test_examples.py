"""Runs examples/."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from harness import assert_close, python
from safetensors.numpy import load_file
from scipy.special import log_softmax

import optrules

EXAMPLES = Path(__file__).parent.parent / "examples"
DIGITS = str(EXAMPLES / "digits.py")


def accuracy(printed):
    return float(re.search(r"Final held-out accuracy: ([\d.]+)%", printed)[1])


def test_digits_passes_95_percent():
    printed = python(DIGITS)
    assert "clip(nan_guard(adam" in printed
    assert accuracy(printed) > 95


def test_digits_takes_an_expression(run_script):
    printed = run_script(Path(DIGITS), "--rule", "Momentum(SGD(lr=0.05))", "--epochs", "5")
    assert "Compiling momentum(sgd(learning_rate=0.05))" in printed
    assert accuracy(printed) > 90


@pytest.mark.slow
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
def example(tmp_path, run_script):
    def run(name, *args, **options):
        printed = run_script(EXAMPLES / f"{name}.py", *args, **options)
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return printed

    return run


def numbers(pattern, printed):
    return [float(x) for x in re.findall(pattern, printed)]


def loss_in_numpy(name, epochs):
    """The example's network and batches, trained by the rule's NumPy model."""
    common = runpy.run_path(str(EXAMPLES / "common.py"))
    (x, _, y, _), rng = common["digits"](), np.random.default_rng(0)
    params = {p.name: p.get_value().astype("float64") for p in common["Network"]().params}
    step = getattr(reference, name)()
    for _ in range(epochs):
        losses = []
        for batch in np.array_split(rng.permutation(len(y)), len(y) // 32):
            hidden = np.maximum(x[batch] @ params["w1"] + params["b1"], 0)
            logp, truth = log_softmax(hidden @ params["w2"] + params["b2"], 1), np.eye(10)[y[batch]]
            losses.append(-(logp * truth).sum() / len(batch))
            top = (np.exp(logp) - truth) / len(batch)
            below = top @ params["w2"].T * (hidden > 0)
            grads = {"w1": x[batch].T @ below, "b1": below.sum(0)}
            grads |= {"w2": hidden.T @ top, "b2": top.sum(0)}
            moves = step(params, grads, losses[-1], 1)
            params = {key: p + moves[key].delta for key, p in params.items()}
    return np.mean(losses)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_rule_is_compared(example):
    printed = dict(re.findall(r"(\w+) +loss (\S+)", example("compare_rules", "--epochs", "2")))
    assert (
        sorted([*printed, "levenberg_marquardt", "natural_gradient", "rprop"]) == optrules.names()
    )
    assert float(printed.pop("lbfgs")) < 0.7
    for name, loss in printed.items():
        # These magnify rounding.
        slack = 0.25 if name in ("adasecant", "adagain", "muon", "soap") else 0.01
        assert_close(float(loss), loss_in_numpy(name, 2), slack)


def test_mean_normalize_rescues_shifted_digits(example):
    printed = example("shifted_digits")
    assert numbers(r"at best (\S+)%", printed)[0] < 60
    assert numbers(r"accuracy (\S+)%", printed)[1] > 95


def test_the_recurrent_model_needs_its_clip(example):
    printed = example("characters", "--steps", "100")
    assert re.search(r"^sgd +blew up", printed)
    assert numbers(r"(\S+) at the end", printed)[0] < 2.6


@pytest.mark.slow
def test_embeddings_learn(example):
    assert (
        numbers(r"(\S+) at the end", example("embeddings", "--steps", "300"))[0] < 3.2
    )  # From 4.2.


def test_the_posterior_is_plotted(example):
    ours, gaussian = numbers(r"SD (\S+) times", example("posterior", mode="NUMBA"))
    assert gaussian < 0.8 < ours < 1.25


def test_the_curve_fit_matches_nist(example):
    printed = example("curve_fit")
    assert "size   700 ± 16" in printed and "It converged" in printed


@pytest.mark.slow
def test_finetune_learns_and_resumes(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    except OSError:
        pytest.skip("the model cannot be downloaded")

    def run(batches):
        options = "--layers=1", "--frozen=2", f"--batches={batches}"
        return python(EXAMPLES / "finetune.py", *options, cwd=tmp_path)

    first, second = run(2), run(40)
    assert "Compiling the classifier" in first
    assert "Resuming after batch 2." in second
    assert numbers(r"accuracy: (\S+)%", first)[0] < 30 < numbers(r"accuracy: (\S+)%", second)[0]


@pytest.mark.slow
def test_the_self_check_steps_on_each_back_end():
    printed = python("-m", "optrules")
    assert re.search(r"Processor .* \d+-bit vectors", printed)
    assert re.search("NumPy arrays +ok\nNumba mode +ok", printed) and "FAILED" not in printed
