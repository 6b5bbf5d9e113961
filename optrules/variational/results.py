"""Draws as the object that `pm.sample` returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import arviz
    import pymc as pm


def as_inference_data(
    model: "pm.Model",
    values: Mapping[str, np.ndarray],
    stats: Mapping[str, np.ndarray],
    attrs: Mapping[str, float | str],
) -> "arviz.InferenceData":
    """The draws of four chains are laid end to end. If they do not divide by 4, there are fewer."""
    import pymc as pm
    from pymc.backends import arviz as conversion

    count = len(stats["diverging"])
    chains = next(n for n in (4, 3, 2, 1) if count % n == 0)
    coords, dims = conversion.coords_and_dims_for_inferencedata(model)
    groups = {}
    for group, draws in [("posterior", values), ("sample_stats", stats)]:
        own_dims = dims if draws is values else {}  # A variable may have a statistic's name.
        shaped = {
            name: x.reshape(chains, count // chains, *x.shape[1:]) for name, x in draws.items()
        }
        groups[group] = conversion.dict_to_dataset(shaped, coords=coords, dims=own_dims)
    groups["posterior"].attrs.update(attrs)
    # PyMC adds the observed and constant data only to a result that has some draws.
    data = pm.to_inference_data(prior={"placeholder": np.zeros(1)}, model=model)
    for group in ("prior", "prior_predictive"):
        if group in data:
            del data[group]
    if hasattr(data, "add_groups"):  # An InferenceData, before PyMC 6.
        data.add_groups(groups)
    else:
        for name, group in groups.items():
            data[name] = group
    return data
