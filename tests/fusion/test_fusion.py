"""The fused Op inside PyTensor: its semantics, its plan, its threads and its cache."""

import gc
import os
import pickle
import platform
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import (
    IN_PLACE,
    JAX,
    NUMBA,
    PYTHON,
    TORCH,
    C,
    Run,
    assert_close,
    assert_same_steps,
    fused_steps,
    needs_c,
    needs_jax,
    normal,
    python,
)
from pytensor.raise_op import CheckAndRaise

import optrules
from optrules import adam, adasecant, clip, max_norm, momentum, nan_guard, sgd
from optrules.plan.stages import plan

SGD, STACK = sgd(learning_rate=0.1), clip(nan_guard(adam))
LARGE = [(600, 500), (70_001,), (3,)]


@pytest.fixture(params=[NUMBA, C, PYTHON])
def mode(request):
    return request.param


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
    flags = os.environ.get("PYTENSOR_FLAGS", "") + ",floatX=float32"
    printed = python("-c", script, env=os.environ | {"PYTENSOR_FLAGS": flags})
    assert_close(np.array(printed.split(), float), [0.94, 0.92, -1e-3], 1e-6)


@pytest.mark.parametrize("mode", [JAX, TORCH])
def test_other_compilers_get_the_plain_graph(mode):
    rule, shapes = max_norm(STACK, 1), [(2, 3), (), (4,)]
    other, here = Run(rule, *normal(0, shapes), mode=mode), Run(rule, *normal(0, shapes))
    assert not fused_steps(other.function)
    for seed in (1, 2):
        assert_close(other.step(*normal(seed, shapes)), here.step(*normal(seed, shapes)))


@needs_c
@pytest.mark.uses_cxx
def test_the_single_module_c_linker():
    run = Run(clip(SGD), [1, 1], mode="C")
    assert_close(run.step([3, 4]), [0.94, 0.92])
    assert b"optrules.cpu" not in pickle.dumps(run.function)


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
    ends = (large_result(dtype, fused=x).values for x in (True, False))
    assert_same_steps(*ends, normal(0, LARGE, dtype))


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
    first, second = python("-c", script).split()
    assert first == second
    assert_close(float(first), -2000, 1e-4)


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
import numba.core.event, optrules, harness
with numba.core.event.install_recorder("numba:run_pass") as passes:
    print(harness.Run(optrules.adam, [1, 1], mode="NUMBA").step([1, 1])[0], len(passes.buffer))
"""
    env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    cold, warm = (python("-c", script, env=env).split() for _ in range(2))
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


def test_parameters_on_one_buffer_are_refused():
    memory = np.zeros(4)
    a, b, odd = (
        pytensor.shared(x, name, borrow=True)
        for name, x in {"a": memory[::2], "b": memory[2:], "odd": memory[1::2]}.items()
    )
    for rule in (SGD, optrules.freeze(SGD, only="a")):
        with pytest.raises(ValueError, match="a and b share memory"):
            rule([np.ones(2)] * 2, [a, b])
    assert_close(SGD([np.ones(2)] * 2, [a, odd])[odd].eval(mode=PYTHON), -0.1)


def test_merged_rules_on_one_buffer_do_not_add_up():
    memory, rule = np.zeros(2), sgd(learning_rate=1)
    a, b = (pytensor.shared(memory, borrow=True) for _ in range(2))
    updates = rule([np.ones(2)], [a]) | rule([np.full(2, 10)], [b])
    pytensor.function([], [], updates=updates, mode=IN_PLACE)()
    assert_close([a.get_value(), b.get_value()], [-1, -10])


@pytest.mark.parametrize("mode", [NUMBA, C, IN_PLACE, PYTHON, JAX])
def test_patience_in_one_of_two_merged_rules_moves_neither(mode):
    (a, b), grads, rule = pair(), pt.dvectors(2), nan_guard(SGD, patience=0)
    updates = rule(grads[:1], [a]) | rule(grads[1:], [b])
    step = pytensor.function(grads, [], updates=updates, mode=mode)
    for given in ([[np.nan, 1], [1, 1]], [[1, 1], [np.nan, 1]]):
        with pytest.raises(FloatingPointError):
            step(*np.array(given))
    step(np.ones(2), np.full(2, 2.0))
    assert_close([a.get_value(), b.get_value()], [[0.9, 1.9], [2.8, 3.8]])


@pytest.mark.parametrize("mode", [NUMBA, C, IN_PLACE])
def test_an_output_or_an_update_that_raises_leaves_the_step_untaken(mode):
    (a, other), (i, j) = pair(), pt.lvectors(2)

    def checked(index):
        return CheckAndRaise(IndexError)(np.ones(2) * index.sum(), (index < 3).all())

    updates = SGD([np.ones(2)], [a]) | {other: checked(j)}
    step = pytensor.function(
        [i, j], checked(i), updates=updates, mode=mode, on_unused_input="ignore"
    )
    for indices in ([[9], [0]], [[0], [9]]):
        with pytest.raises(IndexError):
            step(*indices)
    step([0], [0])
    assert_close(a.get_value(), [0.9, 1.9])
    assert fused_steps(step)[0].in_place


def test_a_sweep_keeps_no_programs(mode):
    def programs():
        gc.collect()
        return len(optrules.cpu.program._programs)

    before = programs()
    for rate in (0.11, 0.12, 0.11):  # The last meets code that was linked to a freed program.
        assert_close(Run(sgd(learning_rate=rate), [1], mode=mode).step([1]), 1 - rate)
        assert programs() <= before + 1  # PyTensor may hold on to its latest function.


def test_a_sweep_keeps_no_ops():
    # In a new interpreter, since the tests' own collector does not look at older objects.
    script = """
