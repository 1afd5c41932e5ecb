import os

import psutil
import pytest

from lightning_dataperf.process import host

GIB = 1 << 30
V1, V2 = "4:cpu,cpuacct:/job/step\n3:memory:/job/step\n", "0::/job/step\n"


def machine(root, cgroup, files, local_ranks=1):
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = root / os.path.normpath(f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return host.Host(local_ranks, root)


@pytest.mark.parametrize(
    ("cgroup", "files", "local_ranks", "expected"),
    [
        (V2, {}, 1, 32),
        (V2, {}, 4, 8),
        (V2, {"job/step/cpu.max": "max 100000\n"}, 1, 32),
        (V2, {"job/step/cpu.max": "max 100000\n", "job/cpu.max": "600000 100000\n"}, 4, 1.5),
        (V2, {"cpu.max": "50000 100000\n"}, 1, 0.5),
        (V1, {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 1, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1, 32),
        ("nonsense", {"cpu.max": "\n"}, 1, 32),
    ],
)
def test_cores_come_from_affinity_quota_and_local_ranks(tmp_path, monkeypatch, cgroup, files, local_ranks, expected):
    monkeypatch.setattr(host, "allowed_cores", lambda: 32)
    monkeypatch.setattr(host, "machine_cores", lambda: 128)
    assert machine(tmp_path, cgroup, files, local_ranks).cores() == expected


def test_cores_that_the_scheduler_gave_to_this_task_alone_are_not_divided(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2)")
    assert host.core_share(4, allowed=8, machine=64, quota=None) == 8
    assert host.core_share(4, allowed=32, machine=64, quota=None) == 8
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1")  # One task, which starts the four ranks itself.
    assert host.core_share(4, allowed=8, machine=64, quota=None) == 2


@pytest.mark.parametrize(
    ("cgroup", "folder", "names"),
    [(V2, "job", ("max", "current")), (V1, "memory/job", ("limit_in_bytes", "usage_in_bytes"))],
)
def test_memory_comes_from_the_containers_limit(tmp_path, monkeypatch, cgroup, folder, names):
    plenty = psutil.virtual_memory()._replace(total=500 * GIB, available=400 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: plenty)
    files = {f"{folder}/memory.{name}": f"{size * GIB}\n" for name, size in zip(names, (10, 8), strict=True)}
    files[f"{folder}/memory.stat"] = f"anon {5 * GIB}\ninactive_file {3 * GIB}\n"
    assert machine(tmp_path, cgroup, files, 2).free_memory_bytes() == (10 - 1 - 8 + 3) * GIB // 2


@pytest.mark.parametrize(
    ("name", "value", "expected"), [("LOCAL_WORLD_SIZE", "4", 4), ("SLURM_STEP_TASKS_PER_NODE", "8(x2)", 8)]
)
def test_the_launcher_says_how_many_ranks_share_the_node(monkeypatch, name, value, expected):
    monkeypatch.setattr(host, "rank_and_world_size", lambda: (0, 16))
    monkeypatch.setenv(name, value)
    assert host.local_rank_count() == expected
