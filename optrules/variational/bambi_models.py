"""What stands between a Bambi model and the PyMC model inside it."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import arviz
    import pymc as pm


def is_bambi(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


class BambiModel:
    """`inner` is the PyMC model. One that is already built is used as it is."""

    def __init__(self, model: Any) -> None:
        if not model.built:
            model.build()
        self._model = model
        self.inner: pm.Model = model.backend.model

    @property
    def slopes(self) -> list[str]:
        """The variables that `uncentre_intercepts` needs."""
        terms = [[x.intercept_term, *x.common_terms.values()] for x in self._centred()]
        return [x.alias or x.name for each in terms for x in each]

    def uncentre_intercepts(self, draws: dict[str, np.ndarray]) -> None:
        """The PyMC model has the intercepts of centred predictors."""
        for component in self._centred():
            intercept = draws[component.intercept_term.alias or component.intercept_term.name]
            for term in component.common_terms.values():
                means = np.ravel(term.data.mean(axis=0))
                slopes = draws[term.alias or term.name].reshape(len(intercept), len(means), -1)
                intercept -= (means @ slopes).reshape(intercept.shape)

    def _centred(self) -> list[Any]:
        model = self._model
        is_recent = hasattr(model, "conditional_parameters")
        components = model.conditional_parameters if is_recent else model.distributional_components
        return [x for x in components.values() if model.center_predictors and x.intercept_term]

    def reported(self, names: list[str]) -> list[str]:
        """Bambi's `fit` leaves out offsets, and the likelihood's parameters for each row."""
        deterministics = {x.name for x in self.inner.deterministics}
        for_each_row = deterministics.intersection(self._model.family.likelihood.params)
        offsets = {f"{x}_offset" for x in deterministics}  # A predictor's name may end so too.
        return [x for x in names if x not in for_each_row and x not in offsets]

    def arrange(self, data: "arviz.InferenceData") -> None:
        """Give a result the marks of Bambi's own, and its order of dimensions."""
        version = sys.modules["bambi"].__version__
        is_tree = hasattr(data, "children")  # From PyMC 6.
        for group in data.children if is_tree else data.groups():
            data[group].attrs.update(modeling_interface="bambi", modeling_interface_version=version)
        posterior = data["posterior"].to_dataset() if is_tree else data["posterior"]
        dims = [x for x in self.inner.coords if x in posterior.dims]
        dims.sort(key=lambda name: name.endswith("__factor_dim"))
        data["posterior"] = posterior.transpose("chain", "draw", *dims, ...)
