"""Runs the examples in the README and the docs. tests/gpu runs those in gpu.md."""

import inspect
import re
from pathlib import Path
from typing import Annotated, get_origin

import pytest
from harness import needs_torch, python

import optrules

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
RUNNABLE = [
    pytest.param(name, marks=[needs_torch] * ("import torch" in "".join(blocks)))
    for name, blocks in sorted(CODE.items())
    if blocks and name != "gpu.md"
]


@pytest.mark.parametrize("page", RUNNABLE)
def test_code_blocks_run(page, tmp_path, run_script):
    script = tmp_path / "page.py"
    script.write_text("\n".join([*CODE[page], "print('done')"]), "utf-8")
    if page == "README.md":
        printed = python(script, cwd=tmp_path)
    else:
        printed = run_script(script, mode="FAST_RUN" if page == "pymc.md" else "FAST_COMPILE")
    assert printed.endswith("done\n")


def test_the_site_builds_and_has_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    python("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    pages = "".join(x.read_text("utf-8") for x in tmp_path.glob("reference/*/index.html"))
    values = [getattr(optrules, name) for name in optrules.__all__]
    values += [getattr(x, name) for x in values if inspect.ismodule(x) for name in x.__all__]
    for x in values:
        if getattr(x, "__module__", "").startswith("optrules"):
            assert f'id="{x.__module__}.{x.__name__}"' in pages
    text = re.sub(r"<.*?>|\s", "", pages)
    assert "adamw(loss_or_grads=None,params=None,learning_rate=0.001,*,beta1=0.9," in text
    assert "clip(rule,max_norm=1.0)" in text


def test_the_manual_names_every_annotation():
    for name in optrules.toolkit.__all__:
        if get_origin(getattr(optrules.toolkit, name)) is Annotated:
            assert f"`{name}`" in PAGES["writing-rules.md"]
