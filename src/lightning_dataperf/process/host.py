"""This rank's share of the machine: cores, memory and file descriptors."""

import functools
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from lightning_dataperf.process import affinity

_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)


def rank_and_world_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")  # Not imported here: `dataperf run` asks before the script loads torch.
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def local_rank() -> int:
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((_leading_number(name) for name in names if name in os.environ), rank_and_world_size()[0])


def local_rank_count() -> int:
    """How many ranks share this node, from the launcher's variables. With none: all of them, or one a GPU."""
    world_size = rank_and_world_size()[1]
    for name in _LOCAL_RANK_COUNTS:
        if number := _leading_number(name):
            return number if name == "LOCAL_WORLD_SIZE" else min(number, world_size)
    devices = sys.modules["torch"].cuda.device_count() if world_size > 1 else 0
    return min(world_size, devices) if devices else world_size


def allowed_cores() -> int:
    return len(affinity.own())


def machine_cores() -> int:
    return os.cpu_count() or 1


def core_share(local_ranks: int, allowed: int, machine: int, quota: float | None) -> float:
    """Each core is divided among the ranks that may use it, so those that a launcher gave one rank stay whole."""
    if local_ranks > 1 and allowed < machine and (masks := affinity.of_node(local_ranks)):
        users = Counter(core for mask in masks for core in mask)
        share = sum(1 / max(users[core], 1) for core in affinity.own())
    else:  # Until the ranks have compared their masks, only SLURM's word for a binding counts.
        one_task_a_rank = _leading_number("SLURM_STEP_TASKS_PER_NODE") == local_ranks
        granted = allowed in (_leading_number("SLURM_CPUS_PER_TASK"), _leading_number("SLURM_CPUS_PER_GPU"))
        share = allowed / (1 if one_task_a_rank and granted and allowed * local_ranks <= machine else local_ranks)
    return share if quota is None else min(share, quota / local_ranks)


class Host:
    """Reads the limits that the kernel and the container put on this process."""

    def __init__(self, local_ranks: int | None = None, root: Path = Path("/")) -> None:
        self.local_ranks = local_ranks or local_rank_count()
        self._root = root
        affinity.post()

    def cores(self) -> float:
        return core_share(self.local_ranks, allowed_cores(), machine_cores(), self._cpu_quota())

    def free_memory_bytes(self) -> int:
        """What this rank may still take, after a tenth of the limit is set aside for everything else."""
        machine = psutil.virtual_memory()
        free = machine.available - min(machine.total // 10, 2 << 30)
        for folder in self._cgroups("memory"):
            limit = _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")
            if limit is not None and limit < machine.total:
                used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
                free = min(free, limit - min(limit // 10, 2 << 30) - used + _file_cache_bytes(folder))
        return free // self.local_ranks

    def free_descriptors(self) -> int:
        import resource  # Absent on Windows, where nothing asks.

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit - psutil.Process().num_fds()

    def _cpu_quota(self) -> float | None:
        quotas = []
        for folder in self._cgroups("cpu"):
            words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Our control group and its ancestors, in either cgroup version: each of them can set a limit."""
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield self._root / "sys/fs/cgroup" / (controller if controllers else "") / level


@functools.cache
def boot_id() -> int:
    """Changes at each reboot."""
    try:
        return zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    except OSError:
        return round(psutil.boot_time())


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def private_memory_bytes(pid: int) -> int:
    """Memory that only this process holds (USS). RSS would count pages shared with the parent again for each worker."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.Error:
        return 0


def _file_cache_bytes(folder: Path) -> int:
    """Cached file pages count as used, but the kernel gives them up before it kills anything."""
    words = _words(folder / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("inactive_file", "active_file"))


def _leading_number(variable: str) -> int:
    """SLURM writes counts such as `8(x2)`."""
    found = re.match(r"\d+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _text(path).split()]


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None
