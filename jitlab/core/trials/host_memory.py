"""How much more of the host's memory this process can take."""

import math
import resource
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For each version of cgroups: its limit, and where it counts what the system cannot take back."""
_ALWAYS_FITS = 1 << 24


def has_room(nbytes: int) -> bool:
    return nbytes <= _ALWAYS_FITS or nbytes <= free()


def free() -> float:
    """In bytes. It is infinite where the system does not say."""
    bounds = [_figures(Path("/proc/meminfo")).get("MemAvailable:", math.inf) * 1024]
    for limit, statistics, used in _LIMITS:
        if (_CGROUP / limit).exists() and (text := (_CGROUP / limit).read_text().strip()).isdigit():
            bounds.append(int(text) - _figures(_CGROUP / statistics).get(used, 0))
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        bounds.append(most - _figures(Path("/proc/self/status")).get("VmSize:", 0) * 1024)
    return max(min(bounds), 0)


def _figures(path: Path) -> dict[str, float]:
    """The lines of one of the kernel's files that are a name and a number."""
    lines = (line.split() for line in (path.read_text() if path.exists() else "").splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}
