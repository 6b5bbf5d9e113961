"""optrules.compat against PyMC's own functions."""

import inspect
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import Run, assert_close, fused_steps, normal
from trajectories import GRADIENTS, START, final

import optrules
from optrules import compat

pytestmark = [pytest.mark.fast, pytest.mark.oldest]
theirs = pytest.importorskip("pymc.variational.updates")
NAMES = [
    name
    for name, x in vars(theirs).items()
    if inspect.isfunction(x) and x.__module__ == theirs.__name__ and not name.startswith("_")
]
RULES = [x for x in NAMES if "learning_rate" in inspect.signature(getattr(theirs, x)).parameters]
OTHER = {"learning_rate": 0.07, "epsilon": 0.01, "n_win": 4}


def test_every_name_has_pymcs_signature():
    assert sorted([*NAMES, "amsgrad"]) == compat.__all__
    for name in NAMES:
        ours, wanted = (inspect.signature(getattr(x, name)).parameters for x in (compat, theirs))
        assert [x.replace(annotation=x.empty) for x in ours.values()] == list(wanted.values())


@pytest.mark.parametrize("defaults", [True, False])
@pytest.mark.parametrize("name", RULES)
def test_every_rule_gives_pymcs_numbers_from_one_fused_step(name, defaults):
    names = list(inspect.signature(getattr(theirs, name)).parameters)[2:]
    values = [] if defaults else [OTHER.get(x, 0.5 + i / 10) for i, x in enumerate(names)]

    def by_position(module):
        return lambda grads, params: getattr(module, name)(grads, params, *values)

    # PyMC rounds Python numbers to float32 where it can, and these to float64.
    wanted = final(by_position(theirs))
    assert_close(final(by_position(compat)), wanted, 1e-7)
    configured = getattr(compat, name)(**dict(zip(names, values, strict=False)))
    assert_close(final(configured), wanted, 1e-7)
    assert len(fused_steps(Run(optrules.clip(getattr(compat, name)), *START).function)) == 1
    assert pickle.loads(pickle.dumps(getattr(compat, name))) is getattr(compat, name)


def test_amsgrad_keeps_the_largest_uncorrected_square():
    p, m, v, top = START[0], 0, 0, 0
    for t, (g, *_) in enumerate(GRADIENTS, 1):
        m, v = 0.9 * m + 0.1 * g, 0.5 * v + 0.5 * g * g
        top = np.maximum(top, v)
        p = p - 1e-3 * np.sqrt(1 - 0.5**t) / (1 - 0.9**t) * m / (np.sqrt(top) + 0.1)
    assert_close(final(compat.amsgrad(beta2=0.5, epsilon=0.1))[0], p)


@pytest.mark.parametrize("name", ["apply_momentum", "apply_nesterov_momentum"])
@pytest.mark.parametrize(("base", "chosen"), [("sgd", None), ("adagrad", None), ("adam", 2)])
def test_momentum_on_existing_updates(name, base, chosen):
    def rule(module):
        return lambda grads, params: getattr(module, name)(
            getattr(module, base)(grads, params), chosen and params[:chosen], 0.7
        )

    assert_close(final(rule(compat)), final(rule(theirs)), 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_norm_constraints(dtype):
    matrix, block = map(pt.as_tensor, normal(0, [(3, 4), (2, 3, 2)], dtype))

    def results(module):
        scaled, norm = module.total_norm_constraint([matrix, block], 2, 0.01, return_norm=True)
        limited = [module.norm_constraint(x, 1.5) for x in (matrix, block)]
        limited += module.total_norm_constraint([matrix], 100)
        return [*scaled, norm, *limited, module.norm_constraint(matrix[0], 0.1, [0], 0.5)]

    with pytensor.config.change_flags(floatX=dtype, mode="FAST_COMPILE"):
        for ours, wanted in zip(results(compat), results(theirs), strict=True):
            assert ours.dtype == wanted.dtype == dtype
            assert_close(ours.eval(), wanted.eval(), 1e-6)


def test_errors_are_value_errors_as_in_pymc():
    w = pytensor.shared(np.ones(2))
    assert_close(compat.get_or_compute_grads((w**3).sum(), [w])[0].eval(mode="FAST_COMPILE"), 3)
    for call in (
        lambda: compat.adam(0.01),
        lambda: compat.sgd(params=[w]),
        lambda: compat.sgd([w, w], [w]),
        lambda: compat.sgd([w], [2 * w]),
        lambda: compat.get_or_compute_grads([w], [2 * w]),
        lambda: compat.norm_constraint(w, 1),
    ):
        with pytest.raises(ValueError, match=r"Give|shared"):
            call()
