"""PyMC models of real data, each with a reference posterior. data/README.md credits the data.

`slopes` and the models from `radon_like` on have synthetic data.
"""

import json
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

DATA = Path(__file__).with_name("data")
POSTERIORS = json.loads(lzma.decompress((DATA / "posteriors.json.xz").read_bytes()))
REFERENCES = json.loads((DATA / "references.json").read_text())
REFERENCES |= {name: x["reference"] for name, x in POSTERIORS.items()}
MODELS: dict[str, Callable[..., None]] = {}
Array = np.ndarray


def build(name: str) -> pm.Model:
    data = POSTERIORS[name]["data"] if name in POSTERIORS else {}
    with pm.Model() as result:
        MODELS[name](**{key: np.asarray(value) for key, value in data.items()})
    return result


def compare(posterior: Any, reference: dict[str, Any]) -> tuple[float, float]:
    """The worst error of a mean in reference SDs, and the ratio of SDs that is furthest from 1."""
    errors, ratios = [], []
    for name, known in reference.items():
        draws = np.concatenate(np.asarray(posterior[name]))
        mean, sd = np.ravel(known["mean"]), np.ravel(known["sd"])
        errors += list(abs(draws.mean(axis=0).ravel() - mean) / sd)
        ratios += list(draws.std(axis=0).ravel() / sd)
    return float(np.max(errors)), float(ratios[np.argmax(abs(np.log(ratios)))])


def model(define: Callable[..., None]) -> Callable[..., None]:
    MODELS[define.__name__] = define
    return define


def table(name: str) -> Any:
    import statsmodels.api as sm

    return getattr(sm.datasets, name).load_pandas().data


def linear(x: Any, prior: float | None = None) -> Any:
    """An intercept and the raw columns. The prior is flat unless its SD is given."""
    x = np.column_stack([np.ones(len(x)), np.asarray(x, float)])
    size = x.shape[1]
    return x @ (pm.Normal("beta", 0, prior, shape=size) if prior else pm.Flat("beta", shape=size))


def regression(y: Any, x: Any) -> None:
    pm.Normal("y", linear(x), pm.HalfFlat("sigma"), observed=np.asarray(y))


@model
def eight_schools(y: Array, sigma: Array) -> None:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


@model
def logearn_interaction(earn: Array, height: Array, male: Array) -> None:
    regression(np.log(earn), np.column_stack([height, male, height * male]))


@model
def mesquite(weight: Array, **sizes: Array) -> None:
    names = ["diam1", "diam2", "canopy_height", "total_height", "density", "group"]
    regression(weight, np.column_stack([sizes[x] for x in names]))


@model
def kilpisjarvi(x: Array, y: Array, **priors: Array) -> None:
    alpha = pm.Normal("alpha", priors["pmualpha"], priors["psalpha"])
    beta = pm.Normal("beta", priors["pmubeta"], priors["psbeta"])
    pm.Normal("y", alpha + beta * x, pm.HalfFlat("sigma"), observed=y)


@model
def diamonds(X: Array, Y: Array) -> None:
    x = X[:, 1:] - X[:, 1:].mean(0)
    mean = pm.StudentT("Intercept", 3, mu=8, sigma=10) + x @ pm.Normal("b", shape=24)
    pm.Normal("y", mean, pm.HalfStudentT("sigma", 3, 10), observed=Y)


@model
def gp_pois_regr(x: Array, k: Array) -> None:
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    cov = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = pm.Deterministic("f", pt.linalg.cholesky(cov) @ pm.Normal("z", shape=len(x)))
    pm.Poisson("k", pt.exp(f), observed=k)


@model
def slopes(age: Array, y: Array) -> None:
    """Correlated intercepts and slopes of 500 people, on a raw age: 1,006 unknowns."""
    beta = pm.Normal("beta", 0, 100, shape=2)
    tau, rho = pm.HalfNormal("tau", [20, 2]), pm.Uniform("rho", -1, 1)
    z = pm.Normal("z", shape=(2, len(y), 1))
    intercept = beta[0] + tau[0] * z[0]
    slope = beta[1] + tau[1] * (rho * z[0] + pt.sqrt(1 - rho**2) * z[1])
    pm.Normal("y", intercept + slope * age, pm.HalfNormal("sigma", 10), observed=y)


