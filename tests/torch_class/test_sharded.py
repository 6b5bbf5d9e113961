"""FSDP2 and other DTensors, over gloo."""

from pathlib import Path

import pytest
from harness import python

pytest.importorskip("torch")
pytestmark = [pytest.mark.needs_torch, pytest.mark.slow_on_oldest]


def test_sharded_runs_match_one_process_and_resume_on_other_ranks(tmp_path, device):
    assert python(Path(__file__).with_name("on_shards.py"), tmp_path, device).endswith("same\n")
