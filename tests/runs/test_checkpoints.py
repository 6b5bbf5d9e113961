"""Saving, loading and resetting a run."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import DEFINITIONS, VARIED, build
from harness import (
    IN_PLACE,
    NUMBA,
    PYTHON,
    RELEASED,
    Run,
    assert_close,
    assert_same_steps,
    finish,
    mixed,
    needs_c,
    needs_jax,
    normal,
    python,
)
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import optrules
from optrules import accumulate, adam, clip, load, nan_guard, save, sgd, state_dict

HERE = Path(__file__).parent
ADAM = adam(learning_rate=0.1)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="this needs Linux")


def bits(state):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in state.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_snapshot_is_a_copy_with_an_entry_for_each_parameter_and_slot():
    run = Run(ADAM, 1, [1, 1], mode=NUMBA)
    run.step(1, [1, 1])
    snapshot = state_dict(run.updates)
    run.step(1, [1, 1])
    assert set(snapshot) == {"a", "b", "adam.t"} | {
        f"adam.{slot}[{name}]" for slot in ("own_t", "m", "v") for name in "ab"
    }
    assert_close(
        [snapshot["adam.m[a]"], snapshot["adam.m[b]"], snapshot["a"]], [0.1, 0.1, 0.9], 1e-7
    )
    optrules.load_state_dict(run.updates, snapshot)
    run.step(1, [1, 1])
    assert_close([snapshot["adam.m[b]"], snapshot["b"]], [0.1, 0.9], 1e-7)


def test_state_goes_by_name_and_then_by_position():
    first, second = (
        Run(ADAM, 1, 2, 3, 4, 5, names=["a", "b", None, "w", "w"]),
        Run(ADAM, 0, 0, 0, 0, 0, names=["b", "a", None, "w", "w"]),
    )
    first.step(1, 2, 3, 4, 5)
    assert list(state_dict(first.updates))[:5] == ["a", "b", "#2", "w#3", "w#4"]
    optrules.load_state_dict(second.updates, state_dict(first.updates))
    assert_close(second.values, [1.9, 0.9, 2.9, 3.9, 4.9], 1e-7)
    assert_close(second.state("adam.m"), np.array([0.2, 0.1, 0.3, 0.4, 0.5]))


def test_names_that_clash_are_kept_apart(path):
    names = ["adam.t", "__metadata__", "#3", None, 'é "\n[]']
    first, second = (Run(ADAM, *np.arange(5.0) * k, names=names) for k in (1, 0))
    first.step(1, 1, 1, 1, 1)
    save(path, first.updates), load(path, second.updates)
    assert list(second.bits().values()) == list(first.bits().values())


def test_merged_updates_keep_every_rule_and_running_average(path):
    def make(order):
        u, w, mean = (pytensor.shared(np.ones(2), name) for name in ("u", "w", "mean"))
        loss = (u * w).sum()
        first, second = [optrules.gradient_noise(adam)(loss, [x]) for x in (u, w)[::order]]
        updates = first | second | optrules.running_average(mean, u)
        return updates, pytensor.function([], [], updates=updates, mode=PYTHON)

    (updates, step), (others, resumed) = make(1), make(-1)
    step(), save(path, step), load(path, others)
    step(), resumed()
    assert {"adam.t", "adam.t@2", "mean", "running_average(mean).t"} < set(state_dict(updates))
    assert bits(state_dict(resumed)) == bits(state_dict(updates))


def test_state_that_would_be_misread_is_refused(path):
    def heavy_ball(grads, params):
        speeds = [pytensor.shared(0.0) for _ in params]
        return dict(zip([*params, *speeds], [*speeds, *grads], strict=True))

    for saved, loaded, names, message in [
        (clip(heavy_ball), clip(heavy_ball), "ba", "foreign-.* is missing"),
        (clip(heavy_ball), clip(lambda *x: heavy_ball(*x)), "ab", r"by clip\(<heavy_ball>\)"),
        (accumulate(sgd, 2), accumulate(sgd, 2, "steps"), "ab", r"steps\[a\] is missing"),
    ]:
        save(path, Run(saved, 1, 1).updates)
        with pytest.raises(ValueError, match=message):
            load(path, Run(loaded, 1, 1, names=names).updates)
    run = Run(optrules.ema(sgd), 1)
    with optrules.averaged(run.updates), pytest.raises(ValueError, match="Load outside"):
        optrules.load_state_dict(run.updates, state_dict(run.updates))
    with pytest.raises(ValueError, match="does not hold the parameter a"):
        state_dict(run.function.copy(swap={run.params[0]: pytensor.shared(2.0)}))


def test_reset_needs_no_recompile():
    run = Run(sgd(learning_rate=0.1, momentum=0.9), 1, mode=NUMBA)
    run.step(1)
    run.params[0].set_value(1.0)
    optrules.reset(run.function)
    assert_close(run.step(1), 0.9)


def three_calls_to_a_step(rule):
    return nan_guard(accumulate(rule, 3))


def resumable(definition):
    alone = definition.searches or definition.name in ("sparse_rows", "accumulate")
    around = nan_guard if alone else three_calls_to_a_step
    return Run(build(definition, around), *mixed(0))


def resume(folder, names):
    for definition in (x for x in DEFINITIONS if x.name in names):
        run = resumable(definition)
        load(Path(folder) / definition.name, run.function)
        finish(run, steps=7)
        save(Path(folder) / definition.name, run.function)
    run = Run(ADAM, 5)
    load(Path(folder) / "case", run.updates)
    print(run.step(-1))


@pytest.mark.parametrize(
    "varied", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["varied", "the rest"]
)
def test_every_rule_resumes_bit_for_bit_in_a_new_process_and_mid_accumulation(tmp_path, varied):
    wanted = {}
    for definition in (x for x in DEFINITIONS if (x.name in VARIED) == varied):
        run = resumable(definition)
        finish(run, steps=11)
        save(tmp_path / definition.name, run.updates)
        finish(run, steps=7)
        wanted[definition.name] = bits(state_dict(run.updates))
    run = Run(ADAM, 1)
    run.step(1), save(tmp_path / "case", run.updates)
    script = f"import test_checkpoints as t; t.resume({str(tmp_path)!r}, {list(wanted)})"
    printed = python("-c", script, cwd=HERE)
    assert_close(float(printed), 0.905263, 1e-6)
    for name, state in wanted.items():
        assert bits(load_file(tmp_path / name)) == state, name


def test_a_foreign_rules_state_and_a_generator_are_kept(path):
    def heavy_ball(grads, params):
        velocity = pytensor.shared(np.ones(2))
        return {velocity: velocity / 2 - grads[0], params[0]: params[0] + velocity}

    @optrules.wrapper
    def noisy(inner, params, grads, state, t):
        return inner([g + pt.random.RandomStream().normal(size=2) for g in grads])

    first, second = (Run(optrules.gradient_noise(noisy(heavy_ball)), [0, 0]) for _ in range(2))
    start = [first.step([1, 1]).tolist() for _ in range(2)]
    save(path, first.updates), load(path, second.updates)
    assert first.step([1, 1]).tolist() == second.step([1, 1]).tolist()
    optrules.reset(first.updates), first.params[0].set_value(np.zeros(2))
    assert [first.step([1, 1]).tolist() for _ in range(2)] == start


@needs_jax
@pytest.mark.parametrize("last", [PYTHON, pytest.param("CVM", marks=[needs_c, pytest.mark.slow])])
def test_a_file_moves_between_graphs_and_modes(path, last):
    rule = clip(nan_guard(optrules.ema(accumulate(adam, 2))))
    start = [np.asfortranarray(mixed(0)[0]), mixed(0)[1]]
    ways = [{"mode": "JAX"}, {"mode": NUMBA}, {"fused": False}, {"mode": last}]
    whole, runs = Run(rule, *start), [Run(rule, *start, **way) for way in ways]
    save(path, runs[2].updates)
    for seed, run in enumerate(runs * 2):
        load(path, run.function)
        for _ in range(3):
            assert_same_steps(run.step(*mixed(seed)[:2]), whole.step(*mixed(seed)[:2]), start)
        save(path, run.function)


@needs_jax
def test_32_bit_jax_saves_the_declared_dtypes(path):
    import jax

    narrow, other = (
        Run(clip(ADAM), np.ones(2, "float32"), mode="JAX"),
        Run(clip(ADAM), np.zeros(2, "float32")),
    )
    with jax.enable_x64(False), pytest.warns(UserWarning, match="truncated"):
        narrow.step([1, 1])
    save(path, narrow.updates), load(path, other.updates)
    assert_close(other.step([1, 1]), 0.8, 1e-5)


def test_a_pickled_function_keeps_its_state_findable():
    run = Run(adam(learning_rate=lambda k: 0.1 / (k + 1)), np.ones(100_000))
    run.step(np.ones(100_000))
    data = pickle.dumps(run.function)
    assert len(data) < 3.2 * 800_000
    copy = pickle.loads(data)
    copy(np.ones(100_000))
    assert optrules.metrics(copy) == {"step": 2, "learning_rate": 0.1 / 3}
    assert optrules.metrics(run.function)["step"] == 1


def rewritten(path, change=lambda state: state, **metadata):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {f"optrules.{key}": x for key, x in metadata.items()}
    save_file(change(load_file(path)), path, metadata)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


FAULTS = {
    "cut short": (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
    "empty": (lambda p: p.write_bytes(b""), "cut short"),
    "pickle": (lambda p: p.write_bytes(pickle.dumps({})), "not a safetensors file"),
    "newer": (lambda p: rewritten(p, version="2"), "format version 2.*Upgrade"),
    "damaged": (lambda p: rewritten(p, rules="[1]"), "damaged metadata"),
    "flipped bit": (lambda p: flip(p, -1), r"checksum fails for b\."),
    "edited extra": (lambda p: rewritten(p, extra="7"), "checksum fails for the metadata"),
    "other rule": (
        lambda p: save(p, Run(optrules.adamw, [1, 1], 1).updates),
        "saved by adamw, .* from adam",
    ),
    "other stack": (lambda p: save(p, Run(clip(adam), [1, 1], 1).updates), r"by clip\(adam\)"),
    "plain weights": (lambda p: save_file({"a": np.ones(2)}, p), "not saved by optrules"),
    "several": (
        lambda p: rewritten(
            p,
            lambda x: (
                {k: v for k, v in x.items() if k != "adam.m[b]"}
                | {"c": x["b"], "adam.v[a]": np.ones(1), "adam.t": np.ones((), "int32")}
            ),
        ),
        r"adam.t is int32 .*adam.v\[a\] is float64 of shape \(1,\), not float64 of shape \(2,\); "
        r"adam.m\[b\] is missing; c is unexpected",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_explained_and_changes_nothing(path, fault):
    run, (spoil, message) = Run(adam, [1, 1], 1), FAULTS[fault]
    save(path, run.updates), spoil(path), run.step([1, 1], 1)
    before = run.bits()
    with pytest.raises(ValueError, match=message):
        load(path, run.updates)
    if fault in ("cut short", "newer", "flipped bit"):
        with pytest.raises(ValueError, match=message):
            load(path, run.updates, strict=False)
    assert run.bits() == before


def test_bad_arguments_are_explained(path):
    run = Run(adam, [1, 1])
    for call, kind, message in [
        (lambda: load(path, run.updates), FileNotFoundError, "run.safetensors"),
        (lambda: load(path.parent, run.updates), OSError, "directory"),
        (lambda: save(path / "x", run.updates), FileNotFoundError, "Could not save"),
        (lambda: save(path.parent, run.updates), IsADirectoryError, "Could not save"),
        (lambda: save(run.updates, path), TypeError, "holds no optrules state"),
        (lambda: save(path, adam), TypeError, "holds no optrules state"),
        (lambda: save(path, run.updates, extra={1}), TypeError, "what JSON can hold"),
        (lambda: optrules.load_state_dict(run.updates, [1]), TypeError, "must be a dict"),
        (lambda: optrules.load_state_dict(run.updates, {"a": "x"}), ValueError, "a is <U1"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    run.params[0].set_value(np.ones(3))
    with pytest.raises(ValueError, match=r"a has shape \(3,\)"):
        save(path, run.updates)
    assert not list(path.parent.iterdir())


def test_options_may_change_and_extra_comes_back(path):
    first, second = Run(ADAM, 1), Run(adam(learning_rate=lambda k: 0.2 * k, beta2=0.999), 5)
    first.step(1), save(str(path), first.updates, extra={"epoch": np.int64(3)})
    assert load(str(path), second.updates).extra == {"epoch": 3}
    assert_close(second.step(1), 0.7, 1e-7)


def test_loading_what_matches_for_fine_tuning(path):
    save(path, Run(sgd, [1, 2], [3, 4], 5, names=["body", "head", "old"]).updates)
    run = Run(adam, [0, 0], [0, 0, 0], names=["body", "head"])
    report = load(path, run.updates, strict=False)
    assert (report.loaded, report.mismatched) == (["body"], ["head"])
    assert {"old", "sgd.t"} < set(report.unexpected)
    assert (len(report.unexpected), len(report.missing)) == (5, 7)
    save_file({"head": np.ones(3), "body": np.ones(2, "float16")}, path)
    assert load(path, run.updates, strict=False).loaded == ["head"]
    assert optrules.load_state_dict(
        run.updates, {"adam.t": 7, "head": [1, 1, 2]}, strict=False
    ).loaded
    assert_close([*run.values, run.state("adam.t")], [[1, 2], [1, 1, 2], 7])


@linux_only
def test_a_save_keeps_links_and_permissions(path):
    run, link, usual = Run(adam, 1), path.with_name("latest"), path.with_name("usual")
    usual.touch(), link.symlink_to(path), save(link, run.updates)
    assert link.is_symlink()
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640), save(path, run.updates)
    assert path.stat().st_mode & 0o777 == 0o640


SAVER = """
import os, resource, signal, sys, numpy as np, pytensor, optrules
w = pytensor.shared(np.zeros(1_000_000), "w")
updates = optrules.adam([w], [w])
for line in sys.stdin:
    if os.fork():
        os.wait()
        print("ended", flush=True)
        continue
    if line.strip() == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, 10**7))
    print(os.getpid(), flush=True)
    try:
        for number in range(1, 10**6):
            w.get_value(borrow=True)[:] = number
            optrules.save(sys.argv[1], updates, extra=number)
    except OSError as error:
        print(error, flush=True)
    os._exit(0)
