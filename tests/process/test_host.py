import json
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lightning_dataperf.compat import lightning
from lightning_dataperf.process import affinity, host
from tests import support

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


def blocks(size, count, repeats=1):
    return [range(size * block, size * (block + 1)) for block in range(count) for _ in range(repeats)]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        pytest.param(blocks(8, 8), 8, id="srun --cpus-per-gpu=8"),
        pytest.param(blocks(32, 1, 8), 4, id="srun --cpu-bind=none, or taskset around torchrun"),
        pytest.param(blocks(64, 2, 4), 16, id="torchrun --numa-binding=node"),
        pytest.param(blocks(16, 8), 16, id="torchrun --numa-binding=exclusive"),
        pytest.param([range(64), *blocks(64, 2, 7)[7:]], 64, id="seven of the GPUs on the other socket"),
        pytest.param([range(4), *[range(128)] * 7], 0.5, id="one rank bound, and the others not"),
    ],
)
def test_each_core_is_divided_among_the_ranks_that_may_use_it(tmp_path, monkeypatch, masks, expected):
    monkeypatch.setattr(affinity, "own", lambda: frozenset(masks[0]))
    monkeypatch.setattr(affinity, "of_node", lambda ranks: list(map(frozenset, masks)))
    monkeypatch.setattr(host, "machine_cores", lambda: 128)
    assert machine(tmp_path, V2, {}, 8).cores() == expected
    assert machine(tmp_path, V2, {"job/cpu.max": "200000 100000\n"}, 8).cores() == 0.25


def test_slurms_cores_for_each_gpu_count_before_the_ranks_have_met(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_GPU", "8")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    assert host.core_share(8, allowed=8, machine=128, quota=None) == 8


def test_under_ray_only_this_nodes_ranks_divide_it(monkeypatch):
    trainer = SimpleNamespace(world_size=32, num_nodes=1)
    assert lightning.local_ranks(trainer) == 32
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert lightning.local_ranks(trainer) == 8


@pytest.mark.skipif(host.allowed_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(("binding", "share"), [("apart", 1), ("together", 0.5)])
def test_two_real_ranks_compare_their_bindings(binding, share):
    support.run_script("bound_ranks.py", binding)
    assert [json.loads(Path(f"rank{rank}.json").read_text()) for rank in "01"] == [[share, 2]] * 2
