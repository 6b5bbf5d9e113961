"""The rules that optax also has, against it at every step, and what is particular to each."""

import numpy as np
import pytest
from harness import NUMBA, Run, assert_close, fused_steps, normal
from trajectories import optax_steps

import optrules
from optrules import adafactor, averaged, muon, prodigy, rprop, schedule_free_adamw, soap
from optrules.schedules import linear

SHAPES = [(6, 4), (3, 5), (7,), (), (4, 2, 5)]
START = normal(0, SHAPES)
# With a drift, which rules that estimate a distance need.
GRADIENTS = [[1 + g for g in normal(seed, SHAPES)] for seed in range(1, 26)]
PEERS = {
    optrules.lion: lambda o: o.lion(1e-4),
    optrules.lion(beta1=0.5, beta2=0.7, weight_decay=0.3): lambda o: o.lion(
        1e-4, 0.5, 0.7, None, 0.3
    ),
    optrules.lamb: lambda o: o.lamb(1e-3),
    optrules.lamb(beta1=0.5, epsilon=0.1, weight_decay=0.3): lambda o: o.lamb(
        1e-3, 0.5, eps=0.1, weight_decay=0.3
    ),
    optrules.ademamix: lambda o: o.contrib.ademamix(1e-3),
    optrules.ademamix(beta3=0.95, alpha=2, epsilon=0.1, weight_decay=0.3): lambda o: (
        o.contrib.ademamix(1e-3, b3=0.95, alpha=2, eps=0.1, weight_decay=0.3)
    ),
    optrules.lars: lambda o: o.lars(1.0),
    optrules.lars(weight_decay=0.2, trust_coefficient=0.05, epsilon=0.5, nesterov=True): lambda o: (
        o.lars(1.0, 0.2, trust_coefficient=0.05, eps=0.5, nesterov=True)
    ),
    optrules.radam: lambda o: o.radam(1e-3),
    optrules.radam(beta2=0.9, threshold=8): lambda o: o.radam(1e-3, b2=0.9, threshold=8),
    optrules.radam(beta2=0.6): lambda o: o.radam(1e-3, b2=0.6 - 1e-15),
    optrules.adabelief: lambda o: o.adabelief(1e-3),
    optrules.adabelief(epsilon=0.1, epsilon_root=0.01): lambda o: o.adabelief(
        1e-3, eps=0.1, eps_root=0.01
    ),
    adafactor: lambda o: o.adafactor(0.01),
    adafactor(min_dim_size_to_factor=3, momentum=0.5, weight_decay=0.01): lambda o: o.adafactor(
        0.01, 3, momentum=0.5, weight_decay_rate=0.01
    ),
    adafactor(
        min_dim_size_to_factor=4,
        decay_rate=0.5,
        multiply_by_parameter_scale=False,
        clipping_threshold=None,
    ): lambda o: o.adafactor(0.01, 4, 0.5, 0, False, None),
    muon: lambda o: o.contrib.muon(0.02),
    muon(beta=0.5, ns_steps=3, nesterov=False, weight_decay=0.2, beta2=0.9): lambda o: (
        o.contrib.muon(0.02, ns_steps=3, beta=0.5, nesterov=False, weight_decay=0.2, adam_b2=0.9)
    ),
    prodigy: lambda o: o.contrib.prodigy(),
    prodigy(
        beta3=0.9, estim_lr0=1e-3, estim_lr_coef=0.7, weight_decay=0.1, safeguard_warmup=True
    ): lambda o: o.contrib.prodigy(1.0, (0.9, 0.999), 0.9, 1e-8, 1e-3, 0.7, 0.1, True),
    schedule_free_adamw: lambda o: o.contrib.schedule_free_adamw(),
    schedule_free_adamw(warmup_steps=8, beta1=0.7, weight_decay=0.2, weight_lr_power=1): lambda o: (
        o.contrib.schedule_free_adamw(0.0025, 8, 0.7, weight_decay=0.2, weight_lr_power=1)
    ),
}


