"""`python -m optrules`: says what is installed, and checks one step on each back end."""

import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec

import numpy as np
import pytensor

import optrules
from optrules.cpu.machine_code import processor
from optrules.cuda import driver, nvrtc

_EXTRAS = {
    "torch": "for optrules.torch",
    "jax": "for JAX mode",
    "pymc": "for approximate, fit and find_map",
    "nutpie": "for a faster approximate",
    "mpi4py": "for optrules.distributed",
}
_RATE, _GRADIENT = 0.1, np.linspace(-1, 2, 300_000, dtype="float32")
_RULE = optrules.clip(optrules.adam(learning_rate=_RATE), 1)


def _on_arrays(convert: Callable[[np.ndarray], object]) -> np.ndarray:
    w = np.zeros_like(_GRADIENT)
    optrules.Optimizer(_RULE, [convert(w)]).step([convert(_GRADIENT)])
    return w


def _in_mode(mode: str) -> np.ndarray:
    w, g = pytensor.shared(np.zeros_like(_GRADIENT)), pytensor.shared(_GRADIENT)
    pytensor.function([], updates=_RULE([g], [w]), mode=mode)()
    return np.asarray(w.get_value())


def _on_cuda() -> np.ndarray:
    w = pytensor.shared(np.zeros_like(_GRADIENT))
    optrules.gpu.Optimizer(_RULE, [w]).step([_GRADIENT])
    return w.get_value()


def _verdict(step: Callable[[], np.ndarray]) -> str:
    g = _GRADIENT / np.linalg.norm(_GRADIENT.astype("float64"))
    try:
        is_right = np.allclose(step(), -_RATE * g / (abs(g) + 1e-8), 1e-4, 1e-7)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    return "ok" if is_right else "FAILED: it differs from NumPy"


def _or_why_not(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except (ImportError, RuntimeError) as error:
        return f"none. {error}"


def main() -> int:
    def show(label: str, text: object) -> None:
        print(f"{label:<14}{text}", flush=True)

    show("optrules", optrules.__version__)
    show("Python", f"{platform.python_version()} on {platform.system()}, {platform.machine()}")
    for name in ["pytensor", "numpy", "numba", *_EXTRAS]:
        missing = f"missing. Run pip install {name}, {_EXTRAS.get(name)}."
        show(name, metadata.version(name) if find_spec(name) else missing)
    show("Processor", "{}, with {}-bit vectors".format(*processor()))
    show("Threads", optrules.get_num_threads())
    show("C++ compiler", pytensor.config.cxx or "none. Install g++ for PyTensor's C mode.")
    show("GPU", _or_why_not(lambda: driver.describe(0)))
    show("NVRTC", _or_why_not(nvrtc.version))
    show("Cache", pytensor.config.base_compiledir)
    steps: dict[str, Callable[[], np.ndarray]] = {
        "NumPy arrays": partial(_on_arrays, np.asarray),
        "Numba mode": partial(_in_mode, "NUMBA"),
    }
    if pytensor.config.cxx:
        steps["C mode"] = partial(_in_mode, "CVM")
    if find_spec("jax"):
        steps["JAX mode"] = partial(_in_mode, "JAX")
    if find_spec("torch"):
        steps["torch tensors"] = partial(_on_arrays, import_module("torch").from_numpy)
    if optrules.gpu.available():
        steps["CUDA"] = _on_cuda
    print("\nOne step of clip(adam), against NumPy:")
    verdicts = []
    for label, step in steps.items():
        verdicts.append(_verdict(step))
        show(label, verdicts[-1])
    return int(set(verdicts) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
