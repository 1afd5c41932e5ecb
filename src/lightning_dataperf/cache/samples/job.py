"""Caches that last for one job: its ranks find them by the job's name, and the last to end deletes them."""

import contextlib
import hashlib
import multiprocessing
import multiprocessing.util
import os
import socket
import uuid
from pathlib import Path

from lightning_dataperf.cache.samples import catalogue

_LAUNCH_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID")
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "JSM_NAMESPACE_SIZE")
_INHERITED = "LIGHTNING_DATAPERF_JOB"
_joined: dict[tuple[int, Path], int] = {}


def name() -> str:
    """The same in all the ranks of a job on this node. One allocation may run several jobs, so its ID is not enough."""
    if not os.environ.get(_INHERITED):
        launch = [os.environ.get(variable) for variable in (*_LAUNCH_IDS, "MASTER_PORT")]
        if not (any(launch) and any(os.environ.get(count, "1") != "1" for count in _RANK_COUNTS)):
            parent = multiprocessing.parent_process()
            launch = [f"child of {parent.pid}" if parent else uuid.uuid4().hex]
        # Lightning's own launcher starts the other ranks from inside `fit`, and they inherit the environment.
        os.environ[_INHERITED] = repr(launch)
    identity = socket.gethostname(), os.geteuid(), os.environ[_INHERITED]
    return "job-" + hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def join(root: Path, job: str) -> None:
    """Keep the job's caches from being deleted until this process ends."""
    import fcntl

    path = root / f"{job}.lock"
    while not _is_at(_joined.get((os.getpid(), path)), path):
        descriptor = _joined[os.getpid(), path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        # Unlike `atexit`, this also runs in a rank that multiprocessing started, and after the workers have gone.
        multiprocessing.util.Finalize(None, _leave, (descriptor, path), exitpriority=-1)


def sweep(root: Path) -> None:
    """Delete what killed jobs left."""
    for path in root.glob(f"job-{'[0-9a-f]' * 12}.lock"):
        _delete_if_unused(path)


def _leave(descriptor: int, path: Path) -> None:
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, while a forked child has a copy.
    _delete_if_unused(path)


def _delete_if_unused(path: Path) -> None:
    import fcntl

    with contextlib.suppress(OSError), open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_at(file.fileno(), path):
            for folder in catalogue.folders(path.parent):
                if folder.name.startswith(path.stem):
                    catalogue.delete(folder)
            path.unlink()


def _is_at(descriptor: int | None, path: Path) -> bool:
    """False if the file was deleted while we waited for its lock."""
    try:
        return descriptor is not None and os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
