import numpy as np
import pytensor
import pytest
from harness import assert_close

from optrules import adam, clip, sgd


def test_compile_train():
    pytest.importorskip("pytensor_ml")
    from pytensor_ml.layers import Input, Linear
    from pytensor_ml.loss import SquaredError, supervised_loss
    from pytensor_ml.optim import compile_train

    x = Input("x", shape=(None, 2))
    loss, target = supervised_loss(Linear("layer", n_in=2, n_out=1)(x), SquaredError())
    step = compile_train(loss, clip(adam(learning_rate=0.1)), inputs=[x, target])
    inputs = np.random.default_rng(0).standard_normal((20, 2))
    losses = [step(inputs, inputs @ [[1.0], [-2.0]]) for _ in range(300)]
    assert losses[-1] < 1e-4 * losses[0]


def after_a_step(rule, dtype="float64", scale=1):
    w = pytensor.shared(np.array(10, dtype))
    updates = rule(scale * (w - 11) ** 2, [w])
    pytensor.function([], [], updates=updates, mode="FAST_COMPILE")()
    return w.get_value()


def test_a_rule_reads_the_gradients_of_a_chain():
    optim = pytest.importorskip("pytensor_ml.optim")
    ours, limit = sgd(learning_rate=0.1), optim.clip_by_global_norm
    assert_close(after_a_step(optim.chain(limit(100), ours)), 10.2)
    assert_close(after_a_step(optim.chain(limit(1), ours, optim.scale(2.0))), 10.2, 1e-8)
    tiny = optim.chain(optim.to_updates, adam(learning_rate=0.1, epsilon=0))
    assert_close(after_a_step(tiny, "float32", 2.0**-40), 10.1, 1e-6)
    for rule, message in [
        (optim.chain(optim.sgd(0.1), ours), "steps of another rule"),
        (optim.chain(ours, ours), "updates of another rule"),
        (clip(limit(1)), "ends with gradients"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            after_a_step(rule)


def test_the_state_of_earlier_stages_is_kept():
    optim, calls = pytest.importorskip("pytensor_ml.optim"), pytensor.shared(0)

    def counting(*args):
        return optim.to_updates(*args).replacing({calls: calls + 1})

    assert_close([after_a_step(optim.chain(counting, sgd)), calls.get_value()], [10.02, 1])
