"""Limits, and all that can happen to a cache's folder. None may give a wrong sample or a crash."""

import contextlib
import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import stat
import types
from pathlib import Path

import psutil
import pytest

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples import cache as cache_module
from lightning_dataperf.cache.storage import entry
from lightning_dataperf.cli.main import main
from lightning_dataperf.util.log import FallbackWarning
from tests.cache.support import LARGE, SMALL, Arrays, Made, all_right, cached, loads, stored_files, write_arrays

both_sizes = pytest.mark.parametrize("side", [SMALL, LARGE])


@contextlib.contextmanager
def one_warning(words):
    with pytest.warns(FallbackWarning, match=words) as warned:
        yield
    assert [warning.category for warning in warned].count(FallbackWarning) == 1


def sample_bytes():
    return sum(path.stat().st_size for path in stored_files() if path.name.endswith(("sample", "draft", "pack")))


@both_sizes
def test_what_does_not_fit_loads_as_before_and_evicts_nothing(side, said):
    paths = write_arrays(side=side)
    limit = cached(paths, cache_dir="whole").warm(0, progress=False).stats().bytes * 2.5 / 6
    dataset = cached(paths, max_bytes=limit)
    assert all_right(dataset, side) and all_right(dataset, side) and loads()
    for _ in range(3):
        order = random.Random(0).sample(range(6), 6)
        assert all_right([sample for _, sample in sorted((index, dataset[index]) for index in order)], side)
        assert loads() == [2, 3, 4, 5]
    assert dataset.stats().bytes == sample_bytes() <= limit and len(said("full at 2 of 6 samples")) == 1


def test_warming_stops_when_the_cache_is_full():
    dataset = cached(write_arrays(200), max_bytes=2000).warm(2, progress=False)
    assert 0 < dataset.stats().bytes <= 2000 and len(loads()) < 30


def test_by_default_a_cache_leaves_as_much_free_as_it_takes(monkeypatch):
    disk = 5 * LARGE**2
    monkeypatch.setattr(os, "fstatvfs", lambda _: types.SimpleNamespace(f_bavail=disk - sample_bytes(), f_frsize=1))
    assert all_right(cached(write_arrays(side=LARGE)), LARGE)
    assert disk / 3 < sample_bytes() <= disk / 2


@both_sizes
def test_a_write_that_the_disk_cuts_short(side):
    paths = write_arrays(side=side)
    dataset, limits = cached(paths), resource.getrlimit(resource.RLIMIT_FSIZE)
    with one_warning("File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        try:
            right = all_right(dataset, side) and all_right(dataset, side)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert right and not list(Path("cache").rglob("*.draft"))
    later = cached(paths)
    assert all_right(later, side) and all_right(later, side) and later.stats().bytes == sample_bytes()


def test_a_folder_that_cannot_be_made():
    Path("file").touch()
    with one_warning("pass another `cache_dir`"):
        dataset = cached(write_arrays(), cache_dir="file/cache").warm()
        assert all_right(dataset) and (dataset.stats().misses, dataset.stats().bytes) == (6, 0)


@both_sizes
def test_a_read_only_cache_serves_what_it_has(monkeypatch, side):
    def read_only(path, flags, *more, real=os.open):
        if flags & os.O_ACCMODE and "cache" in Path(path).parts:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *more)

    paths = write_arrays(side=side)
    cached(paths)[0]
    monkeypatch.setattr(os, "open", read_only)  # Permissions would not stop root.
    with one_warning("Read-only"):
        assert all_right(dataset := cached(paths), side) and (dataset.stats().hits, dataset.stats().misses) == (1, 5)


