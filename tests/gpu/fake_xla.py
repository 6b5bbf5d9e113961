"""Makes JAX on the CPU look like JAX on CUDA to a buffer callback."""

from types import SimpleNamespace

import numpy as np
from on_device import DeviceArray

XLA_STREAM = 7777


def run_callbacks_on(gpu, monkeypatch):
    import jax

    from optrules.fusion import jax_step

    real = jax_step.buffer_callback

    def buffer_callback(callback, shapes, **options):
        def through_device(_, outputs, *inputs):
            blank = [DeviceArray.unwritten(np.asarray(x)) for x in (*inputs, *outputs)]
            for array, x in zip(blank, inputs, strict=False):
                gpu.write(array.address, np.asarray(x).tobytes(), XLA_STREAM)
            waits = len(gpu.waits)
            callback(
                SimpleNamespace(stream=XLA_STREAM), blank[len(inputs) :], *blank[: len(inputs)]
            )
            assert len(gpu.waits) == waits
            for array, x in zip(blank, map(np.asarray, (*inputs, *outputs)), strict=True):
                found = gpu.read(array.address, x.nbytes, XLA_STREAM)
                if array in blank[: len(inputs)]:
                    assert found == x.tobytes(), "JAX's inputs must not be written."
                else:
                    x[...] = np.frombuffer(found, x.dtype).reshape(x.shape)

        return real(through_device, shapes, **options)

    monkeypatch.setattr(jax_step, "buffer_callback", buffer_callback)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
