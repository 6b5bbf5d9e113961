"""Each cell of the table in docs/migration.md gives that library's numbers."""

import re
from pathlib import Path

import pytest
from harness import assert_close, needs_torch
from trajectories import final, with_optax, with_torch

import optrules

pytestmark = pytest.mark.oldest
PAGE = (Path(__file__).parent.parent / "docs" / "migration.md").read_text("utf-8")
CELLS = [
    (name, library, cell.strip(" `").replace("the same", ""))
    for name, cells in re.findall(r"^\| `(\w+)`: [^|]*\|(.*)\|$", PAGE, re.MULTILINE)
    for library, cell in zip(["pymc", "torch", "optax"], cells.split("|"), strict=True)
    if cell.strip()
]


def test_the_table_is_read():
    assert len(CELLS) == 20


@pytest.mark.parametrize(
    ("name", "library", "options"),
    [pytest.param(*x, marks=[needs_torch] * (x[1] == "torch")) for x in CELLS],
)
def test_the_defaults_that_differ(name, library, options):
    peer, rule = pytest.importorskip(library), optrules.from_config(f"{name}({options})")
    if library == "pymc":
        wanted = final(getattr(peer, name))
    elif library == "torch":
        wanted = with_torch(next(x for x in peer.optim.__all__ if x.lower() == name and x != name))
    else:
        wanted = with_optax(lambda o: getattr(o, name)(optrules.to_config(rule)["learning_rate"]))
    assert_close(final(rule), wanted, 1e-7)
