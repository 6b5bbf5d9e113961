"""Imports point down the table in docs/fusion.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/fusion.md").read_text("utf-8"), re.MULTILINE)


def test_imports_point_one_way():
    package = ROOT / "optrules"
    assert sorted(FOLDERS) == sorted(x.parent.name for x in package.glob("*/__init__.py"))
    for level, folder in enumerate(FOLDERS):
        for file in (package / folder).glob("*.py"):
            imported = re.findall(
                r"^ *(?:from|import) optrules\b\.?(\w*)", file.read_text("utf-8"), re.MULTILINE
            )
            assert set(imported) <= set(FOLDERS[level:]), file
