"""The fused Op inside PyTensor: its semantics, its plan, its threads and its cache."""

import gc
import os
import pickle
import platform
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import (
    JAX,
    NUMBA,
    PYTHON,
    TORCH,
    C,
    Run,
    assert_close,
    fused_steps,
    needs_c,
    needs_jax,
    normal,
    python,
)

import optrules
from optrules import adam, adasecant, clip, max_norm, momentum, nan_guard, sgd
from optrules.plan.stages import plan

SGD, STACK = sgd(learning_rate=0.1), clip(nan_guard(adam))
LARGE = [(600, 500), (70_001,), (3,)]
TESTS = Path(__file__).parent


@pytest.fixture(params=[NUMBA, C, PYTHON])
def mode(request):
    return request.param


@pytest.fixture
def set_threads():
    before = optrules.get_num_threads()
    yield optrules.set_num_threads
    optrules.set_num_threads(before)


def pair():
    return pytensor.shared(np.array([1.0, 2]), "a"), pytensor.shared(np.array([3.0, 4]), "b")


def test_outputs_and_other_updates_see_old_values(mode):
    (a, b), copy = pair(), pytensor.shared(np.zeros(2))
    loss = (a**2).sum() + b.sum()
    step = pytensor.function([], [loss, a], updates={**SGD(loss, [a, b]), copy: b}, mode=mode)
    first, _ = step(), step()
    assert_close(first, [12, [1, 2]])
    assert_close(
        [a.get_value(), b.get_value(), copy.get_value()], [[0.64, 1.28], [2.8, 3.8], [2.9, 3.9]]
    )


def test_gradients_that_are_the_parameters(mode):
    a, b = pair()
    for updates in (SGD([b, a], [a, b]), SGD([b[::-1][::-1], a[:]], [a, b])):
        a.set_value([1, 2]), b.set_value([3, 4])
        pytensor.function([], [], updates=updates, mode=mode)()
        assert_close([a.get_value(), b.get_value()], [[0.7, 1.6], [2.9, 3.8]])


def test_updates_can_be_edited_and_compiled_twice(mode):
    a, b = pair()
    updates = momentum(SGD, 0.5)((a + b).sum(), [a, b])
    whole = pytensor.function([], [], updates=updates, mode=mode)
    updates[a] = (a + updates[a]) / 2
    del updates[b]
    edited = pytensor.function([], [], updates=updates, mode=mode)
    whole(), edited()
    assert_close([a.get_value(), b.get_value()], [[0.825, 1.825], [2.9, 3.9]])


def test_dropping_a_function_frees_its_arrays():
    run = Run(max_norm(STACK, 1), np.ones((3, 3), "float32"))
    run.step(np.ones((3, 3)))
    arrays = [weakref.ref(x.get_value(borrow=True)) for x in run.updates]
    del run
    for _ in range(3):  # Tracing's weak caches let go of one layer at each pass.
        gc.collect()
    assert not any(array() is not None for array in arrays)


def test_givens():
    (a, _), x = pair(), pt.dvector()
    updates = SGD((a * x).sum(), a)
    pytensor.function(
        [], [], updates=updates, givens={x: pytensor.shared(np.ones(2))}, mode=NUMBA
    )()
    assert_close(a.get_value(), [0.9, 1.9])


@pytest.mark.parametrize("mode", [NUMBA, C])
@pytest.mark.parametrize("rule", [STACK, max_norm(nan_guard(adasecant), 1)], ids=repr)
def test_a_step_is_in_place_and_allocates_no_tensor(rule, mode):
    run, grads = Run(rule, *normal(0, LARGE, "float32"), mode=mode), normal(1, LARGE, "float32")
    run.function(*grads)
    addresses = [x.get_value(borrow=True).ctypes.data for x in run.updates]
    tracemalloc.start()
    for _ in range(20):
        run.function(*grads)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [x.get_value(borrow=True).ctypes.data for x in run.updates] == addresses
    assert peak < grads[1].nbytes / 2
    assert len(run.function.maker.fgraph.apply_nodes) == 1


def test_only_the_input_that_is_still_needed_is_copied():
    params = [pytensor.shared(np.ones(2)) for _ in range(5)]
    step = pytensor.function([], params[3], updates=adam([np.ones(2)] * 5, params), mode=NUMBA)
    (op,) = fused_steps(step)
    assert len(op.in_place) == len(op.flow.written) - 1


@pytest.mark.parametrize("mode", [NUMBA, C])
def test_a_wrong_shape_stops_an_in_place_step(mode):
    run = Run(STACK, np.ones(3), np.ones((2, 3)), mode=mode)
    before = run.bits()
    with pytest.raises(ValueError, match=r"gradient of b has shape \(1, 3\)"):
        run.step(np.ones(3), np.ones((1, 3)))
    assert run.bits() == before


@needs_jax
def test_a_wrong_shape_is_refused_in_jax_mode():
    with pytest.raises(ValueError, match=r"\(3,\)"):
        Run(adam, np.ones(3), mode="JAX").step(np.ones(1))


@needs_jax
@pytest.mark.parametrize("fused", [True, False])
def test_jax_mode_without_float64(fused):
    script = f"""
import numpy as np, optrules, harness
rule = optrules.clip(optrules.nan_guard(optrules.sgd(learning_rate=0.1)))
run = harness.Run(rule, np.ones(2, "float32"), mode="JAX", fused={fused})
run.step([np.nan, 1])
print(*run.step([3e19, 4e19]))
print(*harness.Run(optrules.adam, np.zeros(1, "float32"), mode="JAX", fused={fused}).step([1]))
"""
    printed = python("-c", script, cwd=TESTS, env=os.environ | {"PYTENSOR_FLAGS": "floatX=float32"})
    assert_close(np.array(printed.split(), float), [0.94, 0.92, -1e-3], 1e-6)