import gc, harness, optrules
for rate in range(1, 6):
    for mode in (harness.PYTHON, harness.IN_PLACE):
        harness.Run(optrules.sgd(learning_rate=rate), [1], mode=mode).step([1])
for _ in range(3):
    gc.collect()
print(sum(type(x) is harness.FusedStep for x in gc.get_objects()))
"""
    assert python("-c", script) == "0\n"


def test_a_sweep_of_300_runs_leaves_memory_flat():
    def objects_after(rates):
        for rate in rates:
            Run(sgd(learning_rate=rate), [1]).step([1])
        for _ in range(3):
            gc.collect()
        return len(gc.get_objects())

    # PyTensor keeps each Op, which is an object and a key. A program and its plan are over 30.
    before = objects_after(np.linspace(1, 2, 20))
    assert objects_after(np.linspace(3, 4, 300)) - before < 4 * 300


def test_it_runs_without_pytensors_private_hooks():
    script = """
import pytensor.link.numba.dispatch.basic as dispatch, harness, optrules
del dispatch.numba_funcify_ensure_cache
optrules.fusion.op.skip_numba_wrapper()
print(hasattr(dispatch, "numba_funcify_ensure_cache"), harness.Run(optrules.sgd, 1).step(1))
"""
    assert python("-c", script).split() == ["False", "0.99"]


def test_a_step_compiles_inside_numbas_wrapper(monkeypatch):
    from pytensor.link.numba.dispatch import basic

    optrules.fusion.op.skip_numba_wrapper()
    monkeypatch.setattr(
        basic, "numba_funcify_ensure_cache", basic.numba_funcify_ensure_cache.__wrapped__
    )
    assert_close(Run(sgd(learning_rate=0.37), [1], mode=NUMBA).step([1]), 0.63)


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "250000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, groups, files, wanted):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    threads = optrules.cpu.threads
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads.numba.config, "NUMBA_NUM_THREADS", 96)
    monkeypatch.setattr(threads, "cpu_quotas", partial(threads.cpu_quotas, tmp_path))
    assert [threads._first_count()] == (wanted or [96])


def test_callers_with_no_gil_can_grow_the_pool_together():
    """The driver's successful path needs no GIL, so ctypes can call it as free threading does."""
    script = """
import ctypes, os, signal, threading, numpy as np, optrules, harness
optrules.set_num_threads(16)
run = harness.Run(optrules.sgd(learning_rate=1), np.zeros(2**21, "float32"))
program = optrules.cpu.program.program_for(harness.fused_steps(run.function)[0].flow)
call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(program.run)
sets = [[np.ones(b.shape, b.dtype) for b in program.buffers] for _ in range(4)]
def step(arrays, start):
    words = [x.ctypes.data for x in arrays] + [n for x in arrays for n in x.shape]
    words = (ctypes.c_int64 * len(words))(*words)
    start.wait()
    call(program.address, words)
for _ in range(40):
    if not os.fork():
        signal.alarm(60)
        start = threading.Barrier(4)
        callers = [threading.Thread(target=step, args=(x, start)) for x in sets]
        [x.start() for x in callers], [x.join() for x in callers]
        moved = all(not x[program.written[0]].any() for x in sets)
        os._exit(0 if moved and len(os.listdir("/proc/self/task")) <= 16 + 4 else 1)
    print(os.wait()[1])
"""
    assert python("-c", script).split() == ["0"] * 40


def test_a_step_inside_a_scan_keeps_its_program():
    w = pytensor.shared(np.zeros(2))

    def body(g):
        return sgd(learning_rate=0.375)([g], [w])[w]

    ends = pytensor.scan(body, pt.as_tensor(np.eye(2)), return_updates=False)
    function = pytensor.function([], ends, mode=NUMBA)
    gc.collect()
    assert_close(function(), -0.375 * np.eye(2))


@needs_jax
def test_jax_mode_calls_the_kernels_and_still_differentiates(native_jax):
    import jax

    run = Run(clip(nan_guard(sgd(learning_rate=0.5), patience=0), 100), [1, 2], mode="JAX")
    assert len(fused_steps(run.function)) == 1
    assert_close(run.step([2, 2]), [0, 1])
    with pytest.raises(FloatingPointError, match="patience=0"):
        run.step([np.nan, 2])
    assert_close(run.step([2, 2]), [-1, 0])

    run = Run(clip(sgd(learning_rate=0.5), 100), [1, 2], mode="JAX")
    state = [cell.storage[0] for cell in run.function.input_storage[1:]]

    def total(g):
        return sum(x.sum() for x in run.function.vm.jit_fn(g, *state) if x.shape == (2,))

    assert_close(jax.grad(total)(np.ones(2)), -0.5)
    assert_close(jax.vmap(total)(np.eye(2)), 2.5)


def test_an_array_function_that_raises_leaves_the_step_untaken(mode):
    @optrules.rule
    def inverting(p, g, state, t):
        return -optrules.toolkit.with_arrays(inverse, g)

    run = Run(inverting, np.ones((2, 2)), mode=mode)
    with pytest.raises(np.linalg.LinAlgError):
        run.step(np.zeros((2, 2)))
    assert_close(run.step(np.eye(2) / 2), 1 - 2 * np.eye(2))


def inverse(xp, matrix):
    return xp.linalg.inv(matrix)