@model
def affairs() -> None:
    data = table("fair")
    pm.Bernoulli("y", logit_p=linear(data.drop(columns="affairs"), 10), observed=data.affairs > 0)


@model
def grades() -> None:
    """A logistic regression of only 32 rows."""
    data = table("spector")
    pm.Bernoulli("y", logit_p=linear(data[["GPA", "TUCE", "PSI"]], 10), observed=data.GRADE)


@model
def party() -> None:
    data = table("anes96")
    effect = data[["selfLR", "age", "educ", "income"]].to_numpy() @ pm.Normal("beta", shape=4)
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", np.arange(6.0), 10, transform=ordered)
    pm.OrderedLogistic("y", effect, cuts, observed=data.PID.astype(int), compute_p=False)


@model
def doctor_visits() -> None:
    data = table("randhie")[::10]
    mean = pt.exp(linear(data.drop(columns="mdvis"), 5))
    pm.NegativeBinomial("y", mean, pm.Exponential("alpha", 0.1), observed=data.mdvis)


@model
def school_tests() -> None:
    data = table("star98")
    effect = linear(data.iloc[:, 2:13], 10)
    pm.Binomial("y", n=data.NABOVE + data.NBELOW, logit_p=effect, observed=data.NABOVE)


@model
def food_spending() -> None:
    """Both the mean and the spread grow with income."""
    data = table("engel")
    spread = pm.Normal("gamma", 0, 10, shape=2)
    sigma = pt.exp(spread[0] + spread[1] * np.log(data.income.to_numpy()))
    pm.StudentT("y", 5, mu=linear(data[["income"]]), sigma=sigma, observed=data.foodexp)


@model
def sunspots() -> None:
    lagged = np.lib.stride_tricks.sliding_window_view(table("sunspots").SUNACTIVITY, 10)
    regression(lagged[:, -1], lagged[:, :-1])


@model
def transplants() -> None:
    """Weibull survival times, some of them censored."""
    data = table("heart")
    shape, died = pm.LogNormal("shape", 0, 1), data.censors.to_numpy()
    log_hazard = shape * (np.log(data.survival.to_numpy() + 1) - linear(data[["age"]], 10))
    pm.Potential("y", died * (pt.log(shape) + log_hazard) - pt.exp(log_hazard))


@model
def investment() -> None:
    """An intercept for each of eleven firms."""
    data = table("grunfeld")
    firms, firm = np.unique(data.firm, return_inverse=True)
    level = pm.Normal("level", pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2), shape=len(firms))
    effect = np.log(data[["value", "capital"]].to_numpy()) @ pm.Normal("beta", shape=2)
    pm.Normal("y", level[firm] + effect, pm.HalfNormal("sigma", 1), observed=np.log(data.invest))


@model
def nile() -> None:
    """A level that drifts, for each of 100 years."""
    flow = table("nile").volume.to_numpy()
    drift = pm.HalfNormal("tau", 100) * pm.Normal("z", shape=len(flow)).cumsum()
    level = pm.Deterministic("level", pm.Normal("first", 1000, 500) + drift)
    pm.Normal("y", level, pm.HalfNormal("sigma", 200), observed=flow)


@model
def tumours() -> None:
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    pm.Bernoulli("y", logit_p=linear((x - x.mean(0)) / x.std(0), 1), observed=y)


