import json
import pickle
from types import MappingProxyType

import pytensor
import pytest
from harness import RELEASED
from hypothesis import given, settings
from hypothesis import strategies as st

import optrules
from optrules import adam, clip, from_config, max_norm, momentum, nan_guard, rmsprop, sgd, to_config
from optrules.schedules import cosine

pytestmark = pytest.mark.fast


def test_a_saved_pickle_still_opens():
    rule = pickle.loads((RELEASED / "rule.pickle").read_bytes())
    assert rule == from_config("clip(nan_guard(max_norm(momentum(adam(lr=cosine(0.1, 9))), 2)))")


def test_infinity_can_have_a_sign():
    assert from_config("box(adam, -inf, Inf)") == optrules.box(optrules.adam, -1e999, 1e999)


def test_names_and_get():
    assert optrules.names() == sorted(optrules.names())
    assert {"sgd", "adam", "rmsprop", "adadelta", "adasecant"} <= set(optrules.names())
    for spelling in ("RMSProp", "rms-prop", "RMS_PROP"):
        assert optrules.get(spelling, learning_rate=0.5) == rmsprop(learning_rate=0.5)


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ("adam", adam),
        ("\ufeff RMS-Prop\r\n", rmsprop),
        (adam, adam),
        (
            "max-norm(rms-prop(learning-rate=1e-2), 1, only='a-b')",
            max_norm(rmsprop(learning_rate=0.01), 1, only="a-b"),
        ),
        (
            "clip(nan_guard(rmsprop(learning_rate=1e-2)), max_norm=5)",
            clip(nan_guard(rmsprop(learning_rate=0.01)), 5),
        ),
        (
            "Clip(\r\n  NanGuard(SGD(nesterov=true), zero),  # why\r\n  5,\r\n)",
            clip(nan_guard(sgd(nesterov=True), "zero"), 5),
        ),
        (
            "clip(rule=adam(lr=cosine(0.1, 50), betas=(0.5, .6)))",
            clip(adam(learning_rate=cosine(0.1, 50), beta1=0.5, beta2=0.6)),
        ),
        ("max_norm(sgd, 2, -1, only=['W*', 'V'])", max_norm(sgd, 2, -1, only=("W*", "V"))),
        ("clip(adam(bias_correction=None), inf)", clip(adam(bias_correction=None), float("inf"))),
        (
            {
                "name": "clip",
                "max_norm": 5,
                "rule": {
                    "name": "adam",
                    "learning_rate": {"name": "cosine", "peak": 1e-3, "steps": 5000},
                },
            },
            clip(adam(learning_rate=cosine(1e-3, 5000)), 5),
        ),
        (
            {
                "name": "adam",
                "lr": "1e-2",
                "wrappers": [{"name": "clip", "max_norm": 5}, "nan_guard"],
            },
            clip(nan_guard(adam(learning_rate=0.01)), 5),
        ),
        (
            {"name": "sgd", "wrappers": ["clip(5)", "momentum(beta=0.5)"]},
            clip(momentum(sgd, 0.5), 5),
        ),
        ({"name": "sgd", "wrappers": "clip"}, clip(sgd)),
        (
            {"Name": "Adam", "Learning-Rate": "cosine(1e-3, 1e4)"},
            adam(learning_rate=cosine(1e-3, 10_000)),
        ),
        (
            {"name": "adam", "eps": "1E-6", "betas": ["0.5", 0.6], "amsgrad": "True"},
            adam(epsilon=1e-6, beta1=0.5, beta2=0.6, amsgrad=True),
        ),
        (
            {"name": "adam", "lr": "0.5", "learning_rate": 0.5, "bias_correction": "none"},
            adam(learning_rate=0.5, bias_correction=None),
        ),
        (
            {
                "name": "nan_guard",
                "rule": "sgd",
                "on_bad": "Zero",
                "patience": "3",
                "max_norm": "null",
            },
            nan_guard(sgd, "zero", patience=3),
        ),
        (
            {"name": "max_norm", "rule": "sgd", "limit": 1, "axis": ["0", 1], "only": "f(x)"},
            max_norm(sgd, 1, (0, 1), only="f(x)"),
        ),
        (MappingProxyType({"name": "clip", "rule": "adam(lr=1)"}), clip(adam(learning_rate=1))),
    ],
)
def test_reading(config, rule):
    before = repr(config)
    assert from_config(config) == rule
    assert repr(config) == before
    assert from_config(json.loads(json.dumps(to_config(rule), allow_nan=False))) == rule


