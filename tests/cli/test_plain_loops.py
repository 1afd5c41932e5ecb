"""What counts as a step, and in which loop, in a script with no Trainer. The command's hooks run in this process."""

import contextlib
import itertools
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_dataperf.cli.run import boot, plain_run
from lightning_dataperf.cli.run.settings import RunSettings
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.report import files
from tests import support


@pytest.fixture
def command(monkeypatch):
    """The body of `with command():` is the script."""
    monkeypatch.delattr(sys, "last_value", raising=False)
    monkeypatch.setattr(process, "on_trainer_start", process.on_trainer_start)
    monkeypatch.setattr(labels, "on_tuned_loader", [])
    monkeypatch.setattr(labels, "on_generator_loader", [])

    @contextlib.contextmanager
    def command(tune=False):
        hooks = boot._ScriptHooks(RunSettings(tune, None, os.getcwd(), os.getpid(), sys.prefix))
        try:
            yield
        finally:
            hooks.at_exit()

    return command


def optimiser():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def steps():
    return {name: (loop.steps, loop.samples) for name, loop in files.load("dataperf.json").loops.items()}


@pytest.mark.parametrize("optimisers", [1, 2])
def test_with_no_loader_the_optimisers_steps_are_the_steps(command, clock, capsys, optimisers):
    with command():
        features, stepping = list(DataLoader(torch.zeros(12), 2)), [optimiser() for _ in range(optimisers)]
        for _ in features * 2:
            clock.sleep(1)
            for each in stepping:
                each.step()
    report = files.load("dataperf.json")
    assert (steps(), report.loops["train"].wall_s) == ({"train": (11, 0)}, 11)
    assert "compute_bound" not in [finding.code for finding in report.findings]
    said = capsys.readouterr().err
    assert "11 optimiser steps" in said and "0%" not in said


def test_a_loader_that_only_validates_is_no_part_of_those_steps(command, clock):
    with command():
        stepping = optimiser()
        for _ in range(2):
            for _ in range(5):
                clock.sleep(1)
                stepping.step()
            for _ in DataLoader(torch.zeros(6), 2):
                clock.sleep(10)
    assert (steps(), files.load("dataperf.json").loops["train"].wall_s) == ({"train": (8, 0), "val": (6, 12)}, 8)


def test_steps_of_an_optimiser_before_and_after_a_loader_add_none(command):
    with command():
        (stepping := optimiser()).step()
        for _ in DataLoader(torch.zeros(8), 2):
            stepping.step()
        stepping.step()
        stepping.step()
    assert steps() == {"train": (4, 8)}


def test_later_folds_that_read_in_order_train(command):
    folds = [[Subset(torch.zeros(12), range(size)) for size in (8, 4)] for _ in range(3)]
    with command():
        for train, held_out in folds:
            stepping = optimiser()
            for _ in DataLoader(train, 2):
                stepping.step()
            list(DataLoader(held_out, 2))
    assert steps() == {"train": (12, 24), "val": (6, 12)}


def test_a_detection_batch_counts_its_pictures(command):
    def collate(pictures):
        return {"boxes": torch.zeros(200, 4), "pictures": torch.stack(pictures)}

    with command():
        list(DataLoader(torch.zeros(10, 3), 4, collate_fn=collate))
    assert steps() == {"train": (3, 10)}


def test_iterators_that_are_made_before_training_as_in_yolov5_are_train_and_val(command):
    with command(tune=True):
        loaders = [DataLoader(support.Numbers(8), 2, shuffle=shuffle) for shuffle in (True, False)]
        (train, validation), stepping = map(iter, loaders), optimiser()
        for _ in train:
            stepping.step()
        with torch.inference_mode():
            list(validation)
    assert [each.loader for each in files.load("dataperf.json").placements] == ["train", "val"]
    assert steps() == {"train": (4, 8), "val": (4, 8)}


def test_a_loop_that_waits_hears_so_once_in_its_first_minute(command, clock, said, monkeypatch):
    monkeypatch.setattr("lightning_dataperf.report.recording.time", SimpleNamespace(monotonic=clock.perf_counter))
    with command():
        stepping, heard = optimiser(), set()
        for _ in DataLoader(range(100), collate_fn=lambda _: clock.sleep(2)):
            stepping.step()
            heard |= {len(said("waiting for data"))} if clock.now > 30 else set()
    assert heard == {1}


@pytest.mark.skipif(not support.HAS_VIDEO, reason="needs DALI")
def test_our_video_loaders_are_seen(command):
    from lightning_dataperf import DALIVideoDataModule
    from lightning_dataperf.video.planning import loaders
    from tests.video.support import file_list, write

    videos = file_list([(write("one.webm", 16), 0)])
    data = DALIVideoDataModule(videos, videos, sequence_length=2, batch_size=2)
    data.prepare_data()
    data.setup("fit")
    with command():
        for kind in (loaders.VideoTrainingLoader, loaders.VideoEvaluationLoader):
            labels.generator_loader(kind)  # A script imports them after the command has begun.
        train, validation = len(list(data.train_dataloader())), len(list(data.val_dataloader()))
    assert steps() == {"train": (train, 2 * train), "val": (validation, 2 * validation)}


@pytest.mark.parametrize("cycles", [True, False])
def test_time_between_passes_is_said_and_counts_against_a_gain(command, clock, capsys, monkeypatch, cycles):
    monkeypatch.setattr(plain_run, "time", clock)
    with command():
        loader = DataLoader(torch.zeros(8), 2, shuffle=True, collate_fn=lambda rows: clock.sleep(1) or rows)
        stepping = optimiser()
        for batches in [itertools.islice(itertools.cycle(loader), 12)] if cycles else [loader] * 3:
            clock.sleep(4 * (not cycles))
            for _ in batches:
                clock.sleep(1)
                stepping.step()
    report = files.load("dataperf.json")
    assert (report.between_passes_s, report.wall_s) == (8, 8 if cycles else 24)
    assert report.steady_s == report.wall_s - report.loops["train"].startup_wait_s + 8
    assert "Another 8 s went by between" in " ".join(capsys.readouterr().err.split())
