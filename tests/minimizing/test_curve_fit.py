"""`curve_fit` and the errors of every solver, against SciPy, NIST and closed forms."""

import math
import pickle
import sys
import warnings
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import ROOT, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import optrules
from optrules import box, curve_fit, lbfgs, levenberg_marquardt, minimize
from optrules.curves import duals

sys.path.append(str(ROOT / "benchmarks"))
import nist

pytestmark = [pytest.mark.fast, pytest.mark.filterwarnings("error::optrules.ConvergenceWarning")]
TIGHT = {"method": "trf", "jac": "3-point", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
QUICK = {"mode": "FAST_COMPILE", "progressbar": False}


def decay(x, size, rate, floor):
    return size * np.exp(-rate * x) + floor


def measured(count=30, seed=0):
    x = np.linspace(0, 6, count)
    return x, decay(x, 3, 0.7, 0.5) + np.random.default_rng(seed).normal(0, 0.1, count)


X, Y = measured()


def assert_same(ours, theirs):
    assert_close(ours[0], theirs[0], 1e-5)
    assert_close(ours[1], theirs[1], 1e-3, 1e-6 * abs(theirs[1]).max())


@pytest.mark.parametrize("name", [x for x in nist.PROBLEMS if x != "Lanczos1"])
def test_nists_values_and_errors(name):
    for start in (0, 1):
        values, errors = nist.fit_digits(curve_fit, name, start)
        assert values >= 6 and errors >= 4


@pytest.mark.parametrize("start", [0, 1])
def test_lanczos1_has_the_errors_that_float64_allows(start):
    """Its residuals are 1e-13, so rounding moves all the errors by about one part in 2,000."""
    digits = []
    for nudge in 1 + 1e-9 * np.arange(15):

        def fitted(f, x, y, p0, nudge=nudge):
            fit = curve_fit(f, x, y, nudge * np.array(p0))
            ratios = np.sqrt(fit.covariance.diagonal()) / nist.PROBLEMS["Lanczos1"]["sd"]
            assert np.ptp(ratios) < 1e-6
            return fit

        digits.append(nist.fit_digits(fitted, "Lanczos1", start))
    values, errors = np.transpose(digits)
    assert values.min() >= 6 and np.median(errors) >= 3


@settings(max_examples=30)
@given(
    st.integers(0, 99),
    st.sampled_from(["linear", "huber", "soft_l1", "cauchy", "arctan"]),
    st.sampled_from([None, 0.2, 0.1 + X / 10, 0.04 * 0.5 ** abs(X[:, None] - X)]),
    st.booleans(),
)
def test_the_arguments_mean_what_they_do_in_scipy(seed, loss, sigma, absolute_sigma):
    x, y = measured(seed=seed)
    y[5] += 1
    options = {"sigma": sigma, "absolute_sigma": absolute_sigma, "loss": loss, "f_scale": 2}
    options |= {"p0": [3, 1, 0.5], "bounds": (-1, 10)}
    assert_same(
        curve_fit(decay, x, y, **options), optimize.curve_fit(decay, x, y, **options, **TIGHT)
    )


@pytest.mark.parametrize("function", duals._FACTORS, ids=lambda x: x.__name__)
def test_each_derivative(function):
    at = np.array([0.3, 0.8])[: function.nin]
    found = function(*(duals.Dual(x, {i: 1.0}) for i, x in enumerate(at))).slopes
    wanted = optimize.approx_fprime(at, lambda x: function(*x))
    assert_close(np.array(list(found.values())), wanted, 1e-5, 1e-7)


def adds_in_place(x, size, rate, floor):
    y = np.zeros_like(x)
    y += size * np.exp(-rate * x)
    return np.where(x < 0, 0, np.clip(y, None, 99) + floor)


def writes_through_out(x, size, rate, floor):
    y = np.zeros_like(x)
    np.exp(-rate * x, out=y)
    return size * y + floor


@pytest.mark.parametrize(
    ("f", "is_exact"),
    [
        (lambda x, a, b, c: a * pt.exp(-b * x) + c, True),
        (lambda x, a, b, c: decay(x, a, b if b > 0.8 else np.sqrt(b * b), c), True),
        (adds_in_place, True),
        (lambda x, a, b, c: np.where(b * x == 0, a + c, decay(x, a, b, c)), True),
        (lambda x, *p: decay(x, *p), True),
        (lambda x, a, b, c: decay(x, a, b, 0) + np.polyval([0, c], x), True),
        (lambda x, a, b, c: np.sum(np.array([a, c]) * np.c_[np.exp(-b * x), x**0], 1), False),
        (lambda x, a, b, c: decay(x, a, b, 0) + np.asarray(c) * np.ones(len(x)), False),
        (writes_through_out, False),
        (lambda x, a, b, c: [a * math.exp(-b * t) + c for t in x], False),
        (lambda x, a, b, c: a * pt.exp(-(b if b > 0 else 0) * x) + c, False),
        (lambda x, a, b, c: pt.stack([a, c]) @ pt.stack([pt.exp(-b * x), 1 + 0 * x]), False),
    ],
)
def test_any_way_of_writing_the_model(f, is_exact):
    fit = curve_fit(f, X, Y, [1, 1, 1])
    assert_same(fit, optimize.curve_fit(decay, X, Y, **TIGHT))
    assert fit.exact_derivatives == is_exact == ("differences" not in str(fit))
    assert_close(fit.predict(X).y, decay(X, *fit.values))
    assert fit.steps < 20


class Degrees(np.ndarray):
    """As astropy's quantities do, it keeps its unit in a product, and `cos` converts it."""

    def __array_ufunc__(self, function, method, *args):
        args = [np.asarray(x) if isinstance(x, Degrees) else x for x in args]
        if function in (np.cos, np.sin):
            return function(np.radians(*args))
        result = function(*args)
        return result if isinstance(result, duals.Dual) else np.asarray(result).view(Degrees)


def test_an_array_with_units_gives_no_wrong_slopes():
    def f(x, size, phase):
        return size * np.cos((20 * x - phase) * np.array(1.0).view(Degrees))

    assert_same(curve_fit(f, X, Y, [1, 20]), optimize.curve_fit(f, X, Y, [1, 20], **TIGHT))


def edge(x, size, gap):
    return size * np.sqrt(np.clip(x - gap, 0, None))


def at_an_edge(x, seed):
    return edge(x, 2, 1.73) + np.random.default_rng(seed).normal(0, 0.05, len(x))


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("seed", range(6))
def test_a_threshold_that_starts_on_a_point_leaves_its_cusp(seed, copies):
    y = at_an_edge(x := np.repeat(np.linspace(1, 3, 11), copies), seed)
    wanted = optimize.curve_fit(edge, x, y, [2, 1.73], **TIGHT)
    assert_same(curve_fit(edge, x, y, [1, 1.4]), wanted)


@pytest.mark.parametrize(("count", "loss"), [(300, "linear"), (300, "huber"), (20_001, "linear")])
def test_a_threshold_that_ends_on_a_point_has_no_tiny_error(count, loss):
    x, misses, on_a_point = np.linspace(1, 3, count), [], 0
    for seed in range(12):
        with warnings.catch_warnings(action="ignore"):  # Some stall there.
            fit = curve_fit(edge, x, at_an_edge(x, seed), [2, 1.6], loss=loss)
        on_a_point += fit.converged and abs(x - fit.params["gap"]).min() < 1e-8
        misses.append(abs(fit.params["gap"] - 1.73) / fit.standard_errors["gap"])
    assert on_a_point and 0.2 < np.median(misses) < max(misses) < 6


def test_minimize_leaves_a_cusp_too():
    y = at_an_edge(x := np.linspace(1, 3, 11), 0)
    w = pytensor.shared(np.array([1, 1.4]))
    r = w[0] * pt.sqrt(pt.maximum(x - w[1], 1e-300)) - y
    result = minimize(r @ r, [w], levenberg_marquardt(residuals=r), **QUICK)
    wanted = optimize.curve_fit(edge, x, y, [2, 1.73], **TIGHT)
    assert_same((w.get_value(), result.covariance), wanted)


def test_a_direction_that_is_too_weak_to_measure_still_widens_the_other_errors():
    sigma = np.where(X == 0, 1e-10, 0.1)  # It pins the curve to the first point.
    fit = curve_fit(lambda x, a, b, c: decay(x, a, float(b), c), X, Y, sigma=sigma)
    pinned = curve_fit(lambda x, a, b: decay(x, a, b, Y[0] - a), X[1:], Y[1:])
    assert_close(fit.standard_errors["b"], pinned.standard_errors["b"], 0.01)


def test_a_line_on_a_cubic_in_raw_wavelengths():
    def line(x, height, *baseline, origin=0):
        return height * np.exp(-((x - 6560) ** 2) / 12) + np.polyval(baseline, x - origin)

    x = np.linspace(6550, 6575, 100)
    y = line(x, 1, 0.001, 0.01, 1, origin=6562) + np.random.default_rng(0).normal(0, 0.02, 100)
    fit, centred = (curve_fit(partial(line, origin=k), x, y, np.zeros(5)) for k in (0, 6562))
    assert_close(fit.standard_errors["height"], centred.standard_errors["height"], 1e-3)
    assert_close(fit.predict(x).high, centred.predict(x).high, 1e-4)


@pytest.mark.parametrize("seed", [9, 30, 35, 42])
def test_a_minimum_with_large_residuals_is_no_stall(seed):
    def wave(t, size, rate, phase, floor):
        return size * np.sin(rate * t + phase) + floor

    t, rng = np.linspace(0, 10, 100), np.random.default_rng(seed)
    y = wave(t, 1, 3, 0.5, 0) + rng.normal(0, 0.1, 100)
    fit = curve_fit(wave, t, y, [1, rng.uniform(1, 6), 0, 0])
    assert fit.loss > 40
    assert_same(fit, optimize.curve_fit(wave, t, y, fit.values, **TIGHT))


def test_a_dict_must_say_what_a_default_is_for():
    def f(x, size, rate=1, is_log=False, floor=0.5, kind="exp"):
        assert not is_log and kind == "exp"
        return decay(x, size, rate, floor)

    for p0, name in [({"size": 2}, "rate"), ({"rate": 1, "floor": 0}, "is_log")]:
        with pytest.raises(ValueError, match=f"p0 leaves out {name}"):
            curve_fit(f, X, Y, p0)
    fit = curve_fit(f, X, Y, {"rate": 1, "floor": 0}, fixed="is_log")
    assert_close(fit.values[[0, 1, 3]], curve_fit(decay, X, Y).values, 1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_model_may_raise_outside_its_domain(seed):
    x = np.linspace(1, 10, 10)
    y = edge(x, 1, 0.9) + np.random.default_rng(seed).normal(0, 0.1, 10)
    fit = curve_fit(lambda x, a, b: [a * math.sqrt(t - b) for t in x], x, y, [3, -5])
    assert_close(fit.values, optimize.curve_fit(edge, x, y, [1, 0.9], **TIGHT)[0], 1e-5)


def test_a_robust_loss_makes_no_cusp_in_a_line():
    x = np.linspace(0, 8, 10)
    y = 300 * x + 1000 + 100 * np.random.default_rng(2).normal(size=10)
    call = (lambda x, a, b: a * x + b), x, y, [300, 1000]
    assert_same(
        curve_fit(*call, loss="soft_l1"), optimize.curve_fit(*call, loss="soft_l1", **TIGHT)
    )


@pytest.mark.parametrize("seed", range(5))
def test_noise_in_differences_does_not_widen_a_redundant_models_band(seed):
    x, y = measured(seed=seed)
    fit = curve_fit(lambda x, a, b, k, c: decay(x, float(a) + b, k, c), x, y, [1, 2.3, 1, 1])
    ours, wanted = (each.predict([0.5, 2, 10]) for each in (fit, curve_fit(decay, x, y)))
    assert_close(ours.high - ours.y, wanted.high - wanted.y, 0.03)


def test_an_array_of_parameters_is_not_computed_with_point_by_point():
    with pytest.raises(TypeError, match="array of objects"):
        np.vander(X, 2) @ np.array([duals.Dual(x, {0: 1.0}) for x in np.ones(2)])


def test_changing_what_was_unpacked_leaves_the_result():
    values, covariance = fit = curve_fit(decay, X, Y)
    text = str(fit)
    values *= 1000
    covariance *= 1000
    assert str(fit) == text and fit.values.tolist() == list(fit.params.values())


def test_a_pandas_column_means_what_it_does_to_the_model():
    pandas = pytest.importorskip("pandas")
    for f, x in [
        (lambda group, a, b: np.array([a, b])[group], pandas.Series(np.arange(30) // 15)),
        (lambda t, a, b: decay(t / t.std(), a, b, 0.5), pandas.Series(X)),
    ]:
        assert_same(curve_fit(f, x, Y, [0, 1]), optimize.curve_fit(f, x, Y, [1, 1], **TIGHT))
    years = pandas.Series(np.arange(1990, 2020), dtype="int32")  # Its cubes would overflow.
    fit = curve_fit(lambda x, a, b: a * x**3 + b, years, 2e-9 * years.to_numpy(float) ** 3 + 1)
    assert_close(fit.values, np.array([2e-9, 1]), 1e-6)
    table, start = pandas.DataFrame({"t": X}), pandas.Series({"c": 0.4, "a": 2})
    fit = curve_fit(lambda d, a, b, c: decay(d.t, a, b, c), table, Y, start, fixed="c")
    assert fit.params["c"] == 0.4 and fit.exact_derivatives


def test_a_changed_global_is_followed():
    def line(x, slope):
        return unit * slope * pt.as_tensor(x)

    for unit in (1, 5):
        assert_close(curve_fit(line, [1, 2, 3], [2, 4, 6]).values[0], 2 / unit)


@pytest.mark.parametrize("offset", [0, -4, 2_459_000])
def test_differences_suit_a_centre_at_zero_or_far_from_it(offset):
    y = stats.norm.pdf(X, 4, 0.5) + (Y - decay(X, 3, 0.7, 0.5)) / 10

    def peak(x, size, centre, width):
        return size * stats.norm.pdf(x, centre, width)

    values, covariance = curve_fit(peak, X + offset, y, [1, offset + 4.2, 1])
    assert_same((values - [0, offset, 0], covariance), optimize.curve_fit(peak, X, y, [1, 4, 1]))


@pytest.mark.parametrize("count", [30, 20_000])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, *p: decay(x, *p).astype("float32"),
        lambda x, *p: decay(x.astype("float32"), *map(np.float32, p)),
        lambda x, a, b, c: a * np.exp(-b * x, dtype="float32") + c,
        lambda x, *p: decay(x, *p).round(6),
    ],
)
def test_a_model_with_fewer_digits_than_float64(f, count):
    x, y = measured(count)
    fit, (values, covariance) = curve_fit(f, x, y, [1, 1, 1]), optimize.curve_fit(decay, x, y)
    assert (abs(fit.values - values) < 0.05 * covariance.diagonal() ** 0.5).all()
    assert_close(fit.covariance.diagonal(), covariance.diagonal(), 0.01)
    assert fit.steps < 30


def test_noise_at_a_poor_start_does_not_loosen_the_fit():
    def rise(x, size, rate):
        return size * (1 - np.exp(-float(rate) * x))

    fit = curve_fit(rise, X, 3.5 - Y, [1, 1e-11])
    assert_same(fit, optimize.curve_fit(rise, X, 3.5 - Y, **TIGHT))


def test_a_rounded_or_randomly_noisy_model_has_the_clean_ones_band():
    rng, clean = np.random.default_rng(0), curve_fit(decay, X, Y)
    for f in (
        lambda x, *p: decay(x, *p).round(4),
        lambda x, *p: decay(x, *map(float, p)) + rng.normal(0, 1e-5, len(x)),
    ):
        found, wanted = (fit.predict([9]) for fit in (curve_fit(f, X, Y, [1, 1, 1]), clean))
        assert_close(found.high - found.y, wanted.high - wanted.y, 0.03)


def test_a_fast_wave_at_a_timestamp_is_not_taken_for_noise():
    def wave(t, size, start, period):
        return size * np.sin((t - float(start)) / period)

    t = 1.7e9 + X / 1000
    fit = curve_fit(wave, t, 2 * np.sin(X - 1) + 0.1 * np.sin(40 * X), [1, 1.7e9 + 8e-4, 1.1e-3])
    assert_close(fit.values - [0, 1.7e9, 0], np.array([2, 1e-3, 1e-3]), 0.05)


def test_differences_may_probe_outside_the_models_domain():
    def swing(t, size, damping):
        return size * np.exp(-damping * t) * np.cos(math.sqrt(1 - damping**2) * t)

    fit = curve_fit(swing, X, swing(X, 2, 0.92) + 1e-3 * np.sin(40 * X), [0, 0.9])
    assert_close(fit.predict(0.0).y, 2, 0.01)


def test_a_model_that_is_too_noisy_says_so():
    rng = np.random.default_rng(0)
    with pytest.warns(optrules.ConvergenceWarning, match="too noisy"):
        fit = curve_fit(lambda x, *p: decay(x, *p) + rng.normal(0, 0.03, 30), X, Y, [1, 1, 1])
    assert not fit.converged


def test_noise_is_weighed_as_the_residuals_are():
    x = np.linspace(0, 30, 60)
    y = decay(x, 1e6, 0.7, 0.01) * (1 + 0.03 * np.sin(40 * x))
    found = curve_fit(lambda x, *p: decay(x, *p).astype("float32"), x, y, [1e6, 0.8, 0.02], y)
    wanted = curve_fit(decay, x, y, [1e6, 0.8, 0.02], y)
    assert_close(found.covariance.diagonal(), wanted.covariance.diagonal(), 0.01)


@pytest.mark.parametrize("bounds", [None, (0, [10, 10, 1])])
def test_a_start_on_a_special_case_is_left(bounds):
    def growth(t, a, r, q):
        return a * np.exp(r * t) if q == 1 else (a ** (1 - q) + r * (1 - q) * t) ** (1 / (1 - q))

    y = growth(X, 2, 0.8, 0.7) + 0.1 * np.sin(40 * X)
    wanted = optimize.curve_fit(growth, X, y, [2, 0.8, 0.7], **TIGHT)
    assert_same(curve_fit(growth, X, y, [1, 0.5, 1], bounds=bounds), wanted)


def test_a_model_may_cache_on_its_parameters():
    cache = {"rate": None}

    def f(x, size, rate, floor):
        if rate != cache["rate"]:
            cache.update(rate=rate, shape=np.exp(-rate * x))
        return size * cache["shape"] + floor + 0 * rate

    assert_same(curve_fit(f, X, Y), optimize.curve_fit(decay, X, Y, **TIGHT))


def test_more_of_scipys_calls():
    pandas, sigma = pytest.importorskip("pandas"), np.where(X > 5, np.inf, 1)
    call = (lambda t, a, b, c: decay(t.to_numpy(), a, b, c)), pandas.Series(X), Y, None, sigma
    options = TIGHT | {"maxfev": 5000, "verbose": 0}
    assert_same(curve_fit(*call, **options), optimize.curve_fit(*call, **options))
    with pytest.raises(TypeError, match="no option 'full_output'"):
        curve_fit(decay, X, Y, full_output=True)


def test_a_convolution_is_plotted_at_the_datas_x():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    for f, count in [
        (lambda x, *p: np.convolve(decay(x, *p), [0.5, 0.5], "same"), 30),
        (decay, 400),
    ]:
        figure = curve_fit(f, X, f(X, 3, 0.7, 0.5) + 0.01 * np.sin(40 * X), [1, 1, 1]).plot()
        (line,) = (x for x in figure.axes[0].lines if x.get_label() == "fit")
        assert len(line.get_xdata()) == count
        pyplot.close(figure)


def test_a_differenced_polynomial_in_years_converges():
    years = 1990 + 5 * X
    fit = curve_fit(lambda x, *p: np.polyval(np.array(p, float), x), years, Y, np.ones(4))
    assert_close(fit.predict(years).y, np.polynomial.Polynomial.fit(years, Y, 3)(years), 1e-3)


def test_fits_at_the_limit_of_rounding_converge():
    assert_close(
        curve_fit(lambda x, a, b: a * x + b, X, 2 * X, [0, 0]).values, np.r_[2, 0], 0, 1e-12
    )
    assert_close(
        curve_fit(decay, X, Y + 1e9, [1, 1, 1e9])[0][1], curve_fit(decay, X, Y)[0][1], 1e-5
    )
    t = X - 3
    assert curve_fit(lambda t, *p: np.polyval(p, t), t, t**2 + np.cos(9 * t), [1, 0.5, 1]).converged


@pytest.mark.parametrize("baseline", [1e4, 1e6, 1e9])
def test_a_high_baseline_is_no_failure(baseline):
    for seed in range(8):
        x, y = measured(seed=seed)
        fit = curve_fit(decay, x, y + baseline, [1, 1, baseline])
        wanted = optimize.curve_fit(decay, x, y, **TIGHT)[0]
        assert_close(fit.values[:2], wanted[:2], 1e-6)
        assert fit.steps < 20
        fit = curve_fit(lambda x, *p: baseline + decay(x, *p), x, y + baseline, [1, 1, 1])
        assert_close(fit.values, wanted, 1e-4)


@pytest.mark.parametrize("count", [30, 20_000])
def test_a_huge_outlier_is_not_taken_for_a_baseline(count):
    x, y = measured(count)
    wanted = curve_fit(decay, x[:-1], y[:-1], loss="cauchy").values
    y[-1] = 1e36
    assert_close(curve_fit(decay, x, y, loss="cauchy").values, wanted, 1e-5)


@pytest.mark.parametrize("p0", [[0.08, 0.6, 0.1, 1], [6, 5, 3, 8], [0.1, 8, 0.2, 0.2]])
def test_a_plateau_is_not_taken_for_rounding(p0):
    def logistic(t, size, middle, width, floor):
        return size / (1 + np.exp(-(t - middle) / width)) + floor

    t = np.linspace(0.1, 8, 20)
    y = logistic(t, 3, 4, 0.5, 1) + 0.05 * np.sin(40 * t)
    wanted = optimize.curve_fit(logistic, t, y, [3, 4, 0.5, 1], **TIGHT)
    assert_same(curve_fit(logistic, t, y, p0, bounds=(1e-3, 1e3)), wanted)


@pytest.mark.parametrize("baseline", [0, 1e6])
def test_a_tolerance_below_rounding_ends_soon(baseline):
    assert curve_fit(decay, X, Y + baseline, [1, 1, baseline], tolerance=1e-14).steps < 40


def test_exact_data_with_an_optimum_at_zero_ends_soon():
    w = pytensor.shared(np.zeros(2), "w")
    r = w[0] * X + w[1] - 2 * X
    results = [
        minimize((r**2).sum(), [w], levenberg_marquardt(residuals=r), **QUICK),
        curve_fit(lambda x, a, b, c: a * x * x + b * x + c, X, X * X, [1.05, 0, 0]),
    ]
    assert all(x.converged and x.steps < 20 for x in results)
    assert_close(w.get_value(), np.array([2, 0]), 0, 1e-14)


def test_a_polynomial_in_years_converges_or_is_not_determined():
    def polynomial(x, *coefficients):
        return sum(c * x**i for i, c in enumerate(coefficients))

    years = 1900 + 15 * X
    fit = curve_fit(polynomial, years, Y, np.zeros(5))
    assert_close(fit.predict(years).y, np.polynomial.Polynomial.fit(years, Y, 4)(years), 1e-5)
    with warnings.catch_warnings(action="ignore"):
        assert len(curve_fit(polynomial, years, Y, np.zeros(9)).notes) == 9


def test_a_parameter_that_cancels_out_is_not_determined():
    with warnings.catch_warnings(action="ignore"):
        fit = curve_fit(lambda x, a, b: a * b * x / b, X, Y, [1, 1.3])
    assert fit.notes == {"b": "not determined by the data"}


def test_later_changes_do_not_reach_the_errors_and_are_noticed_by_predict():
    x, y = measured()
    fits = []
    for unit in (1, 10):
        fits.append(curve_fit(lambda x, *p: unit * decay(x, *p), x, y, [1, 1, 1], loss="soft_l1"))  # noqa: B023
    y += 1
    assert_same(pickle.loads(pickle.dumps(fits[0])), curve_fit(decay, X, Y, loss="soft_l1"))
    with pytest.raises(ValueError, match="no longer gives"):
        fits[0].predict(1)


def test_a_default_is_held_and_a_buffer_may_be_reused():
    buffer = np.empty_like(X)

    def f(x, size, rate, floor=0.5):
        buffer[:] = decay(x, size, rate, floor)
        return buffer

    wanted = optimize.curve_fit(lambda x, a, b: decay(x, a, b, 0.5), X, Y, **TIGHT)[0]
    for p0 in (None, {"size": 2}):
        assert_close(curve_fit(f, X, Y, p0, fixed=["floor"]).values, np.r_[wanted, 0.5], 1e-6)


def test_zero_times_infinity_in_a_derivative():
    t = np.arange(9.0)
    fit = curve_fit(lambda t, a, k, n: a / (1 + (t / k) ** n), t, 3 / (1 + (t / 2) ** 0.7))
    assert_close(fit.values, np.array([3, 2, 0.7]), 1e-6)


@pytest.mark.parametrize("f", [decay, lambda x, a, b, c: decay(x - x.min(), a, b, c)])
@pytest.mark.parametrize("fixed", [(), ["a"]])
def test_many_points(f, fixed):
    x, y = measured(20_000)
    fit = curve_fit(lambda x, a, b, c: f(x, a, b, c), x, y, [3, 1, 1], 0.1 + x, fixed=fixed)
    known = (lambda x, b, c: decay(x, 3, b, c)) if fixed else decay
    free = slice(len(fixed), None)
    wanted = optimize.curve_fit(known, x, y, sigma=0.1 + x, **TIGHT)
    assert_same((fit.values[free], fit.covariance[free, free]), wanted)


@pytest.mark.parametrize("count", [30, 20_000])
def test_what_the_data_do_not_determine_has_no_finite_error(count):
    x, y = measured(count)
    fit = curve_fit(lambda x, a, b, rate, floor: decay(x, a * b, rate, floor), x, y)
    assert set(fit.notes) == {"a", "b"} and fit.standard_errors["a"] == np.inf
    plain = curve_fit(decay, x, y)
    assert_close(fit.standard_errors["rate"], plain.standard_errors["rate"], 0.03)
    assert_close(fit.predict(1.0).high, plain.predict(1.0).high, 0.01)
    assert "(not determined by the data)" in str(fit)
    with warnings.catch_warnings(action="ignore"):
        assert set(curve_fit(lambda x, a, idle: a * x, x, y).notes) == {"idle"}


def test_bounds_and_fixed_values_by_name():
    fit = curve_fit(decay, X, Y, {"size": 2}, bounds={"rate": (None, 0.5)}, fixed={"floor": 0.4})
    assert fit.notes == {"rate": "on a bound", "floor": "fixed"}
    assert np.isnan(fit.standard_errors["rate"]) and fit.standard_errors["floor"] == 0
    shape = np.exp(-0.5 * X)
    assert_close(fit.values, np.array([shape @ (Y - 0.4) / (shape @ shape), 0.5, 0.4]), 1e-7)


def test_the_band_of_a_line_is_the_textbooks():
    fit, known = curve_fit(lambda x, a, b: a + b * x, X, Y), stats.linregress(X, Y)
    assert_close(fit.standard_errors["b"], known.stderr)
    middle, _, high = fit.predict([0])
    assert_close((high - middle)[0], stats.t.ppf(0.975, 28) * known.intercept_stderr)
    assert "Strong correlations: a and b -0.859" in str(fit)


def test_pandas_lists_and_missing_points():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"x": [*X, 1, np.inf], "y": [*Y, None, 1]}, index=range(5, 37))
    fit = curve_fit(decay, table.x, table.y, sigma=[1] * 32, nan_policy="omit")
    assert_same(fit, curve_fit(decay, list(X), list(Y)))
    assert_same(pickle.loads(pickle.dumps(fit)), fit)

    def strict(x, *values):
        return decay(np.asarray_chkfinite(x), *values)

    assert_same(curve_fit(strict, table.x, table.y, [1, 1, 1], nan_policy="omit"), fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.where(X > 5.9, np.nan, Y)}, r"y has NaN .* \[29\]"),
        ({"y": np.ma.masked_greater(Y, 3)}, "y has NaN"),
        ({"x": X[:2], "y": Y[:2]}, "3 parameters to fit, but only 2"),
        ({"y": Y[:9]}, r"f returns shape \(30,\)"),
        ({"y": Y[:, None]}, r"f returns shape \(30,\)"),
        ({"sigma": X}, "sigma must be above 0"),
        ({"sigma": -np.eye(30)}, "positive definite"),
        ({"p0": [1, 1]}, "p0 has 2 values"),
        ({"p0": {"Rate": 1}}, "p0 names 'Rate'"),
        ({"p0": [1, 1, 9], "bounds": (0, 5)}, "floor starts at 9"),
        ({"bounds": {"rate": (2, 1)}}, "bounds of rate"),
        ({"fixed": "flor"}, "fixed names 'flor'"),
        ({"loss": "l1"}, "loss cannot be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        curve_fit(decay, **{"x": X, "y": Y} | options)


def test_minimize_has_errors_from_the_jacobian():
    w = pytensor.shared(np.ones(3), "w")
    r = w[0] * pt.exp(-w[1] * X) + w[2] - Y
    result = minimize((r**2).mean(), [w], levenberg_marquardt(residuals=r), **QUICK)
    assert_same((w.get_value(), result.covariance), optimize.curve_fit(decay, X, Y, **TIGHT))
    assert result.standard_errors["w"].shape == (3,)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_minimize_has_errors_from_the_hessian(unit):
    data = (Y - Y.mean()) * unit
    mean, sd = pytensor.shared(0.1 * unit, "mean"), pytensor.shared(1.0 * unit, "sd")
    loss = (pt.log(sd) + ((data - mean) / sd) ** 2 / 2).sum()
    result = minimize(loss, [mean, sd], **QUICK)
    mean.set_value(7.0)
    wanted = data.std() / np.sqrt([30, 60])
    assert_close(np.array(list(result.standard_errors.values())), wanted, 1e-4)
    assert mean.get_value() == 7
    assert pickle.loads(pickle.dumps(result)).standard_errors == result.standard_errors


@pytest.mark.parametrize("seed", [0, 4, 7])
def test_a_minimum_on_a_kink_has_no_tiny_error(seed):
    data = np.random.default_rng(seed).laplace(3, 1, 51)
    centre, scale = pytensor.shared(1.0, "centre"), pytensor.shared(1.0, "scale")
    result = minimize((pt.log(scale) + abs(data - centre) / scale).sum(), [centre, scale], **QUICK)
    assert result.notes == {"centre": "on a kink"} and np.isnan(result.standard_errors["centre"])
    assert_close(result.standard_errors["scale"], scale.get_value() / 51**0.5, 1e-4)


def test_a_parabola_between_near_bounds_has_no_kink():
    w = pytensor.shared(1e-4, "w")
    result = minimize((w / 1e-3) ** 2 / 2, [w], box(lbfgs, -2e-4, 2e-4), **QUICK)
    assert_close(result.standard_errors["w"], 1e-3, 1e-4)


def test_a_likelihood_that_leaves_a_direction_open_or_whose_data_has_changed():
    w, data = pytensor.shared(np.ones(3), "w"), pytensor.shared(Y, "data")
    loss = ((w[0] + w[1] - data) ** 2).sum() / 2 + (w[2] - 2) ** 2 / 2
    result = minimize(loss, [w], **QUICK)
    assert set(result.notes) == {"w[0]", "w[1]"}
    assert_close(result.standard_errors["w"][2], 1, 1e-6)
    result = minimize(loss, [w], **QUICK)
    data.set_value(2 * Y)
    with pytest.raises(ValueError, match="has changed"):
        result.covariance  # noqa: B018


@pytest.mark.parametrize("rule", [lbfgs, optrules.sgd(learning_rate=0.2)])
def test_box_takes_arrays(rule):
    w = pytensor.shared(np.zeros((2, 3)), "w")
    bounded = box(rule, [[-np.inf], [0]], np.array([1, 2, np.inf]))
    assert optrules.from_config(optrules.to_config(bounded)) == bounded
    assert optrules.from_config(repr(bounded)) == bounded
    target = np.array([[3, -3, 3], [3, -3, 3]])
    assert minimize(((w - target) ** 2).sum(), [w], bounded, **QUICK).converged
    assert_close(w.get_value(), np.array([[1, -3, 3], [1, 0, 3]]), 1e-5)
    with pytest.raises(ValueError, match=r"shape \(2,\).*only="):
        minimize(w.sum(), [w], box(rule, [0, 0], 1), **QUICK)


def test_arrays_of_bounds_in_updates_and_on_arrays():
    w, arrays = pytensor.shared(np.zeros(2), "w"), [np.zeros(2, "float32") for _ in range(20)]
    updates = box(lbfgs, 0, [1, 2])(((w - 5) ** 2).sum(), [w])
    step = pytensor.function([], updates=updates, mode="FAST_COMPILE")
    for _ in range(4):
        step()
    optimizer = optrules.Optimizer(box(optrules.sgd(learning_rate=5), 0, [1, 2]), arrays)
    optimizer.step([x - 1 for x in arrays])
    assert w.get_value().tolist() == arrays[-1].tolist() == [1, 2]
