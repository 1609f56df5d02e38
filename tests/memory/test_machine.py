"""A container's limits, from files laid out as the kernel does."""

from functools import partial

import pytest

from leanloop.memory import machine

MIB = 2**20
V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
    "sys/fs/cgroup/pod/memory.max": 500 * MIB,
    "sys/fs/cgroup/pod/memory.current": 400 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"inactive_file {70 * MIB}\nactive_file {50 * MIB}\n"
    f"slab_reclaimable {30 * MIB}\nslab_unreclaimable {MIB}",
}
V1_IN_DOCKER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 500 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 400 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {150 * MIB}",
}
V2_THROTTLED = V2 | {
    "sys/fs/cgroup/pod/memory.max": 900 * MIB,
    "sys/fs/cgroup/pod/memory.high": 500 * MIB,
}
V1_AFTER_LISTING_FILES = V1_IN_DOCKER | {
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 473 * MIB,
    "sys/fs/cgroup/memory/memory.kmem.usage_in_bytes": 73 * MIB,
}


@pytest.mark.parametrize("files", [V2, V2_THROTTLED, V1_IN_DOCKER, V1_AFTER_LISTING_FILES])
def test_the_tightest_group_sets_the_limits(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(machine, "cgroups", partial(machine.cgroups, root=tmp_path))
    monkeypatch.setattr(machine, "_limited_groups", machine._limited_groups.__wrapped__)
    assert machine.memory_room() == (500 * MIB, 250 * MIB)
    assert machine.usable_cores() == 1