@pytest.mark.parametrize("mode", [JAX, TORCH])
def test_other_compilers_get_the_plain_graph(mode):
    rule, shapes = max_norm(STACK, 1), [(2, 3), (), (4,)]
    other, here = Run(rule, *normal(0, shapes), mode=mode), Run(rule, *normal(0, shapes))
    assert not fused_steps(other.function)
    for seed in (1, 2):
        assert_close(other.step(*normal(seed, shapes)), here.step(*normal(seed, shapes)))


@needs_c
def test_the_single_module_c_linker():
    assert_close(Run(clip(SGD), [1, 1], mode="C").step([3, 4]), [0.94, 0.92])


def test_a_compiled_function_continues_in_a_new_process(mode, tmp_path):
    run = Run(STACK(learning_rate=0.1), [1.0], mode=mode)
    run.step([1])
    (tmp_path / "step").write_bytes(pickle.dumps(run.function))
    script = """
import pathlib, pickle
step = pickle.loads(pathlib.Path("step").read_bytes())
step([-1.0])
print(*next(x for x in step.get_shared() if x.name == "a").get_value())
"""
    assert_close(float(python("-c", script, cwd=tmp_path)), 0.905263, 1e-6)


def test_a_name_never_becomes_code(mode):
    name = 'w\\"); exit(3); /*\n"""); raise SystemExit # %s {0}'
    for fused in (True, False):
        run = Run(momentum(SGD), [1, 1], names=[name], mode=mode, fused=fused)
        assert_close(run.step([1, 1]), 0.9)
        with pytest.raises(ValueError, match="exit"):
            run.step([1])


def test_a_gradient_through_a_step_needs_the_plain_graph():
    (a, _), rate = pair(), pt.dscalar()
    with pytest.raises(TypeError, match="fused=False"):
        pytensor.grad(sgd([a], a, rate)[a].sum(), rate)
    slope = pytensor.grad(sgd([a], a, rate, fused=False)[a].sum(), rate)
    assert slope.eval({rate: 0.1}, mode=PYTHON, on_unused_input="ignore") == -3


def planned(rule, count, dtype="float32"):
    params = [pytensor.shared(np.ones((100 + i, 7), dtype)) for i in range(count)]
    updates = rule([p.type() for p in params], params)
    return plan(updates[params[0]].owner.op.flow)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        (adam, 1),
        (momentum(adam), 1),
        (STACK, 2),
        (nan_guard(clip(adam), max_norm=9), 2),
        (adasecant, 2),
    ],
    ids=repr,
)
def test_passes_over_memory(rule, passes, dtype):
    loops = [loop for stage in planned(rule, 3, dtype).stages for loop in stage]
    assert sum(loop.shape == (100, 7) for loop in loops) == passes


@pytest.mark.parametrize("rule", [STACK, adasecant, max_norm(nan_guard(adam, "zero"), 2)], ids=repr)
def test_kernels_do_not_depend_on_the_number_of_tensors_or_the_rate(rule):
    few, more = planned(rule(learning_rate=0.3), 2), planned(rule(learning_rate=0.7), 12)
    kernels = [[{loop.kernel for loop in stage} for stage in each.stages] for each in (few, more)]
    assert kernels[0] == kernels[1]


def large_result(dtype="float32", **options):
    run = Run(max_norm(clip(nan_guard(adam)), 20), *normal(0, LARGE, dtype), **options)
    for seed in (1, 2, 3):
        run.step(*normal(seed, LARGE, dtype))
    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_do_not_depend_on_the_thread_count(set_threads, dtype):
    results = []
    for count in (1, 2, 7):
        set_threads(count)
        assert optrules.get_num_threads() == count
        results.append(list(large_result(dtype).bits().values()))
    assert results[0] == results[1] == results[2]
    assert_close(large_result(dtype).values, large_result(dtype, fused=False).values, 1e-5, 1e-6)


def test_no_task_is_lost_or_run_twice(set_threads):
    set_threads(8)
    runs = [Run(sgd(learning_rate=1), np.zeros(1_100_000, "float32"), mode=NUMBA) for _ in range(2)]
    grad = np.ones(1_100_000, "float32")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda run: [run.function(grad) for _ in range(500)], runs))
    assert all((run.values[0] == -500).all() for run in runs)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_keeps_training():
    script = """
import os, signal, numpy as np, optrules, harness
optrules.set_num_threads(4)
run, grad = harness.Run(optrules.clip(optrules.adam), np.zeros(10**6), mode="NUMBA"), np.ones(10**6)
run.step(grad)
child = os.fork()
signal.alarm(60)
os.write(1, f"{run.step(grad).sum()} ".encode())
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    first, second = python("-c", script, cwd=TESTS).split()
    assert first == second
    assert_close(float(first), -2000, 1e-4)


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
import numba.core.event, optrules, harness
with numba.core.event.install_recorder("numba:run_pass") as passes:
    print(harness.Run(optrules.adam, [1, 1], mode="NUMBA").step([1, 1])[0], len(passes.buffer))
"""
    env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    cold, warm = (python("-c", script, cwd=TESTS, env=env).split() for _ in range(2))
    assert cold[0] == warm[0]
    assert int(cold[1]) > 0 == int(warm[1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this is about glibc's allocator")
def test_gradient_memory_is_not_faulted_in_at_every_step():
    script = """
import resource, numpy as np, pytensor, optrules
params = [pytensor.shared(np.ones((500, 500), "float32")) for _ in range(8)]
step = pytensor.function([], [], updates=optrules.sgd([2 * p for p in params], params))
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(python("-c", script)) < 200  # The gradients span 1,950 pages.
