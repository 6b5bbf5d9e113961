"""Optimizer blocks from other projects, against those projects' own steps."""

import json
import re

import numpy as np
import pytest
import yaml
from harness import assert_same_steps
from hypothesis import given, settings
from hypothesis import strategies as st
from trajectories import GRADIENTS, START, final, with_torch

from optrules import Rule, accumulate, adam, adamw, clip, clip_value, from_config, load_config, sgd
from optrules.config.dialects import KERAS, TORCH


@pytest.fixture
def loaded(tmp_path):
    def load(text, key=None):
        (tmp_path / "train.yaml").write_text(text)
        return load_config(tmp_path / "train.yaml", key)

    return load


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            "{_target_: torch.optim.AdamW, _partial_: true, lr: 0.002, betas: [0.8, 0.9]}",
            adamw(learning_rate=0.002, beta1=0.8, beta2=0.9),
        ),
        (
            "{class_path: torch.optim.SGD, init_args: {lr: 0.2, momentum: 0.5}}",
            sgd(learning_rate=0.2, momentum=0.5, as_torch=True),
        ),
        ("{_component_: torch.optim.AdamW, weight_decay: 0.01}", "adamw(weight_decay=0.01)"),
        ("{class_path: Adam}", adam),
        ("{class_path: optrules.sgd, init_args: {lr: 1}}", "sgd(lr=1)"),
        ("{type: AdamW, params: {lr: 0.002}}", "adamw(lr=0.002, weight_decay=0)"),
        ("{type: AdamW, lr: 0.002}", "adamw(lr=0.002, weight_decay=0.01)"),
        ("{type: Adam, params: {weight_decay: 1e-1}}", "adamw(weight_decay=0.1)"),
        ("{type: Adam, params: {torch_adam: true}}", "adamw(weight_decay=0.01)"),
        (
            "{type: Adam, params: {weight_decay: 0.1, torch_adam: true, adam_w_mode: false}}",
            "penalty(adam, l2=0.1)",
        ),
        ("{type: Lion, params: {}}", "lion(lr=1e-3, beta2=0.999, weight_decay=0)"),
        (
            "{Type: adam, LR: '1e-2', amsgrad: 'True', fused: true, foreach: null}",
            "adam(lr=0.01, amsgrad=true)",
        ),
        (
            "{class_name: Adam, config: {learning_rate: 0.002, beta_1: 0.8, clipvalue: 1}}",
            clip_value(
                adam(learning_rate=2e-3, beta1=0.8, epsilon=1e-7, bias_correction="rate"), 1
            ),
        ),
        (
            "{type: OptimWrapper, optimizer: {type: SGD, lr: 1, weight_decay: 0.1}, "
            "clip_grad: {max_norm: 35, norm_type: 2}, accumulative_counts: 4}",
            "accumulate(clip(penalty(sgd(lr=1, as_torch=true), l2=0.1), 35), 4)",
        ),
        ("{name: clip, rule: {_target_: torch.optim.SGD}}", "clip(sgd(lr=1e-3, as_torch=true))"),
    ],
)
def test_a_block_means_what_it_means_to_its_library(loaded, text, wanted):
    in_a_file = loaded(f"optimizer: {text}\ngradient_clipping: 0")
    assert from_config(yaml.safe_load(text)) == in_a_file == from_config(wanted)


EVERY_KEY = {"lr": 0.02, "betas": (0.7, 0.8), "eps": 0.01, "weight_decay": 0.3, "amsgrad": True}
EVERY_KEY |= {"momentum": 0.5, "nesterov": True, "alpha": 0.6, "centered": True, "rho": 0.6}
EVERY_KEY |= {"momentum_decay": 0.2, "etas": (0.3, 1.5), "step_sizes": (0.004, 0.05)}
EVERY_KEY |= {"maximize": True}


