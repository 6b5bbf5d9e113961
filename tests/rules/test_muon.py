"""`muon`'s options for real models."""

import numpy as np
import pytensor
import pytest
import reference
from harness import Run, assert_close, needs_torch, normal

from optrules import muon, scale_rate

pytestmark = pytest.mark.oldest


def moved(rule, g):
    return Run(rule, 0 * g).step(g)


@pytest.mark.parametrize("shape", [(40, 7), (7, 40), (9, 8), (1, 5)])
def test_long_and_nearly_singular_matrices_keep_their_digits_in_float32(shape):
    left, right, noise = normal(0, [(shape[0], 1), (1, shape[1]), shape])
    g = (left @ right + 0.01 * noise).astype("float32")
    (wanted,) = reference.trajectory(reference.muon(), [0 * g], [[g]])
    assert_close(moved(muon, g), wanted, 0, 1e-4 * abs(wanted).max())


def test_a_kernel_is_a_matrix_with_its_outputs_on_either_side():
    (g,) = normal(0, [(2, 3, 4, 30)])
    wanted = moved(muon, g.reshape(24, 30)).reshape(g.shape)
    assert_close(moved(muon(flatten=True), g), wanted)
    assert_close(moved(muon(flatten=True, input_axis=1), g.T.copy()), wanted.T, 1e-8)
    assert_close(moved(muon, g.T.copy()), wanted.T, 1e-8)


def test_each_matrix_of_a_stack_steps_alone():
    (g,) = normal(0, [(3, 8, 5)])
    assert_close(moved(muon, g), np.array([moved(muon, x) for x in g]), 1e-9)


def test_adams_part_has_its_own_rate_which_is_scaled_with_the_other():
    rule = muon(adam_learning_rate=0.001, nesterov=False)
    assert_close(moved(rule, np.ones(3)), -0.001, 1e-7)
    assert_close(moved(scale_rate(rule, {"a": 0.5}), np.ones(3)), -0.0005, 1e-7)
    assert_close(moved(rule, np.eye(3)), moved(muon(nesterov=False), np.eye(3)))


@needs_torch
@pytest.mark.parametrize("match_adam", [False, True])
def test_against_torchs_muon(match_adam):
    import torch

    (g,) = normal(0, [(24, 6)], "float32")
    p = torch.zeros(g.shape)
    p.grad = torch.tensor(g)
    scaling = "match_rms_adamw" if match_adam else None
    torch.optim.Muon([p], lr=0.02, weight_decay=0, adjust_lr_fn=scaling).step()
    # torch iterates in bfloat16.
    ours = moved(muon(input_axis=1, match_adam=match_adam), g)
    assert np.linalg.norm(ours - p.numpy()) < 0.05 * np.linalg.norm(ours)


def test_the_plain_graph_can_be_differentiated():
    w = pytensor.shared(np.eye(2, 5))
    new = muon((w**3).sum(), w, fused=False)[w]
    assert np.isfinite(pytensor.grad(new.sum(), w).eval(mode="FAST_COMPILE")).all()
