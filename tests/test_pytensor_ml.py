import numpy as np
import pytest

from optrules import adam, clip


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
