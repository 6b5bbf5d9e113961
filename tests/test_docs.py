"""Runs the examples in the README and the docs. tests/gpu runs those in gpu.md."""

import inspect
import os
import re
from pathlib import Path

import pytest
from catalogue import PUBLIC
from harness import python

import optrules
from optrules.core.definition import RULES_AND_WRAPPERS

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", sorted(name for name in CODE if CODE[name] and name != "gpu.md"))
def test_code_blocks_run(page, tmp_path):
    # Most are too short to repay compiling.
    quick = {} if page in ("README.md", "pymc.md") else {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"}
    script = "\n".join([*CODE[page], "print('done')"])
    assert python("-c", script, cwd=tmp_path, env=os.environ | quick).endswith("done\n")


@pytest.mark.parametrize(
    "name", [*(x.name for x in RULES_AND_WRAPPERS.values()), "running_average"]
)
def test_the_reference_gives_the_real_defaults(name):
    (heading,) = re.findall(rf"^### `{name}\((.*)\)`$", "\n".join(PAGES.values()), re.MULTILINE)
    documented = inspect.signature(eval(f"lambda {heading}: None")).parameters
    real = inspect.signature(PUBLIC[name]).parameters
    assert {key: x.default for key, x in documented.items()} == {
        key: x.default
        for key, x in real.items()
        if key not in ("loss_or_grads", "params", "loss", "fused")
    }


@pytest.mark.parametrize("name", optrules.schedules.__all__)
def test_the_reference_gives_each_schedule(name):
    assert (
        f"| `{name}{inspect.signature(getattr(optrules.schedules, name))}` |"
        in PAGES["schedules.md"]
    )


def test_the_api_reference_lists_the_public_names_and_no_others():
    top, modules = PAGES["api.md"].split("## Its modules")
    listed = dict(re.findall(r"^\| \[`(\w+)`\].*?\|(.*)\|$", modules, re.MULTILINE))
    rows = "".join(re.findall(r"^\|.*", top, re.MULTILINE))
    assert sorted([*re.findall(r"`(\w+)`", rows), *listed]) == sorted(optrules.__all__)
    for module, names in listed.items():
        assert sorted(re.findall(r"`(\w+)`", names)) == getattr(optrules, module).__all__


def test_the_site_builds_with_no_broken_link(tmp_path):
    pytest.importorskip("mkdocs")
    python("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    assert "natural_gradient" in (tmp_path / "second-order" / "index.html").read_text("utf-8")
