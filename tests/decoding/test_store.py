"""The cache's size, what it drops, and what a damaged or full disk does to it."""

import errno
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders.job import DecodeJob
from lightning_dataperf.cache.decoders.store import DecodeStore
from lightning_dataperf.cache.storage import entry
from lightning_dataperf.cli.main import main
from lightning_dataperf.util.log import FallbackWarning
from tests.decoding.support import WHOLE_BYTES, counts, entries, job, pixels, unpack_release_0_5_0, write
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("everything_pays")


def room_for(pictures):
    return (pictures + 0.5) * WHOLE_BYTES


def bytes_on_disk():
    return sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())


def later_job(*arguments, **options):
    time.sleep(0.003)  # Times of use are kept to a millisecond.
    return job(*arguments, **options)


def in_child(function):
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    return process


def test_a_later_run_and_a_copy_of_a_file_are_hits(said):
    paths = write(3)
    assert counts(job(paths)) == (0, 3)
    stats = job([shutil.copy(path, f"{path}.copy") for path in paths])
    assert counts(stats) == (3, 0) and stats.bytes == sum(path.stat().st_size for path in entries())
    assert len(said("decode cache")) == 4 and str(Path("cache/decoded-v1").resolve()) in said("writes to")[0]
    assert "3 hits in 3 decodes, which saved" in said()[-1] and said()[-1].endswith("It holds 1.4 MB.")


def test_a_full_cache_keeps_what_came_first(said):
    stats = job(write(10), 4, max_bytes=room_for(3))
    assert counts(stats) == (9, 31) and stats.full and bytes_on_disk() <= room_for(3)
    assert len(said("full at 3 entries")) == 1


def test_it_drops_what_earlier_jobs_have_not_used_for_longest():
    first, second, third = write(2), write(2, 2), write(2, 4)
    for paths in (first, second, first, third):
        later_job(paths, max_bytes=room_for(4))
    assert [later_job(paths, max_bytes=room_for(4)).hits for paths in (first, third, second)] == [2, 2, 0]


def test_a_lower_limit_shrinks_it():
    job(write(5))
    assert later_job([], max_bytes=room_for(2)).bytes <= bytes_on_disk() <= room_for(2) and len(entries()) == 2


def test_a_running_job_keeps_its_pictures_and_a_killed_one_does_not():
    ours, theirs = write(2), write(2, 2)
    filled = multiprocessing.get_context("fork").Event()

    def other():
        with DecodeCache("cache"):
            pixels(theirs)
            filled.set()
            time.sleep(200)

    process = in_child(other)
    try:
        assert filled.wait(100) and later_job(ours, 2, max_bytes=room_for(2)).hits == 0
    finally:
        process.kill()
        process.join()
    assert later_job(ours, 2, max_bytes=room_for(2)).hits == 2 and not list(Path("cache").rglob("*.job"))