@both_sizes
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP], ids=lambda sign: sign.name)
def test_a_writer_that_is_killed_or_suspended_half_way(monkeypatch, side, sign):
    def half_way(descriptor, data, offset, write=entry.write_all):
        if len(data) > 150:
            write(descriptor, data[: len(data) // 2], offset)
            os.kill(os.getpid(), sign)
        return write(descriptor, data, offset)

    def writer():
        entry.write_all = half_way
        dataset[0]

    monkeypatch.setattr(cache_module, "_LOCK_TIMEOUT_S", 0.05)
    dataset = cached(write_arrays(side=side))
    process = multiprocessing.get_context("fork").Process(target=writer)
    process.start()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    try:
        assert sample_bytes() and all_right(dataset, side) and all_right(dataset, side)
    finally:
        process.kill()
        process.join()
    assert loads() == [0, 0, *range(6)] and dataset.stats().bytes == sample_bytes()


DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "zeroed, as by a power cut": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "one bit flipped": lambda data: data[:-60] + bytes([data[-60:][0] ^ 1]) + data[-60:][1:],
    "noise": lambda data: random.Random(0).randbytes(len(data)),
}


@both_sizes
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", ["index", "json", ("pack", "sample"), ""], ids=str)
@pytest.mark.filterwarnings("ignore::lightning_dataperf.util.log.FallbackWarning")
def test_a_damaged_file_is_made_again(side, damage, victim):
    paths = write_arrays(side=side)
    running = cached(paths)
    assert all_right(running, side)
    for path in stored_files():
        if path.name.endswith(victim) and (data := path.read_bytes()):
            path.write_bytes(DAMAGE[damage](data))
            os.utime(path, (1, 1))
    assert all_right(running, side) and all_right(cached(paths), side)
    loads()
    assert all_right(cached(paths), side) and loads() == [0]
    assert main(["cache", "list", "--cache-dir", "cache"]) == 0


@both_sizes
@pytest.mark.parametrize(
    "delete", [lambda: shutil.rmtree("cache"), lambda: main(["cache", "clear", "--cache-dir", "cache"])]
)
def test_a_cache_that_is_deleted_under_a_running_job(side, delete):
    dataset = cached(write_arrays(side=side))
    held = dataset[0]
    delete()
    with one_warning("deleted"):
        assert all_right(dataset, side) and all_right([held], side)
    assert not stored_files() and dataset.stats().bytes == 0


@pytest.mark.parametrize(
    "where", [(cache_module.SampleCodec, "rebuild"), (cache_module.LiveFingerprint, "refresh")], ids=str
)
def test_our_own_failure_costs_one_warning(monkeypatch, where):
    monkeypatch.setattr(*where, lambda *args: 1 / 0)
    with one_warning("ZeroDivisionError"):
        assert all_right(dataset := cached(write_arrays())) and all_right(dataset)


def test_the_users_exception_passes_unchanged():
    def fail(index):
        raise error

    error = OSError("mine")
    with pytest.raises(OSError, match="mine") as caught:
        CachedDataset(Made(fail))[0]
    assert caught.value is error


def test_the_default_folder_is_private():
    folder = Path("home/lightning-dataperf")
    folder.mkdir(0o755, parents=True)
    CachedDataset(Arrays(write_arrays()), files="paths")[0]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and list(folder.rglob("*-pack"))


@pytest.mark.parametrize(("kind", "warned"), [("nfs4", 1), ("lustre", 1), ("xfs", 0)])
def test_a_network_file_system_gets_a_warning(monkeypatch, tmp_path, said, kind, warned):
    mounts = [("/", "nfs"), (str(tmp_path), kind), (f"{tmp_path}/cach", "cifs")]
    found = [types.SimpleNamespace(mountpoint=point, fstype=fstype) for point, fstype in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)
    assert all_right(cached(write_arrays())) and len(said("network file system")) == warned


def test_the_command_lists_caches_and_deletes_only_what_we_wrote(capsys):
    paths = write_arrays(side=LARGE)
    cached(paths)[0], cached(paths, key="v2\x1b")[0]
    first, second = sorted(Path("cache").iterdir())
    theirs = [Path("cache/notes.txt"), Path(f"cache/samples-{'0' * 20}/0k/0.sample"), second / "0k/mine.jpg"]
    for path in [*theirs, Path("elsewhere/5.sample")]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (second / "7k").symlink_to(Path("elsewhere").absolute())
    assert main(["cache", "list", "--cache-dir", "cache"]) == 0
    listed = capsys.readouterr().out
    assert listed.count("Arrays") == listed.count("1 of 6") == 2 and "2 caches" in listed and "\x1b" not in listed
    assert main(["cache", "clear", first.name, "--cache-dir", "cache"]) == 0
    assert not first.exists() and (second / "0k/0.sample").exists()
    assert main(["cache", "clear", "--cache-dir", "cache"]) == 0
    assert set(stored_files()) == set(theirs) and Path("elsewhere/5.sample").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["clear", ".."], "no cache named"),
        (["list", "x"], "takes no names"),
        (["list", "--cache-dir", "x"], "not exist"),
    ],
)
def test_a_wrong_command_is_refused(capsys, words, message):
    assert main(["cache", "list"]) == 0 and main(["cache", *words]) == 2
    assert message in capsys.readouterr().err