@pytest.mark.parametrize("rule", PEERS, ids=repr)
def test_every_step_is_optaxs(rule):
    # optax keeps some of these rules' scalars in float32.
    rough = rule.__name__ == "adafactor" or "warmup_steps" in repr(rule)
    # optax's muon gives a stack of matrices Adam's step. test_muon.py has ours.
    count = 4 if rule.__name__ == "muon" else 5
    start, gradients = START[:count], [x[:count] for x in GRADIENTS]
    run, before, earlier = Run(rule, *start), start, start
    for grads, (wanted, _) in zip(
        gradients, optax_steps(PEERS[rule], start, gradients), strict=True
    ):
        after = run.step(*grads)
        for a, b, w, e in zip(after, before, wanted, earlier, strict=True):
            assert_close(a - b, w - e, *((1e-5, 1e-8) if rough else (1e-8, 1e-14)))
        before, earlier = after, wanted


def test_rprop_takes_the_steps_that_optax_works_out():
    """optax 0.2.9 then applies each a call late, so its state is what we compare."""
    options = {"eta_minus": 0.3, "eta_plus": 1.5, "min_step_size": 0.004, "max_step_size": 0.05}
    run = Run(rprop(**options), *START)
    seen = optax_steps(lambda o: o.rprop(0.01, **options), START, GRADIENTS)
    for grads, (_, (state, _)) in zip(GRADIENTS, seen, strict=True):
        wanted = [p - step for p, step in zip(run.values, state.prev_updates, strict=True)]
        assert_close(run.step(*grads), wanted)


def test_rprop_follows_a_schedule_to_zero():
    run = Run(rprop(learning_rate=linear(0.1, 0, 2)), 1)
    assert_close([run.step(1) for _ in range(4)], [0.9, 0.84, 0.84, 0.84])


def test_schedule_free_is_evaluated_at_its_average():
    run, optax = Run(schedule_free_adamw, *START), pytest.importorskip("optax")
    with averaged(run.updates):
        assert_close(run.values, START, 0)
    for grads in GRADIENTS:
        run.step(*grads)
    params, state = optax_steps(PEERS[schedule_free_adamw], START, GRADIENTS)[-1]
    with averaged(run.updates):
        assert_close(run.values, optax.contrib.schedule_free_eval_params(state, params))
    assert_close(run.values, params)


def test_adafactor_keeps_a_row_and_a_column_in_one_fused_step():
    run = Run(adafactor, np.ones((128, 200), "float32"))
    sizes = sorted(x.size for x in optrules.state_dict(run.updates).values())
    assert (sizes, len(fused_steps(run.function))) == ([1, 1, 128, 200, 128 * 200], 1)
    assert_close(run.step(np.zeros((128, 200))), 1, 0)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", NUMBA])
def test_soap_does_not_depend_on_the_axes(mode):
    start, left, right, *gradients = normal(1, [(4, 4)] * 25)
    left, right = np.linalg.qr(left)[0], np.linalg.qr(right)[0]
    ends = []
    for turn in (lambda x: x, lambda x: left @ x @ right):
        run = Run(soap(every=3), turn(start), mode=mode)
        run.step(turn(gradients[0]))  # This one is Adam's.
        run.params[0].set_value(turn(start))
        ends.append([run.step(turn(g)) for g in gradients[1:]][-1])
    assert_close(left @ ends[0] @ right, ends[1], 1e-7)


@pytest.mark.parametrize("rule", [muon, soap], ids=repr)
def test_matrix_products_stay_in_float32_between_a_few_fused_steps(rule):
    run = Run(optrules.clip(rule), *normal(0, [(5, 3), (3, 6), (4, 4)], "float32"))
    nodes = run.function.maker.fgraph.toposort()
    assert {x.dtype for node in nodes for x in node.outputs if x.ndim == 2} == {"float32"}
    assert len(fused_steps(run.function)) <= 5
