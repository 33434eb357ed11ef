"""What this machine offers: instruction sets, cores and memory."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")


def cpu_features() -> frozenset[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("flags"):
                return frozenset(line.partition(":")[2].split())
    return frozenset()


def cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return " ".join(sorted({line for line in lines if line.startswith(("model", "cpu family"))}))
    return platform.processor()


def usable_cores() -> int:
    """Physical cores within this process's affinity and quota. A core's second thread adds no bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    cores = len(cpus)
    with suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_bytes() -> int:
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(size for (size,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup that sets them. No limit reads "max" or -1."""
    for group in _cgroups(controller):
        with suppress(OSError):
            words = " ".join((group / name).read_text() for name in files).split()
            if words and all(map(str.isdigit, words)):
                yield list(map(int, words))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in v1 and v2."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROCESS / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    # v2 has one hierarchy, whose list of controllers is empty.
    paths = {
        name: path for _, names, path in (x.split(":", 2) for x in memberships) for name in names.split(",")
    }
    for mount in mounts:
        _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            with suppress(KeyError, ValueError):  # a mount of some other group
                own = Path(paths[controller if kind == "cgroup" else ""]).relative_to(root)
                yield from (folder / each for each in (own, *own.parents))
