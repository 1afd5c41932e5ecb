"""Both caches on NFS, and with a home folder that is on it."""

import os
import stat
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.storage import disk
from lightning_dataperf.cli.main import main
from lightning_dataperf.util.log import FallbackWarning
from tests.cache.support import LARGE, SMALL, all_right, cached, write_arrays
from tests.decoding import support as decoding
from tests.decoding.support import WHOLE_BYTES, counts, entries, job, pixels, write
from tests.fake_nfs import FakeNfs

both_sizes = pytest.mark.parametrize("side", [SMALL, LARGE])


@pytest.fixture(autouse=True)
def everything_pays(monkeypatch):
    decoding.everything_pays(monkeypatch.setattr)


@pytest.fixture
def nfs(monkeypatch):
    return FakeNfs("cache", monkeypatch)


@pytest.fixture
def home(monkeypatch, tmp_path):
    """The default folder is on NFS, and the node's temporary folder is `node`."""
    (tmp_path / "node").mkdir()
    monkeypatch.delenv("SLURM_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "node"))
    monkeypatch.setattr(disk, "_TEMPORARY_FOLDERS", ())
    return FakeNfs("home", monkeypatch)


def use_the_default_folder(arrays, pictures):
    """The hits of each cache in one epoch."""
    dataset, expected = cached(arrays, cache_dir=None), pixels(pictures)
    with DecodeCache() as cache:
        assert all_right(dataset, LARGE) and pixels(pictures) == expected
    return dataset.stats().hits, cache.stats().hits


@both_sizes
def test_samples_past_a_quota_are_right_and_half_the_space_is_given_back(nfs, side):
    paths = write_arrays(120 if side == SMALL else 12, side)
    nfs.quota = cached(paths, cache_dir="whole").warm(0, progress=False).stats().bytes * 0.8
    dataset = cached(paths)
    with pytest.warns(FallbackWarning, match="quota exceeded") as warned:
        assert all_right(dataset, side)
    assert len(warned) == 1 and 0.3 * nfs.quota < nfs.used() < 0.6 * nfs.quota
    used = nfs.used()
    assert all_right(DataLoader(dataset, None, num_workers=1), side) and dataset.stats().hits
    assert nfs.used() == used, "no worker takes the space again"
    nfs.quota, later = None, cached(paths)
    assert all_right(later, side) and all_right(later, side) and later.stats().misses < len(paths)


@pytest.mark.parametrize("size", [(100, 100), (400, 300)])
def test_pictures_past_a_quota_are_right_and_half_the_space_is_given_back(nfs, size):
    nfs.quota, paths = 8.5 * 4 * size[0] * size[1], write(12, size=size)
    with pytest.warns(FallbackWarning, match="quota exceeded") as warned:
        assert counts(job(paths, 2)) == (4, 20)
    assert len(warned) == 1 and len(entries()) == 4


def test_a_close_that_fails_leaves_no_entry_on_a_mount_of_an_unknown_type(nfs):
    nfs.mounts, nfs.quota = {}, 100_000
    arrays, pictures = write_arrays(1, LARGE), write(1)
    for _ in range(2):
        with pytest.warns(FallbackWarning, match="quota exceeded"):
            assert all_right(dataset := cached(arrays), LARGE) and not dataset.stats().hits and not job(pictures).hits
    assert nfs.used() < 10_000


def test_entries_are_copied_and_one_that_another_host_deletes_is_a_miss(nfs):
    dataset, paths = cached(write_arrays(2, LARGE)).warm(0, progress=False), write(1)
    job(paths)
    with DecodeCache("cache") as cache:
        held = [dataset[0], (picture := decoding.opened(paths[0])).getpixel((0, 0)), picture]
    assert all_right(held[:1], LARGE) and dataset.stats().hits == cache.stats().hits == 1 and not nfs.mapped()
    (nfs.delete_at_next_read,) = nfs.folder.rglob("1.sample")
    assert all_right(dataset, LARGE) and dataset.stats().misses == 1
    nfs.delete_at_next_read = entries()[0].resolve()
    assert counts(job(paths)) == (0, 1)


def test_a_running_job_keeps_its_pictures_and_a_killed_ones_lock_file_goes(nfs):
    ours, theirs = write(2), write(2, 2)
    with DecodeCache("cache"):
        pixels(theirs)
        Path(f"cache/decoded-v1/1-{'0' * 32}.job").touch()
        kept = entries()
        time.sleep(0.003)  # Times of use are kept to a millisecond.
        with DecodeCache("cache", max_bytes=2.5 * WHOLE_BYTES) as later:
            pixels(ours)
        assert later.stats().full and entries() == kept
    assert not list(nfs.folder.rglob("*.job"))


def test_the_default_folder_gives_way_to_the_nodes_own(home, capsys, said):
    files = write_arrays(2, LARGE), write(3)
    assert [use_the_default_folder(*files) for _ in range(2)] == [(0, 0), (2, 3)]
    (local,) = Path("node").iterdir()
    assert not home.used() and stat.S_IMODE(local.stat().st_mode) == 0o700 and not said("network file system")
    assert main(["cache", "list"]) == 0 and "2 caches" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and not list(local.iterdir())


def test_what_the_default_folder_holds_already_still_hits(home):
    arrays, pictures, mounts = write_arrays(2, LARGE), write(3), home.mounts
    home.mounts = {}
    use_the_default_folder(arrays, pictures[:2])
    home.mounts, used = mounts, home.used()
    assert [use_the_default_folder(arrays, pictures) for _ in range(2)] == [(2, 2), (2, 3)] and home.used() == used


@pytest.mark.parametrize("temporary", ["nfs", "tmpfs", "another user's"])
def test_with_no_local_disk_nothing_is_cached(home, temporary, monkeypatch):
    if temporary == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
        Path("node/lightning-dataperf-4321").mkdir()
    else:
        home.mounts[os.path.realpath("node")] = temporary
    with pytest.warns(FallbackWarning, match="pass another `cache_dir`.*network file system") as warned:
        assert use_the_default_folder(write_arrays(2, LARGE), write(1)) == (0, 0)
    assert len(warned) == 2 and not home.used() and not list(Path("node").glob("*/*"))