@pytest.mark.parametrize("given", [{}, EVERY_KEY, EVERY_KEY | {"decoupled_weight_decay": True}])
@pytest.mark.parametrize("name", sorted(TORCH.keys() - {"Muon"}))  # test_torch.py has that.
@pytest.mark.needs_torch
def test_torchs_classes_take_torchs_steps(name, given):
    options = {key: value for key, value in given.items() if key in TORCH[name].keys}
    rule = from_config({"_target_": f"torch.optim.{name}", **options})
    if name == "AdamW":
        options.pop("decoupled_weight_decay", None)  # It saves this key, but does not take it.
    assert_same_steps(final(rule), with_torch(name, **options), START, 1e-6)


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.needs_torch
def test_torchs_saved_defaults_are_all_read(name):
    torch = pytest.importorskip("torch")
    defaults = getattr(torch.optim, name)([torch.zeros(1, 1)]).defaults
    assert from_config({"type": name, **defaults}) == from_config({"class_path": name})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate": 0.02, "weight_decay": 0.3, "clipnorm": 1.5, "beta_1": 0.7},
        {"global_clipnorm": 3, "gradient_accumulation_steps": 2, "epsilon": 0.01, "momentum": 0.5},
        {"clipvalue": 0.5, "amsgrad": True, "centered": True, "beta_2": 0.8, "rho": 0.6},
    ],
)
@pytest.mark.parametrize("name", KERAS)
def test_keras_classes_take_keras_steps(name, options, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    offered = getattr(keras.optimizers, name)().get_config()
    peer = getattr(keras.optimizers, name)(**{x: options[x] for x in options if x in offered})
    rule = from_config(json.loads(json.dumps(keras.optimizers.serialize(peer))))
    if not options:
        rate = offered["learning_rate"]  # It has been through float32.
        assert from_config({"class_name": name})(learning_rate=rate) == rule
    start = [np.zeros(7, "float32")] * 2
    gradients = [[g[1].astype("float32"), np.float32(g[0].ravel()[:7])] for g in GRADIENTS[:6]]
    params = [keras.Variable(x) for x in start]
    for grads in gradients:
        peer.apply(list(map(keras.ops.array, grads)), params)
    assert_same_steps(final(rule, start, gradients), [x.numpy() for x in params], start, 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{_target_: torch.optim.SGD, dampening: 0.5}", "dampening=0.5"),
        ("{_target_: torch.optim.SGD, dampening: 0.1}", "dampening=0.1"),
        ("{_target_: torch.optim.SGD, momentun: 0.1}", "momentun. Did you mean 'momentum'"),
        ("{_target_: torch.optim.ASGD}", "does not read torch's 'ASGD'"),
        (
            "{_target_: optax.lion, learning_rate: 1, b1: 0}",
            '{"name": "lion", "learning_rate": 1}.*b1',
        ),
        ("{_target_: os.system, _args_: [ls]}", "not 'os.system'"),
        ("{class_path: torch.optim.SGD, dict_kwargs: {a: 1}}", "Lightning's dict_kwargs"),
        ("{type: AdamW}", "may be either"),
        ("{type: AdamW, params: {lr: auto}}", "not 'auto'"),
        ("{type: AdamW, lr: 1, LR: 2}", "given twice"),
        ("{type: OneBitAdam, params: {}}", "does not read DeepSpeed's"),
        ("{type: Adam, params: {bias_correction: false}}", "bias_correction=False"),
        ("{optimizer: {type: SGD}, paramwise_cfg: {a: 1}}", "paramwise_cfg"),
        ("{optimizer: {type: SGD}, clip_grad: {max_norm: 1, norm_type: 1}}", "norm_type=1"),
        ("{class_name: SGD, config: {use_ema: true}}", "use_ema=True"),
        (
            "{class_name: SGD, config: {learning_rate: {class_name: CosineDecay}}}",
            "library's schedule",
        ),
        ("{opt: sgd, lr: 0.4, sched: x}", r'{"name": "sgd", "lr": 0.4}, which lacks sched'),
    ],
)
def test_what_has_no_counterpart_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        from_config(yaml.safe_load(text))


def test_options_beside_a_name_are_never_dropped(loaded):
    with pytest.raises(ValueError, match="lr, momentum should be under the key 'opt'"):
        loaded("opt: sgd\nlr: 0.4\nmomentum: 0.9\nepochs: 3", "opt")
    with pytest.raises(ValueError, match="weight_decay should be under"):
        loaded("train: {optimizer: adam, weight_decay: 0.1}", "train.optimizer")
    assert loaded("opt: sgd(lr=0.4)\nlr: 4e-1\nweight_decay: null", "opt") == sgd(learning_rate=0.4)


BLOCKS = [
    "adam",
    "{name: adam}",
    "{name: clip, rule: adam}",
    "{_target_: optrules.adam}",
    "{_target_: torch.optim.Adam}",
    "{_component_: torch.optim.Adam}",
    "{class_path: Adam}",
    "{type: Adam, params: {}}",
    "{type: Adam}",
    "{class_name: Adam}",
]
BESIDE = ["lr: 0.1", "LR: 1e-1", "weight_decay: 0.1", "weight-decay: 0.1", "wrappers: [clip]"]
BESIDE += ["scheduler: cosine", "warmup: 100", "Warmup-Steps: 5", "beta1: 0", "eps: 1", "clip: 1"]
BESIDE += ["freeze: embed", "lookahead: 5", "use_ema: true", "l2: 0.1", "paramwise_cfg: {a: 1}"]
BESIDE += ["betas: [0.5, 0.6]", "amsgrad: true", "max_grad_norm: 2", "grad_accum_steps: 4"]