@model
def radon_like() -> None:
    """Non-centred intercepts for 85 uneven groups."""
    rng = np.random.default_rng(11)
    group = np.repeat(np.arange(85), 1 + rng.negative_binomial(1, 0.1, 85))
    x = rng.binomial(1, 0.2, group.size)
    y = 1.5 + 0.33 * rng.normal(size=85)[group] - 0.65 * x + 0.75 * rng.normal(size=group.size)
    level = pm.Normal("mu", 0, 10) + pm.Exponential("tau", 1) * pm.Normal("z", shape=85)
    mean = level[group] + pm.Normal("b", 0, 10) * x
    pm.Normal("y", mean, pm.Exponential("sigma", 1), observed=y)


def logistic_groups(is_centred: bool) -> None:
    rng, group = np.random.default_rng(1), np.repeat(np.arange(50), 6)
    x = rng.normal(size=group.size)
    y = rng.binomial(1, expit(-0.5 + 0.8 * rng.normal(size=50)[group] + 0.7 * x))
    mu, tau, slope = pm.Normal("mu", 0, 1.5), pm.HalfNormal("tau", 1), pm.Normal("b", 0, 1)
    if is_centred:
        level = pm.Normal("a", mu, tau, shape=50)
    else:
        level = pm.Deterministic("a", mu + tau * pm.Normal("z", shape=50))
    pm.Bernoulli("y", logit_p=level[group] + slope * x, observed=y)


@model
def logistic_centred() -> None:
    logistic_groups(True)


@model
def logistic_noncentred() -> None:
    logistic_groups(False)


@model
def hsgp() -> None:
    rng = np.random.default_rng(7)
    x = np.sort(rng.uniform(0, 10, 150))
    y = np.sin(x) + 0.5 * np.cos(2.1 * x) + 0.4 * rng.normal(size=150)
    kernel = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern52(1, pm.InverseGamma("ell", 5, 5))
    f = pm.gp.HSGP(m=[30], c=1.5, cov_func=kernel).prior("f", X=x[:, None])
    pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=y)


@model
def horseshoe() -> None:
    rng = np.random.default_rng(9)
    x = rng.normal(size=(100, 20))
    y = x[:, :3] @ [2, -1, 0.5] + rng.normal(size=100)
    sigma = pm.HalfNormal("sigma", 2.5)
    tau = pm.HalfStudentT("tau", 2, 3 / 17 * sigma / 10)
    lam, slab = pm.HalfStudentT("lam", 5, 1, shape=20), pm.InverseGamma("c2", 3, 8)
    b = pm.Normal("z", shape=20) * tau * lam * pt.sqrt(slab / (slab + tau**2 * lam**2))
    pm.Normal("y", x @ pm.Deterministic("b", b), sigma, observed=y)


@model
def stoch_vol() -> None:
    rng = np.random.default_rng(5)
    y = np.exp(np.cumsum(0.12 * rng.normal(size=250))) * rng.standard_t(10, 250)
    first = pm.Normal.dist(0, 2)
    h = pm.GaussianRandomWalk("h", sigma=pm.Exponential("step", 10), init_dist=first, shape=250)
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(h), observed=y)


def group_effects(groups: int, rows: int = 8) -> tuple[pm.Model, Array]:
    """Synthetic: ten correlated predictors, and an effect for each group. Also beta's exact SDs."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((groups, rows, 10)) * 0.2 + rng.standard_normal((groups, 1, 1)) + 3
    y = x @ rng.standard_normal(10) + rng.standard_normal((groups, 1)) * 2
    y += rng.standard_normal(y.shape)
    with pm.Model() as result:
        tau, beta = pm.HalfNormal("tau", 5), pm.Normal("beta", 0, 10, shape=10)
        mean = (x.reshape(-1, 10) @ beta).reshape(y.shape)
        effect = pm.Normal("effect", 0, tau, shape=groups)
        pm.Normal("y", mean + effect[:, None], pm.HalfNormal("sigma", 5), observed=y)
    # With so much data, tau and sigma are as good as known.
    within = np.linalg.inv(np.eye(rows) + 2**2)
    precision = np.einsum("gri,rs,gsj->ij", x, within, x) + np.eye(10) / 10**2
    return result, np.sqrt(np.diag(np.linalg.inv(precision)))
