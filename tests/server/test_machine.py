"""The limits of cgroups, and which cores count."""

import os

import pytest

from specc.runtime.executors import machine

V2 = ["/ {}/all rw shared:4 - cgroup2 cgroup2 rw"]
V1 = ["{root} {{}}/cpu rw - cgroup cgroup rw,cpu,cpuacct", "{root} {{}}/memory rw - cgroup cgroup rw,memory"]
IN_V1 = "4:memory:/jobs/7\n2:cpu,cpuacct:/jobs/7\n0::/"


def v1_files(group, quota=250_000, size=1 << 20):
    cpu = {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}
    return cpu | {f"memory/{group}/memory.limit_in_bytes": size}


def v2_files(group, quota=250_000, size=1 << 20):
    return {f"all/{group}/cpu.max": f"{quota} 100000", f"all/{group}/memory.max": size}


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        ("0::/", V2, v2_files(".")),
        ("0::/jobs/7", V2, v2_files("jobs/7") | v2_files("jobs/8", 1, 1)),
        ("0::/jobs/7", V2, v2_files("jobs") | v2_files("jobs/7", "max", "max")),
        (
            IN_V1,
            [x.format(root="/") for x in V1] + V2,
            v1_files("jobs") | v1_files("jobs/7", -1, 2**63 - 4096),
        ),
        (IN_V1, [x.format(root=root) for x in V1 for root in ("/other", "/jobs/7")], v1_files(".")),
    ],
    ids=["v2 container", "v2 nested", "v2 parent", "v1 parent", "v1 container"],
)
def test_the_tightest_limit_holds(tmp_path, monkeypatch, membership, mounts, files):
    mountinfo = "".join(f"1 2 0:3 {each.format(tmp_path)}\n" for each in mounts)
    for name, value in (files | {"cgroup": membership, "mountinfo": mountinfo.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(100_000, 100_064)))
    assert (machine.usable_cores(), machine.memory_bytes()) == (3, 1 << 20)


# Each kind of core: how many, their threads, their capacity, and whether they have an L3 cache.
ALDER_LAKE = [(8, 2, None, True), (4, 1, None, True)]
METEOR_LAKE = [(6, 2, None, True), (8, 1, None, True), (2, 1, None, False)]
RK3588 = [(4, 1, 414, True), (4, 1, 1024, True)]
THREE_SIZES = [(3, 1, 280, False), (4, 1, 855, False), (1, 1, 1024, False)]


@pytest.mark.parametrize(
    ("kinds", "allowed", "cores"),
    [(ALDER_LAKE, 20, 12), (METEOR_LAKE, 22, 14), (RK3588, 8, 4), (RK3588, 3, 3), (THREE_SIZES, 8, 5)],
)
def test_only_the_slowest_cores_are_left_out(tmp_path, monkeypatch, kinds, allowed, cores):
    each_core = [kind for count, *kind in kinds for _ in range(count)]
    cpus = [(core, *rest) for core, (threads, *rest) in enumerate(each_core) for _ in range(threads)]
    for number, (core, capacity, has_l3) in enumerate(cpus):
        (cpu := tmp_path / f"cpu{number}").mkdir()
        for folder in ("topology", f"cache/index{2 + has_l3}"):
            (cpu / folder).mkdir(parents=True)
        (cpu / "topology/thread_siblings_list").write_text(f"{core}\n")
        if capacity:
            (cpu / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    assert machine.usable_cores() == cores
