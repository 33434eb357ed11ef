"""What this machine offers: instruction sets, cores and memory."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS, _CPUS, _CPU_INFO = Path("/proc/self"), Path("/sys/devices/system/cpu"), Path("/proc/cpuinfo")
_NAMES = ("model", "cpu family", "CPU implementer", "CPU part")


def cpu_features() -> frozenset[str]:
    with suppress(OSError), _CPU_INFO.open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):  # on x86, and on ARM
                return frozenset(line.partition(":")[2].split())
    return frozenset()


def cpu_name() -> str:
    with suppress(OSError), _CPU_INFO.open() as lines:
        return " ".join(sorted({line for line in lines if line.startswith(_NAMES)}))
    return platform.processor()


def usable_cores() -> int:
    """Physical cores within this process's affinity and quota. A core's second thread adds no bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = _without_slow_cores([_CPUS / f"cpu{number}" for number in os.sched_getaffinity(0)])
    cores = len(cpus)
    with suppress(OSError):
        cores = len({(cpu / "topology/thread_siblings_list").read_text() for cpu in cpus})
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def _without_slow_cores(cpus: list[Path]) -> list[Path]:
    """Threads share out their work as they go, so efficiency cores help, unless every barrier waits for them.

    That leaves out a core with under half the best capacity, as ARM's little ones have, and one that lacks
    the others' L3 cache, as Intel's low-power ones do. Linux puts busy threads on the fastest cores.
    """
    with suppress(OSError, ValueError):
        capacities = {cpu: int((cpu / "cpu_capacity").read_text()) for cpu in cpus}
        least = max(capacities.values()) / 2
        cpus = [cpu for cpu in cpus if capacities[cpu] >= least]
    return [cpu for cpu in cpus if (cpu / "cache/index3").exists()] or cpus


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