"""


@linux_only
def test_a_save_that_is_killed_or_fills_the_disk_leaves_a_whole_file(path):
    run, interrupted = Run(adam, np.zeros(1_000_000), names="w"), 0
    save(path, run.updates, extra=0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", SAVER, path], **pipes) as saver:
        for delay in np.linspace(0.002, 0.25, 15):
            print("go", file=saver.stdin)
            child = int(saver.stdout.readline())
            time.sleep(delay)
            os.kill(child, 9)
            assert saver.stdout.readline() == "ended\n"
            interrupted += len(list(path.parent.iterdir())) > 1
            number = load(path, run.updates).extra
            assert (run.values[0] == number).all()
        before = path.read_bytes()
        assert "Any earlier file there is whole" in saver.communicate("full\n")[0]
    assert interrupted
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


WRITERS = """
import os, sys, numpy as np, pytensor, optrules
w = pytensor.shared(np.zeros(20_000), "w")
updates = optrules.adam([w], [w])
child = os.fork()
for number in range(bool(child), 200, 2):
    w.get_value(borrow=True)[:] = number
    optrules.save(sys.argv[1], updates, extra=number)
    loaded = optrules.load(sys.argv[1], updates).extra
    assert (w.get_value() == loaded).all()
sys.exit(child and os.wait()[1] != 0)
"""


@linux_only
def test_two_processes_that_save_to_one_path_always_find_a_whole_file(path):
    python("-c", WRITERS, path)
    assert load(path, Run(adam, np.zeros(20_000), names="w").updates).extra in (198, 199)
    assert list(path.parent.iterdir()) == [path]


@linux_only
def test_saving_and_loading_make_no_copy(path):
    script = """
