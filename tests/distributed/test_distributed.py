"""Starts real ranks, which run the checks in on_ranks.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, python

pytest.importorskip("mpi4py")
HERE = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"


def launch(ranks, *args, **env):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | env
    command = [sys.executable, *map(str, args)]
    command = [MPIEXEC, "-n", str(ranks), *command] if ranks else command
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=env, cwd=HERE)


def check(ranks, folder, *names):
    done = launch(ranks, "on_ranks.py", folder, *names)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("finished") == (ranks or 1)


def test_ranks_match_one_process_and_resume_each_others_checkpoint(tmp_path):
    everywhere = ["joined_batch", "a_nan_on_one_rank_skips_on_all", "local_steps"]
    hazards = ["merged_rules", "ranks_that_part_are_told", "long_vectors_go_in_slices"]
    hazards += ["each_rank_resumes_its_own_state"]
    hazards += ["a_save_on_rank_0_alone_resumes_only_after_an_average"]
    check(2, tmp_path, *everywhere, "one_all_reduce_for_each_dtype", *hazards, "save")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["from0", "own", "own.rank1"]
    check(4, tmp_path, *everywhere, "differences_are_errors_on_every_rank", "resume")
    check(None, tmp_path, *everywhere, "resume")


@pytest.mark.slow
def test_compiled_modes(tmp_path):
    pytest.importorskip("jax")
    check(2, tmp_path, "compiled_modes")


@pytest.mark.parametrize("failure", ["fail_on_one_rank", "fail_before_the_rule_is_called"])
def test_one_ranks_exception_ends_the_job(tmp_path, failure):
    done = launch(2, "on_ranks.py", tmp_path, failure)
    assert done.returncode != 0
    assert "this rank fails" in done.stderr
    assert "finished" not in done.stdout


def test_the_example():
    script = ROOT / "examples" / "data_parallel.py"
    flags = os.environ.get("PYTENSOR_FLAGS", "") + ",mode=FAST_COMPILE,cxx="
    done = launch(2, script, "--epochs", 10, PYTENSOR_FLAGS=flags)
    assert float(re.search(r"2 ranks.* ([\d.]+)%", done.stdout)[1]) > 95


def test_without_mpi4py_it_imports_and_says_what_to_install():
    script = """
import sys
sys.modules["mpi4py"] = None
import optrules, pytensor
w = pytensor.shared(1.0)
try:
    optrules.distributed.data_parallel(optrules.adam)(w**2, w)
except ImportError as error:
    print(error)
"""
    assert "pip install mpi4py" in python("-c", script)
