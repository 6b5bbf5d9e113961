"""`load_config`, and the mappings of config libraries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optrules import Rule, adam, clip, from_config, load_config, nan_guard, sgd, to_config
from optrules.schedules import cosine

pytestmark = pytest.mark.fast
RULE = clip(nan_guard(adam(learning_rate=1e-3, beta1=0.8, beta2=0.9, epsilon=1e-6)), 10)
FILES = {
    "yaml": """# Réglages
name: experiment
model: !other_tools_tag {width: 3}
usual: &usual {LR: 1e-3, amsgrad: "false"}
Optimizer:
  <<: *usual
  name: Adam  # the usual
  betas: [0.8, "0.9"]
  eps: 1e-6
  wrappers:
    - {name: clip, max-norm: 010}
    - NaN_Guard
""",
    "toml": """# Réglages
[optimizer]
name = "ADAM"  # the usual
lr = "1e-3"
betas = [0.8, 0.9]
eps = 1e-6
wrappers = [{name = "clip", max_norm = 10}, "nan_guard"]
""",
    "json": """{"note": "Réglages",
"optimizer": "clip(nan_guard(adam(lr=1e-3, betas=(0.8, 0.9), eps=1e-6)), 10)"}
""",
}


@pytest.fixture
def written(tmp_path):
    def write(suffix, text, encoding="utf-8"):
        (path := tmp_path / f"train.{suffix}").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("suffix", FILES)
def test_files_as_people_save_them(written, suffix, encoding, ending):
    path = written(suffix.upper(), FILES[suffix].replace("\n", ending), encoding)
    assert load_config(path) == load_config(str(path), key="optimizer") == RULE


def test_keys_and_whole_files(written):
    path = written(
        "yml", "a.b: sgd\ntrain:\n  opt: {name: adam, lr: {name: cosine, peak: 1, steps: 1_000}}"
    )
    assert load_config(path, "Train.opt") == adam(learning_rate=cosine(1, 1000))
    assert load_config(path, "a.b") == load_config(written("yaml", "SGD\n", "utf-16")) == sgd
    assert load_config(written("toml", 'name = "sgd"\nlr = 0.5\nlearning_rate = "5e-1"')) == sgd(
        learning_rate=0.5
    )


def test_what_tools_write(written):
    text = "name: adam\n" + "betas: !!python/tuple [0.5, 0.6]\n" * 2
    assert load_config(written("yaml", text)) == adam(beta1=0.5, beta2=0.6)
    assert load_config(written("toml", f'optimizer = "sgd"\nx = [\n{"0.5," * 2000}]')) == sgd


LAUGHS = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)
)


@pytest.mark.parametrize(
    ("suffix", "text", "key", "message"),
    [
        (
            "yaml",
            "optimizer: {name: clip, rule: {name: adam, bta1: 1}}",
            None,
            "At optimizer.rule.bta1: .*mean 'beta1'",
        ),
        (
            "yaml",
            "t: {o: {name: adam, wrappers: [clip, nan_gard]}}",
            "t.o",
            "At t.o.wrappers.1: .*mean 'nan_guard'",
        ),
        (
            "yaml",
            "name: sgd\nlr: {name: cosine, peak: 1, steps: 0}",
            None,
            "At lr.steps: .*1 or more",
        ),
        ("yaml", "name: partition\ngroups: {w: {name: adan}}", None, "At groups.w: .*mean 'adam'"),
        ("yaml", "name: adam\nlr: 0,001", None, "At lr: .*not '0,001'"),
        ("yaml", "name: adam\nlr: 1\nlearning_rate: 2", None, "given twice"),
        ("yaml", "name: adam\nlr: 1\nlr: 2", None, r"'lr' is given twice \(line 3\)"),
        ("json", '{"name": "adam", "lr": 1, "lr": 2}', None, "'lr' is given twice"),
        ("toml", 'name = "adam"\nlr = 1\nlr = 2\n', None, "line 3"),
        (
            "yaml",
            "train: {optimiser: sgd}",
            "train.optimizer",
            "no key 'optimizer' under train. Did you mean 'optimiser'",
        ),
        ("yaml", "train: {optimizer: sgd}", None, r"needs one 'name' .*\['train'\]"),
        ("yaml", "name: adam\n\tlr: 1", None, "line 2"),
        ("yaml", "name: adam\n---\nname: sgd", None, "single document"),
        ("yaml", "name: !!python/object/apply:os.getcwd []", None, "one 'name' with text"),
        ("json", '{"name": "adam" // usual\n}', None, "line 1 .*JSON has no comments"),
        ("yaml", "optimizer: adam\nLR: 0.05\nepochs: 3", None, "LR should be under"),
        ("yaml", "optimiser: adam", None, "Is 'optimiser' misspelled"),
        ("yaml", "name: adam\nbeats: [0.1, 0.2]", None, "Did you mean 'betas'"),
        ("yaml", "name: adam\nbetas: [0.1]", None, "At betas: .*pair"),
        ("yaml", "name: momentum\nrule: sgd\nonly: !ref x", None, "At only: .*must be a glob"),
        ("yaml", "# nothing", None, "empty"),
        ("toml", "", None, "empty"),
        ("ini", "", None, "must end in one of"),
        ("yaml", "#" * 300_000, None, "at most 262,144 bytes"),
        ("yaml", LAUGHS, None, "With its aliases"),
        ("yaml", "&a [*a]", None, "With its aliases"),
        ("yaml", "[" * 100_000, None, "nested too deeply"),
        ("json", "[" * 100_000, None, "nested too deeply"),
        ("toml", "a = " + "[" * 100_000, None, "nested too deeply"),
        ("toml", "a." * 100_000 + "a = 1", None, "nested too deeply"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_an_error_names_the_file_and_the_place(written, suffix, text, key, message):
    with pytest.raises(ValueError, match=rf"(?s)train\.{suffix}: .*{message}"):
        load_config(written(suffix, text), key)


@pytest.mark.parametrize("suffix", FILES)
def test_another_encoding_is_named(written, suffix):
    with pytest.raises(ValueError, match="not UTF-8"):
        load_config(written(suffix, FILES[suffix], "cp1252"))


PIECES = [
    "name",
    "adam",
    "clip",
    "rule",
    "lr",
    "wrappers",
    "partition",
    "groups",
    "1e-3",
    "2026-13-45",
]
PIECES += [
    ": ",
    "\n",
    "  ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    ", ",
    "&a ",
    "*a",
    "<<",
    "? ",
    "!!int ",
    "!!bool ",
    '"',
    "=",
]


@settings(max_examples=300)
@given(st.sampled_from(list(FILES)), st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_file_gives_a_rule_or_a_value_error(tmp_path_factory, suffix, pieces):
    (path := tmp_path_factory.getbasetemp() / f"fuzz.{suffix}").write_text("".join(pieces))
    try:
        result = load_config(path)
    except ValueError as error:
        result = str(error)
    assert isinstance(result, Rule) or result.startswith(str(path))


def test_pairs_go_through_omegaconf():
    omegaconf = pytest.importorskip("omegaconf")
    rule = from_config(
        {"name": "adam", "wrappers": [{"name": "scale_rate", "factors": {"w": 0.1}}]}
    )
    assert from_config(omegaconf.OmegaConf.create(to_config(rule))) == rule


def test_omegaconf_and_hydra():
    omegaconf = pytest.importorskip("omegaconf")
    text = """
rate: 1e-3
plain: {name: adam, lr: "${rate}", betas: [0.8, 0.9], eps: 1e-6,
  wrappers: ["clip(max_norm=10)", nan_guard]}
hydra:
  _target_: optrules.sgd
  _partial_: true
  lr: {_target_: optrules.schedules.cosine, peak: "${rate}", steps: 10}
unset: {name: adam, lr: "???"}
"""
    config = omegaconf.OmegaConf.create(text)
    omegaconf.OmegaConf.set_struct(config, True)
    assert from_config(config.plain) == RULE
    assert from_config(config.hydra) == sgd(learning_rate=cosine(1e-3, 10))
    with pytest.raises(omegaconf.MissingMandatoryValue, match=r"unset\.lr"):
        from_config(config.unset)
