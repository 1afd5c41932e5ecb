"""Where the cache reaches: workers, threads, ranks, a Trainer and the command. And what it leaves behind."""

import copy
import inspect
import json
import pickle
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import datasets
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, TiffImagePlugin
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_dataperf import DataTimeMonitor, DecodeCache, WorkerTuner
from lightning_dataperf.cli.main import main
from lightning_dataperf.report import files as report_files
from tests import support
from tests.cli.test_run import run
from tests.decoding.support import Crops, counts, entries, job, opened, pixels, start_worker, write

pytestmark = pytest.mark.usefixtures("everything_pays")


def library_state():
    owners = (Image.Image, ImageFile.ImageFile, TiffImagePlugin.TiffImageFile, BaseProcess, _BaseDataLoaderIter)
    found = {(owner, name): inspect.getattr_static(owner, name) for owner in owners for name in dir(owner)}
    attributes = {key: value for key, value in found.items() if key[1] != "__slotnames__"}
    return attributes, [name for name in Image.DECODERS if "dataperf" in name], [*sys.meta_path]


def epochs(loader, count=2):
    return torch.cat([batch for _ in range(count) for batch in loader])


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver"))]
)
def test_stock_workers_share_one_copy(method):
    dataset = Crops(write(6))
    options = {"multiprocessing_context": method, "worker_init_fn": start_worker, "persistent_workers": True}
    loader, cache = DataLoader(dataset, 2, num_workers=2, **options), DecodeCache("cache")
    expected = epochs(DataLoader(dataset, 2))
    with cache:
        assert epochs(loader).equal(expected)
    assert epochs(loader).equal(expected) and counts(cache.stats()) == (6, 6) and len(entries()) == 6
    with cache:  # The same workers take part again.
        epochs(loader, 1)
    assert counts(cache.stats()) == (12, 6)


def test_threads():
    expected = pixels(paths := write(8))
    with DecodeCache("cache") as cache, ThreadPoolExecutor(8) as pool:
        for _ in range(4):
            assert list(pool.map(lambda path: opened(path).tobytes(), paths)) == expected
    assert counts(cache.stats()) == (24, 8)


@pytest.mark.parametrize("earlier", ["nothing", "the whole", "a resize"])
def test_threads_that_read_one_picture_at_once(earlier):
    uses = [lambda image: image.crop((0, 0, 99, 999)), lambda image: image.copy(), lambda image: image.resize((50, 50))]
    paths, barrier = write(12, size=(1000, 1000)), threading.Barrier(6)

    def use(image, operation):
        barrier.wait()
        return operation(image).tobytes()

    def read(paths):
        with ThreadPoolExecutor(6) as pool:
            return [list(pool.map(partial(use, opened(path)), uses * 2)) for path in paths]

    if earlier != "nothing":
        job(paths, 1, pixels if earlier == "the whole" else lambda _: [opened(path).resize((9, 9)) for path in paths])
    assert sum(counts(job(paths, 1, read))) == 12 and counts(job(paths)) == (12, 0)


@pytest.mark.xfail(
    Image.__version__ == "13.1.0", reason="This Pillow cannot read a tar's member", raises=AttributeError, strict=True
)
def test_a_tar_shares_the_entries_of_a_folder():
    job(paths := write(2))
    with tarfile.open("all.tar", "w") as tar:
        for number, path in enumerate(paths):
            tar.add(path, str(number))

    def read(paths):
        with tarfile.open("all.tar") as tar:
            return [Image.open(tar.extractfile(name)).tobytes() for name in "01"]

    assert counts(job(paths, 1, read)) == (2, 0)


def test_zips_and_hugging_face_share_the_entries_of_a_folder():
    job(paths := write(2))
    with zipfile.ZipFile("all.zip", "w") as archive:
        for number, path in enumerate(paths):
            archive.write(path, str(number))
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())

    def read(paths):
        with zipfile.ZipFile("all.zip") as archive:
            found = [Image.open(archive.open(name)).tobytes() for name in "01"]
        return found + [row["image"].tobytes() for row in table]

    assert counts(job(paths, 1, read)) == (4, 0)


class Preloaded(pl.LightningDataModule):
    def __init__(self, paths):
        super().__init__()
        self.paths = paths

    def setup(self, stage):
        self.images = [opened(path) for path in self.paths]

    def train_dataloader(self):
        return DataLoader(self.images, 2, num_workers=1, collate_fn=lambda images: np.stack(images)[:, :4, :4])


@pytest.mark.forks
def test_a_datamodules_preload_is_cached_and_reported():
    paths, before = write(4), library_state()
    for expected in ((0, 4), (4, 0)):
        model, cache = support.Recorder(), DecodeCache("cache")
        support.trainer(cache, DataTimeMonitor("logs")).fit(model, Preloaded(paths))
        assert counts(cache.stats()) == expected and library_state() == before
        assert np.array_equal(np.concatenate(model.batches), np.stack(list(map(opened, paths)))[:, :4, :4])
    saved = report_files.load(str(max(Path("logs").rglob("dataperf*.json"), key=lambda path: path.stat().st_mtime_ns)))
    assert saved.decode_cache == cache.stats()


