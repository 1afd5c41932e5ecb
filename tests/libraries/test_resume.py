"""Resuming the libraries' own loaders, under `ExactResume` and in a plain loop."""

import io
import logging
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import ExactResume, TunedLoader, WorkerTuner
from tests import support
from tests.libraries import leaves
from tests.libraries.loaders import hugging_face, scientific, storage, vision
from tests.resume.support import SaveEverywhere

LOADERS = {
    "Albumentations": lambda data: DataLoader(vision.Albumented(data, augment=True), 4, shuffle=True),
    "torchvision": lambda data: DataLoader(vision.image_folder_v2(data, augment=True), 4, True, num_workers=2),
    "MONAI": partial(scientific.monai_loader, augment=True, cached=True),
    "timm": partial(vision.timm_loader, augment=True),
    "timm with fresh workers": partial(vision.timm_loader, augment=True, persistent_workers=False),
    "streaming": partial(hugging_face.streaming_loader, workers=2),
    "StatefulDataLoader": partial(storage.stateful_loader, workers=0),
    "litdata": partial(storage.litdata_loader, workers=0),
}
STOP = 8
"""Within the second epoch."""


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch, batch_index):
        self.seen.append((leaves.describe(batch), torch.rand(()).item()))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def warnings_said():
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("lightning_dataperf").addHandler(handler)
    return lines


def with_a_trainer(make, data, tuned):
    said, models = warnings_said(), [Model(), Model()]
    for seed, model in enumerate(models):
        support.seed(seed)
        saver = pl.callbacks.ModelCheckpoint(str(seed), "saved", every_n_train_steps=STOP)
        callbacks = [ExactResume(), saver, *([WorkerTuner()] if tuned else [])]
        trainer = support.trainer(*callbacks, max_epochs=-1, max_steps=2 * STOP - 1, enable_checkpointing=True)
        trainer.fit(model, make(data), ckpt_path="0/saved.ckpt" if seed else None)
    return models[0].seen[STOP:], models[1].seen, said


def in_a_plain_loop(make, data):
    said, file, runs = warnings_said(), io.BytesIO(), ([], [])
    for seed, seen in enumerate(runs):
        support.seed(seed)
        with TunedLoader(make(data)) as loader:
            if seed:
                file.seek(0)
                loader.load_state_dict(torch.load(file, weights_only=True))
            for _ in range(seed, 3):
                for batch in loader:
                    seen.append((leaves.describe(batch), torch.rand(()).item()))
                    if len(seen) == STOP and not seed:
                        torch.save(loader.state_dict(), file)
    return runs[0][STOP:], runs[1], said


def assert_exact(expected, resumed, said):
    assert resumed and resumed == expected
    assert not [line for line in said if "not exact" in line or "lightning-dataperf: " in line]


def test_timms_persistent_workers_are_said_to_need_the_tuner(data, shared):
    expected, resumed, said = shared.once("resume timm", with_a_trainer, LOADERS["timm"], data, False)
    assert [draw for _, draw in resumed] == [draw for _, draw in expected]
    assert len([line for line in said if "persistent workers" in line]) == 1


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "timm"])
def test_the_callback_alone(name, data, shared):
    assert_exact(*shared.once(f"resume {name}", with_a_trainer, LOADERS[name], data, False))


@pytest.mark.parametrize("name", ["Albumentations", "timm"])
def test_the_callback_with_the_tuner(name, data, shared):
    assert_exact(*shared.once(f"resume {name} tuned", with_a_trainer, LOADERS[name], data, True))


@pytest.mark.parametrize("name", ["Albumentations", "timm", "accelerate"])
def test_a_plain_loop(name, data, shared):
    make = LOADERS.get(name, hugging_face.prepared_loader)
    assert_exact(*shared.once(f"resume {name} plain", in_a_plain_loop, make, data))


def a_stream_in_torchdatas_loader(data, workers, persistent):
    from datasets import Dataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        rows = Dataset.from_dict({"row": range(12)}).to_iterable_dataset(num_shards=2)
        return StatefulDataLoader(rows, 3, num_workers=workers, persistent_workers=persistent)

    def run(start=None):
        model, saver = Model(), SaveEverywhere("again" if start else "whole")
        trainer = support.trainer(ExactResume(), saver, max_epochs=3, enable_checkpointing=True)
        trainer.fit(model, loader(), ckpt_path=start and start.path)
        return [batch for batch, _ in model.seen], saver.saved

    whole, saved = run()
    return [(run(start)[0], whole[start.seen :]) for start in saved[2:7]]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_hugging_face_stream_keeps_its_later_epochs(data, shared, workers, persistent):
    runs = shared.once(f"stream {workers} {persistent}", a_stream_in_torchdatas_loader, data, workers, persistent)
    assert all(resumed[-4:] == expected[-4:] for resumed, expected in runs)
    if persistent:  # torchdata's state after a later epoch's first batch has one worker still at the last epoch's end.
        del runs[3]
    assert all(resumed == expected for resumed, expected in runs)