import sys, numpy as np, pytensor, optrules
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
w = pytensor.shared(np.ones(2**25, "float32"), "w", borrow=True)
updates = optrules.adam([w], [w])
optrules.reset(updates)  # Zeros take no memory until they are written.
before = peak()
optrules.save(sys.argv[1], updates)
optrules.load(sys.argv[1], updates)
print((peak() - before) / (3 * 2**27))
"""
    assert float(python("-c", script, path)) < 0.02


def saved_rule():
    rate = optrules.schedules.cosine(0.1, 10)
    groups = optrules.partition({"b": sgd(momentum=0.5)}, optrules.nadam(learning_rate=rate))
    return optrules.ema(clip(nan_guard(accumulate(groups, 2))), 0.5)


def saved_run(seed=0):
    start = [x.astype(dtype) for x, dtype in zip(normal(seed, [(2, 3), 2, ()]), "fdd", strict=True)]
    return Run(saved_rule(), *start, names=["w", "b", None])


def test_a_version_1_file_still_opens():
    """Never edit the file: later releases must read what this one wrote."""
    file, resumed, whole = RELEASED / "version1.safetensors", saved_run(1), saved_run()
    assert load(file, resumed.updates).extra == {"epoch": 1}
    for call, size in enumerate([1, np.nan, 2, 3, 4, 5]):
        for run in [whole] if call < 4 else [whole, resumed]:
            run.step(np.full((2, 3), size), [size, -1], 2)
    wanted = state_dict(whole.updates)
    for name, value in state_dict(resumed.updates).items():
        assert_close(value, wanted[name], 1e-6)
    with safe_open(file, "numpy") as opened:
        (described,) = json.loads(opened.metadata()["optrules.rules"])
    assert optrules.from_config(described["config"]) == saved_rule()


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.name)
def test_each_rules_entries_keep_their_names(definition):
    """A rename needs a migration. Change the file only for a new rule, or with one."""
    saved = json.loads((RELEASED / "entries.json").read_text())
    assert entry_forms(definition) == saved[definition.name]


def entry_forms(definition):
    state = state_dict(Run(build(definition), np.ones((3, 4), "float32"), np.ones(4)).updates)
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in state.items() if len(name) > 1}


def test_no_flipped_bit_loads_other_values(path):
    saved, other = (Run(clip(ADAM), [x, x], np.float32([x])) for x in (1, 2))
    saved.step([1, 2], [3]), save(path, saved.updates, extra={"epoch": 3})
    for position in range(path.stat().st_size):
        flip(path, position)
        optrules.reset(other.updates)
        with contextlib.suppress(ValueError):
            assert load(path, other.updates).extra == {"epoch": 3}
            assert bits(state_dict(other.updates)) == bits(state_dict(saved.updates))
        flip(path, position)


def test_damage_deep_in_a_large_entry_is_found(path):
    run = Run(adam, np.ones(1_000_001))
    save(path, run.updates), load(path, run.updates), flip(path, -1_000_000)
    with pytest.raises(ValueError, match=r"checksum fails for adam.v\[a\]"):
        load(path, run.updates)


def test_averaged_weights_are_exported_but_not_resumed_from(path):
    run = Run(optrules.ema(sgd(learning_rate=0.1), 0.5), 1)
    run.step(1), run.step(1)
    with optrules.averaged(run.updates):
        save(path, run.updates)
        state = state_dict(run.updates)
    for resume in (partial(load, path), partial(optrules.load_state_dict, state=state)):
        with pytest.raises(ValueError, match="made inside `averaged`"):
            resume(run.updates)
    assert_close(run.step(1), 0.7)
    load(path, run.updates, strict=False)
    assert_close([run.values[0], load_file(path)["a"]], [2.5 / 3] * 2)
    with pytest.raises(RuntimeError, match="inside `averaged`"), optrules.averaged(run.updates):
        run.step(1)


def test_a_borrowed_array_follows_its_parameter_through_every_write(path):
    array = np.ones(3)
    w = pytensor.shared(array, "w", borrow=True)
    step = pytensor.function([], [], updates=optrules.ema(sgd)(w.sum(), w), mode=IN_PLACE)

    def average():
        with optrules.averaged(step):
            assert_close(array, w.get_value(), 0)

    step(), save(path, step)
    state = state_dict(step)
    for write in (lambda: load(path, step), lambda: optrules.load_state_dict(step, state), average):
        write(), step()
        assert_close(array, w.get_value(), 0)
    assert_close([array, state["w"]], [0.97, 0.99])


@pytest.mark.parametrize("fused", [True, False])
def test_a_save_that_races_a_step_gives_one_whole_step_or_an_error(path, fused):
    size, stop = 2_000_000, threading.Event()
    run = Run(ADAM(epsilon=0), np.zeros(size), mode=NUMBA, fused=fused)
    save(path, run.updates)

    def train():
        while not stop.wait(0.02):
            run.function(np.ones(size))

    def assert_whole(state):
        t = state["adam.t"]
        assert_close([state["a"], state["adam.m[a]"]], [-0.1 * t, 1 - 0.9**t], 1e-9)

    with ThreadPoolExecutor() as pool:
        training, refusals = pool.submit(train), 0
        try:
            for _ in range(8):
                with contextlib.suppress(RuntimeError):
                    assert_whole(state_dict(run.updates))
                try:
                    save(path, run.updates)
                except RuntimeError as error:
                    refusals += "Another thread took a step" in str(error)
                assert_whole(load_file(path))
        finally:
            stop.set()
        training.result()
    assert refusals


def test_a_step_that_is_under_way_stops_a_save_or_a_load(path):
    inside, leave, w = threading.Event(), threading.Event(), pytensor.shared(1.0)

    @pytensor.compile.ops.wrap_py([pt.dscalar], [pt.dscalar])
    def slow(x):
        inside.set(), leave.wait(60)
        return x.copy()

    step = pytensor.function([], [], updates=adam([slow(w)], w), mode=PYTHON)
    save(path, step)
    with ThreadPoolExecutor() as pool:
        pool.submit(step), inside.wait(60)
        try:
            for call in (save, load):
                with pytest.raises(RuntimeError, match="Another thread"):
                    call(path, step)
            save(path, Run(adam, 1).updates)
        finally:
            leave.set()