def test_jobs_at_once_keep_one_copy_within_the_limit():
    paths = write(12)
    processes = [in_child(lambda: job(paths, 3, max_bytes=room_for(8))) for _ in range(3)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert len(entries()) == 8 and job([]).bytes == sum(path.stat().st_size for path in entries())


def flip(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


DAMAGE = {
    "header": lambda path: flip(path, 10),
    "outline": lambda path: flip(path, 60),
    "pixel": lambda path: flip(path, path.stat().st_size // 2),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "another's": lambda path: shutil.copy2(entries()[1], path),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("size", [(40, 30), (400, 300)])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(damage, size):
    job(paths := write(2, size=size))
    DAMAGE[damage](entries()[0])
    assert counts(job(paths, 2)) == (3, 1)


def test_where_times_are_whole_seconds_a_job_checks_an_entry_once_and_still_sees_damage(monkeypatch):
    utime, has_checksum, checked = os.utime, entry.has_checksum, []
    monkeypatch.setattr(os, "utime", lambda file, ns: utime(file, (ns[0] // 10**9 + 1000,) * 2))
    monkeypatch.setattr(entry, "has_checksum", lambda *arguments: checked.append(1) or has_checksum(*arguments))
    expected = pixels(paths := write(1))
    with DecodeCache("cache") as cache:
        assert pixels(paths * 5) == expected * 5 and len(checked) == 1
        DAMAGE["pixel"](entries()[0])
        assert pixels(paths) == expected
    assert counts(cache.stats()) == (4, 2)


def test_entries_that_were_deleted_by_hand_leave_room():
    job(write(3), max_bytes=room_for(3))
    for path in entries():
        path.unlink()
    assert counts(job(write(3, 3), 2, max_bytes=room_for(3))) == (3, 3)


@pytest.mark.parametrize("content", [b"", b"\xff" * 4104, b"dperf-d1" + b"\xff" * 4096])
def test_a_damaged_index_is_counted_again(content):
    before = job(paths := write(2))
    Path("cache/decoded-v1/dataperf-index").write_bytes(content)
    after = job(paths)
    assert (after.hits, after.bytes) == (2, before.bytes)


def test_a_writer_that_is_killed_leaves_nothing_wrong():
    paths, write_all = write(1), entry.write_all

    def write_and_die(*arguments):
        write_all(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    def writer():
        entry.write_all = write_and_die
        job(paths)

    (process := in_child(writer)).join()
    assert process.exitcode == -signal.SIGKILL and len(entries()) == 1
    stats = job(paths, 2)
    assert counts(stats) == (1, 1) and stats.bytes == entries()[0].stat().st_size


def test_a_full_disk_warns_once_and_what_is_stored_is_served(monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    job((paths := write(4))[:1])
    monkeypatch.setattr(entry, "write_all", no_space)
    with pytest.warns(FallbackWarning, match="No space left") as warned:
        assert counts(job(paths, 2)) == (2, 6)
    assert len(warned) == 1 and len(entries()) == 1


def test_a_read_only_cache_is_served(monkeypatch):
    job((paths := write(2))[:1])
    stock_open = os.open

    def read_only(path, flags, *arguments, **options):
        if flags & os.O_ACCMODE != os.O_RDONLY:
            raise OSError(errno.EROFS, "Read-only file system")
        return stock_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.warns(FallbackWarning, match="Read-only") as warned:
        assert counts(job(paths, 2)) == (2, 2)
    assert len(warned) == 1


def test_a_folder_that_cannot_be_made_warns_and_decodes_as_before():
    paths = write(1)
    with pytest.warns(FallbackWarning, match="pass another `cache_dir`"), DecodeCache(f"{paths[0]}/below") as cache:
        during = pixels(paths)
    assert during == pixels(paths) and counts(cache.stats()) == (0, 0)


def test_the_command_lists_and_clears_it_under_a_running_job(capsys):
    expected = pixels(paths := write(3))
    with DecodeCache("cache") as cache:
        pixels(paths)
        Path("cache/decoded-v1/notes.txt").write_text("not ours")
        assert main(["cache", "list", "--cache-dir", "cache"]) == 0
        assert capsys.readouterr().out.splitlines()[1].split()[:5] == ["decoded-v1", "DecodeCache", "3", "1.4", "MB"]
        assert main(["cache", "clear", "--cache-dir", "cache"]) == 0
        with pytest.warns(FallbackWarning, match="deleted while in use"):
            assert pixels(paths) == expected
    assert [path.name for path in Path("cache/decoded-v1").iterdir()] == ["notes.txt"] and cache.stats().bytes == 0


@pytest.mark.parametrize(
    ("options", "error"),
    [({"max_bytes": "5 GB"}, TypeError), ({"max_bytes": -1}, ValueError), ({"cache_dir": "s3://bucket"}, ValueError)],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}` must"):
        DecodeCache(**options)


def test_format_1_still_opens():
    """A key covers the library's version, so these entries are under fixed keys."""
    shutil.unpack_archive(ROOT / "tests/stored/decoded-v1.tar.gz", "cache")
    store = DecodeStore(Path("cache/decoded-v1"), DecodeJob(Path("cache"), None), create=True)
    for key, size in ((b"s" * 16, 100), (b"L" * 16, 300_000)):
        found = store.get(key, key)
        assert found.outline["array"] == ["|u1", [size], [1]] and found.body[:size].tolist() == [7] * size
    assert store.size() == (sum(path.stat().st_size for path in entries()), 2)


def test_audio_and_tiff_entries_of_0_5_0_are_served(monkeypatch):
    unpack_release_0_5_0(monkeypatch.setattr)
    with DecodeCache("cache") as cache, Image.open("page.tiff") as page:
        (samples, rate), page_pixels = soundfile.read("clip.flac", dtype="int16"), np.asarray(page)
    assert (samples.tolist(), samples.dtype, rate) == (np.arange(200).reshape(100, 2).tolist(), np.int16, 8000)
    assert page_pixels.tolist() == np.arange(240).reshape(8, 10, 3).tolist()
    assert counts(cache.stats()) == (2, 0) and cache.stats().bytes == sum(path.stat().st_size for path in entries())
