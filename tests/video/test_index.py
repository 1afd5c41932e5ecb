import contextlib
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import pytest

from lightning_dataperf.cli.main import main
from lightning_dataperf.util import locks
from lightning_dataperf.util.log import FallbackWarning
from lightning_dataperf.video.input import index, probe, store
from lightning_dataperf.video.input.metadata import Access, Orientation
from tests import support
from tests.stages.fake_quota import limit_files_to
from tests.video.support import file_list, module, videos, write


@pytest.fixture
def probed(monkeypatch):
    """The names that any process has probed."""
    inner = probe.probe

    def noting(path):
        with open("probed", "a") as file:
            print(Path(path).name, file=file)
        return inner(path)

    monkeypatch.setattr(probe, "probe", noting)
    Path("probed").touch()
    return lambda: Path("probed").read_text().split()


def total(files, **options):
    return module(files, **{"cache_dir": "cache", **options}).reader_meta("train")["epoch_size"]


def test_a_later_start_opens_no_video_and_a_changed_file_is_probed_alone(probed, monkeypatch):
    paths = videos(*[8] * 40)
    Path("bad.mp4").write_text("no")
    rows = file_list([(path, 0, 0, 0.2) for path in [*paths, *paths, "bad.mp4"]])
    assert total(rows, on_error="skip") == 80 and len(probed()) == len(set(probed())) == 41
    with monkeypatch.context() as patch:
        patch.delattr(av, "open")
        assert total(rows, on_error="skip") == 80 and len(probed()) == 41
    before = os.stat(paths[3])
    write(paths[3], 12, size=(16, 16))
    os.utime(paths[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert total(paths) == 81 and probed()[41:] == ["v3.mp4"]


def test_what_the_index_keeps():
    video = probe.probe(write("a.mp4", 25, "libx264", rotation=(90,))).video
    assert video[:7] == (25, 48, 64, "h264", Orientation.TRANSPOSE | Orientation.FLIP_DOWN, 25.0, Access.PACKETS)
    tick_s, times, keyframes = video.timeline()
    assert times * tick_s == pytest.approx([k / 25 for k in range(26)]) and keyframes * tick_s == pytest.approx(
        [0, 0.4, 0.8]
    )


def test_an_interrupted_build_keeps_its_work(probed, monkeypatch):
    paths, save, saves = videos(*[4] * 40), index.VideoIndex.save, []

    def saving(self, rows):
        saves.append(save(self, rows))
        if len(saves) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(index.VideoIndex, "save", saving)
    with pytest.raises(KeyboardInterrupt):
        total(paths)
    assert not support.children()
    before = len(probed())
    assert total(paths) == 40 and len(probed()) - before == 25


@pytest.mark.slow
def test_two_jobs_share_the_work():
    file_list([(path, 0) for path in videos(*[4] * 64)])
    command = [sys.executable, str(support.ROOT / "tests/scripts/slow_index.py")]
    jobs = [subprocess.Popen([*command, name], stdout=subprocess.PIPE, text=True) for name in "ab"]
    said = [job.communicate(timeout=100)[0] for job in jobs]
    counts = [int(each.partition("; ")[2].split()[0]) for each in said]
    assert all("64 videos with 256 frames" in each for each in said) and sum(counts) == 64 and min(counts) > 0


def test_threads_join_in_only_when_files_are_slow_to_open(monkeypatch):
    threads = set()
    monkeypatch.setattr(probe, "probe", lambda path: (threads.add(threading.get_ident()), time.sleep(0.02), path)[2])
    assert probe.probe_all(list("abcdefgh")) == list("abcdefgh") and len(threads) > 2


def test_a_damaged_index_is_built_again_and_one_that_cannot_be_written_costs_one_warning():
    paths = videos(8)
    total(paths)
    Path("cache/video-index/dataperf.sqlite").write_bytes(b"damaged" * 999)
    assert total(paths) == 2
    with pytest.warns(FallbackWarning, match="cannot be written") as warned:
        assert total(paths, cache_dir=f"{paths[0]}/cache") == 2
    assert len(warned) == 1


def test_a_quota_that_is_reported_late_costs_one_warning_and_leaves_the_index_as_it_was(probed, monkeypatch):
    paths, folder = videos(8, 8), Path("cache/video-index")
    total(paths[:1])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with monkeypatch.context() as patch:
        limit_files_to(5000, patch)
        with pytest.warns(FallbackWarning, match="cannot be written.*quota") as warned:
            assert total(paths) == 4
    assert len(warned) == 1 and {path: path.read_bytes() for path in folder.iterdir()} == before
    assert total(paths) == 4 and probed() == ["v0.mp4", "v1.mp4", "v1.mp4"]


def test_the_command_builds_ahead_and_lists_bad_rows(probed, capsys):
    videos(8, 12, folder="set/walk")
    assert main(["index", "set", "--cache-dir", "cache"]) == 0
    assert "2 videos with 20 frames; 2 probed" in capsys.readouterr().out
    assert total("set") == 5 and len(probed()) == 2
    assert main(["index", file_list([("gone.mp4", 0)])]) == 1 and "line 1" in capsys.readouterr().err
    assert main(["index", "nowhere"]) == 2 and "no file or folder" in capsys.readouterr().err
    assert main(["cache", "clear", "video-index", "--cache-dir", "cache"]) == 0 and not os.listdir("cache")


@pytest.mark.parametrize(("release", "checked"), [("0.3.0", False), ("0.4.0", True)])
def test_an_index_from_each_release(release, checked):
    shutil.copy(support.ROOT / f"tests/stored/video-{release}.sqlite", store.NAME)
    with contextlib.ExitStack() as stack:
        video = index.VideoIndex(Path(), stack).fresh({"/videos/a.mp4": [1, 2, 3]})["/videos/a.mp4"]
    assert video[:7] == (25, 48, 64, "h264", 5, 25.0, 0) and video.timeline().keyframes.tolist() == [0, 5120, 10240]
    assert video.has_checked_keyframes == checked


def test_an_h264_entry_from_release_0_3_0_is_probed_once_more(probed):
    paths = [write("a.mp4", codec="libx264"), write("b.webm", codec="libvpx-vp9")]
    clips = total(paths)
    with contextlib.closing(sqlite3.connect(f"cache/video-index/{store.NAME}")) as connection, connection:
        connection.execute("UPDATE videos_1 SET packed = substr(packed, 1, length(packed) - 4)")
    assert total(paths) == total(paths) == clips
    assert sorted(probed()) == ["a.mp4", "a.mp4", "b.webm"]


def test_a_video_that_is_replaced_after_set_up_is_refused_and_one_that_is_touched_is_not():
    loader = module([write("a.mp4")]).train_dataloader()
    os.utime("a.mp4", (0, 0))
    assert len(list(loader)) == 3
    write("a.mp4", 80, rate=50)
    with pytest.raises(RuntimeError, match="has changed since set-up"):
        list(loader)


def test_nodes_that_share_a_folder_with_no_working_locks_change_no_file_in_place(probed, monkeypatch):
    monkeypatch.setattr(locks, "_try_lock", lambda descriptor, number: True)
    paths, folder = videos(*[4] * 32), Path("cache/video-index")
    total(paths[:4])
    with open(folder / store.NAME, "rb") as reader:  # As another node would be reading it.
        before = reader.read()
        nodes = [multiprocessing.get_context("fork").Process(target=total, args=(paths[n::4],)) for n in range(4)]
        for node in nodes:
            node.start()
        for node in nodes:
            node.join()
        assert [node.exitcode for node in nodes] == [0] * 4 and os.pread(reader.fileno(), 1 << 20, 0) == before
    assert total(paths) == 32 and sorted(os.listdir(folder)) == ["dataperf.lock", store.NAME]
    with contextlib.closing(sqlite3.connect(folder / store.NAME)) as released:
        assert released.execute("SELECT count(*) FROM videos_1").fetchall() == [(32,)]
