"""Imports point down the table in docs/architecture.md, and the catalogue uses only the toolkit."""

import ast
import re
from collections import Counter

import pytest
from catalogue import DEFINITIONS
from harness import ROOT, python

import optrules

PACKAGE = ROOT / "optrules"
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
FOLDERS = re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)
ENGINE = FOLDERS[FOLDERS.index("runs") :]
# `partition` is the engine's own: it is how a stack branches.
MODULES = {x.function.__module__ for x in DEFINITIONS if x.role != "partition"}
MODULES |= {"optrules.schedules", "optrules.advi", "optrules.wrappers.cholesky"}


def nodes(file):
    return list(ast.walk(ast.parse(file.read_text("utf-8"))))


def imports(file):
    """Those that run, and so not those for annotations alone."""
    for_types = [x for x in nodes(file) if isinstance(x, ast.If) and "TYPE_" in ast.unparse(x.test)]
    skipped = {x.lineno for block in for_types for x in block.body}
    run = [x for x in nodes(file) if getattr(x, "lineno", None) not in skipped]
    found = [x.module for x in run if isinstance(x, ast.ImportFrom)]
    found += [x.name for node in run if isinstance(node, ast.Import) for x in node.names]
    return {x for x in found if x.startswith("optrules")}


@pytest.mark.fast
def test_imports_point_one_way():
    assert sorted(FOLDERS) == sorted(x.parent.name for x in PACKAGE.glob("*/__init__.py"))
    for level, folder in enumerate(ENGINE):
        # Only a pickle's loading reaches released/names.py, and it must find everything.
        for file in set((PACKAGE / folder).glob("*.py")) - {PACKAGE / "released/names.py"}:
            used = {f"{x}.".split(".")[1] for x in imports(file)}
            assert used <= {*ENGINE[level:], "pickling"}, file


@pytest.mark.fast
def test_no_two_classes_or_files_share_a_name():
    files = [x for x in PACKAGE.rglob("*.py") if x.name != "__init__.py"]
    classes = [x.name.lstrip("_") for f in files for x in nodes(f) if isinstance(x, ast.ClassDef)]
    names = Counter([*classes, *(x.name for x in files)])
    in_each_back_end = {"Program", "driver.py", "kernels.py", "program.py"}
    public_or_pickled = {"Optimizer", "optimizer.py", "advi.py"}
    assert {x for x, count in names.items() if count > 1} <= in_each_back_end | public_or_pickled


def test_importing_sets_up_no_old_names():
    script = "import sys, optrules; print({'optrules.core', 'optrules.lion'} & set(sys.modules))"
    assert python("-c", script) == "set()\n"


@pytest.mark.parametrize("module", sorted(MODULES))
@pytest.mark.fast
def test_built_in_rules_use_only_what_a_users_can(module):
    file = ROOT / f"{module.replace('.', '/')}.py"
    assert imports(file) <= MODULES | {"optrules.toolkit"}
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom) and node.module == "optrules.toolkit":
            assert {x.name for x in node.names} <= set(optrules.toolkit.__all__)
        if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
            assert ast.unparse(node.value) == "self", ast.unparse(node)


@pytest.mark.fast
def test_the_engine_knows_no_rule_wrapper_or_slot_by_name():
    names = {x.name for x in DEFINITIONS} - {"partition", "clip"}  # "clip" is also an operation.
    names |= {"average", "weight", "bad_gradients", "grad_norm", "skipped", "in_a_row", "scale"}
    for folder in set(ENGINE) - {"released", "config"}:
        for file in (PACKAGE / folder).glob("*.py"):
            compared = [x for x in nodes(file) if isinstance(x, ast.Compare | ast.Subscript)]
            texts = {y.value for x in compared for y in ast.walk(x) if isinstance(y, ast.Constant)}
            assert not texts & names, file


def test_importing_changes_nothing_for_other_graphs():
    script = """
import pytensor, pytensor.link.numba.dispatch.basic as dispatch, pytensor.tensor as pt

def seen():
    x = pt.matrix("x")
    graph = pytensor.function([x], pt.grad(pt.exp(x @ x).sum(), x), mode="NUMBA").dprint(file="str")
    return graph, dict(vars(dispatch)), type(pytensor.config)

before = seen()
import optrules
print(seen() == before)
"""
    assert python("-c", script) == "True\n"
