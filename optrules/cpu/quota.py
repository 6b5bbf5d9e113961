"""The share of the host's cores that a container may use, which Python does not report."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The quota in whole cores of each control group around this process, in cgroups v1 or v2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        # A container may see its own group at the top, whatever the host calls it.
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            words = [word for file in files for word in _text(folder / file).split()]
            if len(words) == 2 and words[0].isdecimal():  # No limit is "max" or -1.
                yield math.ceil(int(words[0]) / int(words[1]))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
