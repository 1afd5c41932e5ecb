"""Cuts over real audio files, and ways to look at what a datamodule gives."""

import collections
import os
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment

from lightning_dataperf import WeightedLangDataModule
from tests import support

LHOTSE_2 = not lhotse.__version__.startswith("1.")
RATE = 1000
LONGEST_S = 25


def recording(name="sound.wav", rate=RATE, channels=1, seconds=LONGEST_S):
    path = Path(name).absolute()
    if not path.exists():
        soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, (rate * seconds, channels)), rate)
    source = AudioSource("file", list(range(channels)), str(path))
    return Recording(path.stem, [source], rate, rate * seconds, float(seconds))


def cut(name, duration=1.0, language="en", audio=None, start=0.0, **more):
    audio = audio or recording()
    said = SupervisionSegment(name, audio.id, 0.0, duration, text=f"words of {name}", language=language, **more)
    return MonoCut(name, start, duration, 0, [said], recording=audio)


def corpus(sizes, lengths=None, spread=(1, 9)):
    """IDs are `language-number`."""
    draw, audio = np.random.default_rng(1), recording()

    def duration(language):
        return round(lengths[language] * draw.uniform(0.8, 1.2) if lengths else draw.uniform(*spread), 2)

    return CutSet(
        [cut(f"{name}-{k}", duration(name), name, audio) for name, size in sizes.items() for k in range(size)]
    )


def saved(cuts, name="cuts.jsonl"):
    CutSet(list(cuts)).to_file(name)
    return os.path.abspath(name)


def shar(cuts, name="shar", shard_size=20):
    os.mkdir(name)
    CutSet(list(cuts)).to_shar(name, {"recording": "wav"}, shard_size=shard_size)
    return os.path.abspath(name)


class Cuts:
    """A dataset that loads no audio."""

    def __getitem__(self, cuts):
        return {"cut_ids": [cut.id for cut in cuts], "cuts": cuts}


def module(cuts, *args, **options):
    return WeightedLangDataModule(cuts, *args, **{"num_workers": 0, "max_duration": 40, "dataset": Cuts(), **options})


def refusal(cuts, error=ValueError, **options):
    with pytest.raises(error) as raised:
        module(cuts, **options).setup()
    return str(raised.value)


def batches(data, epochs=1):
    loader = data.train_dataloader()
    return [list(batch["cuts"]) for _ in range(epochs) for batch in loader]


def ids(loader):
    return [batch["cut_ids"] for batch in loader]


def language(cut):
    return cut.supervisions[0].language


def shares(found, by=lambda cut: 1):
    totals = collections.Counter()
    for batch in found:
        for each in batch:
            totals[language(each)] += by(each)
    return {name: total / totals.total() for name, total in totals.items()}


def padded_s(batch):
    return len(batch) * max(each.duration for each in batch)


def padding(found):
    return 1 - sum(each.duration for batch in found for each in batch) / sum(map(padded_s, found))


def whole_passes(found, name, size):
    order = [each.id for batch in found for each in batch if language(each) == name]
    return [order[first : first + size] for first in range(0, len(order) - size + 1, size)]


class Listener(support.Recorder):
    def __init__(self):
        super().__init__()
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_index):
        self.seen.append(batch["cut_ids"])
        return self.weight.sum()

    def validation_step(self, batch, batch_index):
        self.evaluated.append(batch["cut_ids"])
        self.log("score", 1.0, batch_size=len(batch["cut_ids"]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_index):
        return batch["cut_ids"]


def fit(data, *callbacks, resume=None, **options):
    model = Listener()
    support.trainer(*callbacks, **{"num_sanity_val_steps": 0, **options}).fit(model, datamodule=data, ckpt_path=resume)
    return model