@pytest.mark.parametrize("block", BLOCKS)
def test_an_option_beside_any_block_is_refused_by_name(loaded, block):
    for line in BESIDE:
        for text in (line, f"training: {{{line}}}"):
            with pytest.raises(
                ValueError, match=rf": (optrules does not read )?{line.split(':')[0]}"
            ):
                loaded(f"optimizer: {block}\n{text}")
    with pytest.raises(ValueError, match="lr should be under the key 'run"):
        loaded(f"run: {{optimizer: {block}, lr: 0.1}}", "run.optimizer")


@pytest.mark.parametrize("block", BLOCKS)
def test_keys_that_ask_for_nothing_more_may_stand_beside_it(loaded, block):
    harmless = "lr: 1e-3\nweight_decay: 0\nscheduler: none\nwarmup: '0'\naccumulate: 1\n"
    harmless += "epochs: 3\nclip_model: ViT\nlayer_norm_eps: 1e-5\nmodel: {momentum: 0.1}\n"
    assert loaded(f"{harmless}optimizer: {block}") == loaded(f"optimizer: {block}")


def test_a_value_beside_the_block_must_be_the_one_in_it(loaded):
    block = "\noptimizer: {_target_: torch.optim.SGD, weight_decay: 0.1}"
    assert loaded("weight_decay: 1e-1" + block) == from_config(
        "penalty(sgd(lr=1e-3, as_torch=true), l2=0.1)"
    )
    for text in ("weight_decay: 0" + block, "weight_decay: 0\noptimizer: {name: adamw}"):
        with pytest.raises(ValueError, match="weight_decay should be under"):
            loaded(text)


def test_a_deepspeed_file_has_deepspeeds_defaults(loaded):
    file, rule = "optimizer: {Type: Adam, Params: {}}\n", adamw(weight_decay=0)
    assert loaded(file) == loaded(file + "train_batch_size: 64") == clip(rule, 1)
    assert loaded(file + "gradient_clipping: 0.0") == rule
    file += "train_batch_size: 64\ntrain_micro_batch_size_per_gpu: "
    assert loaded(file + "64") == clip(rule, 1)
    assert loaded(file + "4\ngradient_accumulation_steps: 8") == accumulate(clip(rule, 1), 8)
    with pytest.raises(ValueError, match=r"train_batch_size .*Add gradient_accumulation_steps"):
        loaded(file + "4")


def test_a_torchtune_file(loaded):
    file = "optimizer: {_component_: torch.optim.AdamW, fused: True, lr: 3e-4}\nbatch_size: 2\n"
    rule = adamw(learning_rate=3e-4, weight_decay=0.01)
    assert loaded(file + "gradient_accumulation_steps: 1\nclip_grad_norm: null") == rule
    file += "gradient_accumulation_steps: 8\nclip_grad_norm: 1.0"
    assert loaded(file) == accumulate(clip(rule, 1), 8)


def test_keys_beside_a_foreign_block(loaded):
    deepspeed = "optimizer: {type: Adam, params: {}}\ngradient_clipping: 2\nfp16: {enabled: true}\n"
    wanted = from_config("accumulate(clip(adamw(weight_decay=0), 2), 8)")
    assert loaded(deepspeed + "gradient_accumulation_steps: 8") == wanted
    assert loaded("optim_wrapper: {optimizer: {type: Adam}}\nparam_scheduler: null") == adam
    lightning = "optimizer: {class_path: Adam}\nlr_scheduler: {class_path: StepLR}\n"
    lightning += "trainer: {gradient_clip_val: 1, accumulate_grad_batches: 1}"
    with pytest.raises(ValueError, match="does not read lr_scheduler, gradient_clip_val, beside"):
        loaded(lightning)
    with pytest.warns(UserWarning, match="does not read lr_scheduler"):
        assert loaded(lightning, "optimizer") == adam


@pytest.mark.parametrize("key", [None, "optim"])
def test_hugging_faces_arguments_get_the_block_to_write(loaded, key):
    text = "optim: adamw_torch\nlearning_rate: 2e-5\nweight_decay: 0.1\nmax_grad_norm: 0.5"
    with pytest.raises(ValueError, match="Hugging Face's TrainingArguments") as caught:
        loaded(text, key)
    block = re.search("^optimizer: .*", str(caught.value), re.MULTILINE)[0]
    assert loaded(block) == from_config("clip(adamw(lr=2e-5, weight_decay=0.1), 0.5)")


KEYS = "_target_ class_path class_name type params config init_args optimizer optim clip_grad lr"
KEYS += " betas weight_decay adam_w_mode clipnorm adam_beta1"
VALUES = ["Adam", "torch.optim.SGD", "adamw_torch", "OptimWrapper", 0.5, True, None, [1, 2], ""]


@settings(max_examples=500)
@given(
    st.recursive(
        st.sampled_from(VALUES),
        lambda inner: st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    )
)
def test_any_mapping_gives_a_rule_or_a_value_error(config):
    try:
        result = from_config(config)
    except ValueError as error:
        result = str(error)
    assert isinstance(result, Rule) or result.endswith((".", "?"))
