"""The CPU and memory limits of cgroups."""

import pytest

from feedline_server.common.cgroups import read_cpu_limits, read_memory_limits

UNLIMITED_V1 = 2**63 - 4096
CGROUPS = {
    "v2 under Slurm": (
        "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
        {
            "system.slice/memory.max": 9000,
            "system.slice/slurmstepd.scope/job_7/memory.max": 4096,
            "system.slice/slurmstepd.scope/job_7/cpu.max": "150000 100000",
            "system.slice/slurmstepd.scope/job_7/step_0/cpu.max": "800000 100000",
            "system.slice/slurmstepd.scope/job_7/step_0/user/task_0/memory.max": "max",
            "system.slice/slurmstepd.scope/job_7/step_0/user/task_0/cpu.max": "max 100000",
            "system.slice/slurmstepd.scope/job_8/memory.max": 1,
        },
    ),
    "v2 under systemd": (
        "0::/a.slice/b:c.service",
        {"a.slice/b:c.service/memory.high": 4096, "a.slice/b:c.service/cpu.max": "200000 100000"},
    ),
    "v1 under Slurm": (
        "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/job\n1:name=systemd:/other\n0::/",
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": 4096,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/job/cpu.cfs_quota_us": 200000,
            "cpu/job/cpu.cfs_period_us": 100000,
        },
    ),
    "v1 in a container that sees the host's path": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        {"memory/memory.limit_in_bytes": 4096, "cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
    ),
    "v2 in a container": ("0::/", {"memory.max": 4096, "cpu.max": "200000 100000"}),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_tightest_cgroup_limit_applies(tmp_path, name):
    membership, limits = CGROUPS[name]
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{path}": value for path, value in limits.items()}
    for path, value in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{value}\n")
    assert (min(read_cpu_limits(tmp_path)), min(read_memory_limits(tmp_path))) == (2, 4096)


def test_system_without_cgroups_has_no_limit(tmp_path):
    assert [*read_cpu_limits(tmp_path), *read_memory_limits(tmp_path)] == []