@pytest.mark.parametrize(("file", "count"), [("configs.json", 5), ("catalogue_configs.json", 8)])
def test_a_saved_config_still_opens(file, count):
    """Never edit these files: later releases must read what earlier ones wrote."""
    saved = json.loads((RELEASED / file).read_text())
    for expression, config in saved.items():
        assert from_config(config) == eval(expression, vars(optrules) | vars(optrules.schedules))
    assert len(saved) == count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("adamm", "Did you mean 'adam'"),
        ("", "Cannot read"),
        ("adam(", "Cannot read"),
        ("adam(0.1)", "by name"),
        ("adam(learning_rat=1)", "Did you mean 'learning_rate'"),
        ("adam(lr=1, lr=2)", "given twice"),
        ("adam(lr=cosin(1, 2))", "Did you mean 'cosine'"),
        ("adam(lr=fast)", "not 'fast'"),
        ("clip", "is a wrapper"),
        ("clip(5)", "name, an expression or a mapping"),
        ("[adam]", "not a name or a call"),
        ({"lr": 1}, "needs one 'name'"),
        ({"name": "adam", "lr": 1, "learning_rate": 2}, "given twice"),
        ({"name": "adam", "betas": [0.5, 0.6], "beta1": 0.9}, "given twice"),
        ({"name": "adam", "betas": [0.5]}, "pair"),
        ({"name": "adam", "lr": "1,5"}, "not '1,5'"),
        ({"name": "adam", "lr": None}, "not None"),
        ({"name": "sgd", "betas": [0.5, 0.6]}, "no option 'betas'"),
        ({"name": "adam", "rule": "sgd"}, "cannot wrap"),
        ({"name": "adam", "wrappers": ["sgd"]}, "cannot wrap"),
        ({"name": "adam", "wrappers": [{"name": "clip", "rule": "sgd"}]}, "takes one rule"),
        (None, "name, an expression or a mapping"),
    ],
)
def test_bad_configs_are_explained(config, message):
    with pytest.raises(ValueError, match=message):
        from_config(config)


@pytest.mark.parametrize(
    "code",
    [
        "open({!r}, 'w')",
        "__import__('pathlib').Path({!r}).touch()",
        "[open({!r}, 'w') for _ in 'x']",
    ],
)
@pytest.mark.parametrize("frame", ["{}", "adam(lr={})", "clip({})", "adam(**{})"])
def test_text_is_never_evaluated(tmp_path, code, frame):
    with pytest.raises(ValueError):
        from_config(frame.format(code.format(str(tmp_path / "ran"))))
    assert not list(tmp_path.iterdir())


def test_oversized_configs_are_refused():
    cyclic = {"name": "clip"}
    cyclic["rule"] = cyclic
    aliased = ["W"]
    for _ in range(30):
        aliased = [aliased, aliased]
    for config in (
        cyclic,
        {"name": "momentum", "rule": "sgd", "only": aliased},
        {"name": "sgd", "wrappers": ["clip"] * 100},
        "clip(" * 150 + "adam" + ")" * 150,
        "clip(" * 1000 + "adam" + ")" * 1000,
        "adam(lr=" + "cosine(" * 190 + "1" + ",1)" * 190 + ")",
        "adam(lr=" + "-" * 9000 + "1)",
        "adam(lr=" + "1+" * 4000 + "1)",
        "adam" + " " * 10**6,
    ):
        with pytest.raises(ValueError, match=r"deep|characters|entries|nested"):
            from_config(config)


PIECES = "adam sgd clip nan_guard max_norm cosine lr= betas= rule= only= wrappers="
PIECES += " ( ( ) ) [ ] , , 1 0.5 -1 1e999 'a' None True . \0"


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(PIECES.split(" ")), max_size=12).map("".join) | st.text(max_size=20)
)
def test_any_text_gives_a_rule_or_a_value_error(text):
    try:
        rule = from_config(text)
    except ValueError:
        return
    assert from_config(repr(rule)) == rule


@pytest.mark.parametrize(
    "rule",
    [
        adam(learning_rate=pytensor.shared(0.1)),
        adam(learning_rate=lambda k: 0.1),
        momentum(sgd, only=lambda p: True),
        clip(lambda grads, params: {}),
    ],
)
def test_what_a_config_cannot_hold_is_named(rule):
    with pytest.raises(TypeError, match=r"(learning_rate|only|inside clip) .* cannot hold"):
        to_config(rule)
