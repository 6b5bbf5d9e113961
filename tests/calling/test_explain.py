import numpy as np
import pytensor
import pytest
from catalogue import DEFINITIONS, PARTLY_FUSED, REEVALUATING, build, sample
from harness import Late

import optrules
from optrules import explain, from_config

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("text", "passes", "moved", "state"),
    [
        ("sgd", 1, 12, 0),
        ("adam", 1, 28, 8),
        ("clip(nan_guard(adam))", 2, 32, 8),
        ("ema(adam)", 1, 36, 12),
        ("max_norm(sgd, 1)", 2, 20.3, 0),
        ("adafactor(min_dim_size_to_factor=10, clipping_threshold=None)", 2, 20.4, 0.1),
    ],
)
def test_the_figures_match_a_count_by_hand(text, passes, moved, state):
    found = explain(from_config(text))
    assert (found.passes, found.state_bytes, found.left_out) == (passes, state, [])
    assert abs(found.bytes_moved - moved) < 0.5


def test_it_takes_your_parameters_and_reads_well():
    text = str(explain(optrules.simplex(optrules.adam), [pytensor.shared(np.ones(9))]))
    assert "bytes of state for each parameter: 16" in text
    assert "simplex's step: it uses SortOp" in text
    with pytest.raises(TypeError, match="needs an optrules rule"):
        explain("adam")


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.name)
def test_it_names_what_is_left_out_of_every_rule(definition):
    params = sample()
    found = explain(Late.resolve(build(definition), params), params)
    assert bool(found.left_out) == (definition.name in PARTLY_FUSED + REEVALUATING)
    assert found.passes > 0


def test_a_predicate_on_the_rank_finds_a_vector():
    rule = optrules.weight_decay(optrules.adam, 0.01, exclude=lambda p: p.ndim < 2)
    assert explain(rule).state_bytes == 8