@pytest.mark.forks  # So that everything pays in the workers too.
def test_our_workers_take_part_and_their_checks_are_not_counted(monkeypatch, said):
    support.retune(monkeypatch)
    loader, model, cache = DataLoader(Crops(write(24)), 2, num_workers=1), support.Recorder(), DecodeCache("cache")
    support.trainer(WorkerTuner(), cache, max_epochs=2).fit(model, loader)
    assert torch.cat(model.batches).equal(epochs(loader)) and not said("not tuned")
    assert cache.stats().hits == 24 == cache.stats().misses == len(entries())


@pytest.mark.parametrize("hook", ["prepare_data", "training_step"])
def test_a_run_that_fails_leaves_every_library_as_it_was(hook, monkeypatch):
    paths, before = write(2), library_state()
    monkeypatch.setattr(support.Recorder, hook, lambda *arguments: pixels(paths) / 0, raising=False)
    with pytest.raises(TypeError, match="unsupported operand"):
        support.trainer(cache := DecodeCache("cache")).fit(support.Recorder(), DataLoader(Crops(paths), 2))
    assert library_state() == before and cache.stats().misses == 2


@pytest.mark.parametrize("covered", [True, False])
def test_a_block_says_once_and_early_that_it_covers_nothing(covered, said):
    dataset, lines = Crops(write(8)) if covered else support.Numbers(8), []
    with DecodeCache("cache"):
        for _ in DataLoader(dataset, 1):
            lines.append(len(said("nothing that it covers")))
    assert lines[0] == 0 and lines[-2] == len(said("nothing that it covers")) == (not covered)
    assert len(said("decode cache")) == 2


@pytest.mark.parametrize("tuned", [False, True])
def test_the_callback_says_so_too(tuned, said):
    lines, before = [], library_state()
    model = support.Recorder(lambda: lines.append(len(said("nothing that it covers"))))
    support.trainer(DecodeCache("cache"), *[WorkerTuner()] * tuned).fit(model, DataLoader(support.Numbers(8), 1))
    assert lines[0] == 0 and lines[-2] == len(said("nothing that it covers")) == 1 and library_state() == before


@pytest.mark.slow
def test_the_command_says_so_too():
    script = "import sys, torch\nlist(torch.utils.data.DataLoader(range(9)))\nprint('looped', file=sys.stderr)"
    Path("train.py").write_text(script)
    during, _, after = support.succeeded(run("--cache", "--cache-dir", "cache", "train.py")).stderr.partition("looped")
    assert during.count("nothing that it covers") == 1 and "decode cache" not in after


def test_caches_nest_and_the_inner_one_serves():
    first, second = write(1), write(1, 1)
    before = library_state()
    with DecodeCache("outer") as outer:
        with DecodeCache("inner") as inner:
            pixels(first)
        pixels(second * 2)
    assert (counts(inner.stats()), counts(outer.stats())) == ((0, 1), (1, 1)) and library_state() == before


def test_it_can_be_copied_while_it_is_on():
    with DecodeCache("cache", 1e9) as cache:
        copies = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    for each in copies:
        with each:
            pixels(write(1))
        assert each.max_bytes == 10**9 and sum(counts(each.stats())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_share_one_copy(strategy):
    write(8)
    done = support.run_script("decoding_ranks.py", strategy)
    assert json.loads(Path("stats.json").read_text()) == [8, 4] and len(entries()) == 8
    assert done.stderr.count("the decode cache writes to") == 1


SCRIPT = """
import os, sys
assert __name__ != "__main__" or not {"numpy", "torch", "cv2", "PIL"} & set(sys.modules)
import importlib.util; importlib.util.find_spec("cv2")
from cv2 import imread
import torch
from tests.decoding.support import Crops, start_worker

if __name__ == "__main__":
    start_worker(0)
    paths = [f"{number}.jpg" for number in range(4)]
    loader = torch.utils.data.DataLoader(
        Crops(paths), 2, num_workers=1, multiprocessing_context="spawn", worker_init_fn=start_worker
    )
    print(sum(int(imread(path).sum()) for path in paths), sum(int(batch.sum()) for batch in loader))
"""


@pytest.mark.slow
def test_the_command_caches_an_unedited_script():
    write(4)
    Path("train.py").write_text(SCRIPT)
    first, second = (
        run("--cache", "--cache-dir", "cache", "--cache-size", "1.5GB", "--dirpath", name, "train.py") for name in "ab"
    )
    assert support.succeeded(first).stdout == second.stdout != ""
    assert "up to 1.5 GB." in first.stderr
    assert "had 0 hits in 8 decodes" in first.stderr and "had 8 hits in 8 decodes" in second.stderr
    assert second.stderr.count("[dataperf] the decode cache") == 2
    assert report_files.load("b/dataperf.json").decode_cache.hits == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cache-dir", "here"], "needs --cache"),
        (["--cache", "--cache-dir", "train.py"], "a file"),
        (["--cache-size", "50GB"], "--cache-size needs --cache"),
        *((["--cache", f"--cache-size={size}"], "--cache-size must") for size in ("50", "0GB", "-1GB", "lots", "5 XB")),
    ],
)
def test_the_command_refuses_a_bad_folder_or_size(words, message, capsys):
    Path("train.py").touch()
    assert main(["run", *words, "train.py"]) == 2 and message in capsys.readouterr().err
