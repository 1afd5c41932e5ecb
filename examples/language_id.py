"""Train a small language identifier on an unbalanced set of audio files.

python examples/language_id.py                              # on made-up speech, written to a temporary folder
python examples/language_id.py train.jsonl.gz dev.jsonl.gz  # on your own cuts
"""

import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment

from lightning_dataperf import DataTimeMonitor, WeightedLangDataModule

RATE = 8000
VOWELS_HZ = {"en": [(300, 2300), (700, 1200)], "de": [(400, 1600), (350, 800)], "cy": [(550, 1900), (450, 1000)]}


def write_cuts(folder, name, sizes):
    """Each made-up language strings its own two vowels together, in a voice of any pitch."""
    draw, time, cuts = np.random.default_rng(len(name)), np.arange(RATE // 5) / RATE, []
    for language, size in sizes.items():
        for number in range(size):
            overtones = draw.uniform(90, 220) * np.arange(1, 18)
            vowels = [VOWELS_HZ[language][k] for k in draw.integers(2, size=draw.integers(4, 12))]
            loudness = [sum(np.exp(-(((overtones - peak) / 120) ** 2)) for peak in vowel) for vowel in vowels]
            signal = (np.array(loudness) @ np.sin(2 * np.pi * np.outer(overtones, time))).ravel() / 8
            path = folder / f"{name}-{language}-{number}.flac"
            soundfile.write(path, signal + draw.normal(0, 0.01, len(signal)), RATE)
            cut = Recording.from_file(path).to_cut()
            cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, language=language)]
            cuts.append(cut)
    CutSet(cuts).to_file(folder / f"{name}.jsonl.gz")
    return folder / f"{name}.jsonl.gz"


class Identifier(pl.LightningModule):
    def __init__(self, languages):
        super().__init__()
        self.numbers = {language: number for number, language in enumerate(languages)}
        self.frames = torch.nn.Sequential(torch.nn.Conv1d(129, 32, 3, padding=1), torch.nn.ReLU())
        self.head = torch.nn.Linear(32, len(languages))
        self.register_buffer("window", torch.hann_window(256))

    def forward(self, batch):
        spectra = torch.stft(batch["audio"], 256, 128, window=self.window, return_complex=True).abs().log1p()
        heard = torch.arange(spectra.shape[-1], device=self.device) * 128 < batch["audio_lens"][:, None, None]
        scores = self.head((self.frames(spectra) * heard).sum(-1) / heard.sum(-1))
        return scores, torch.tensor([self.numbers[language] for language in batch["language"]], device=self.device)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(*self(batch))

    def validation_step(self, batch):
        scores, labels = self(batch)
        self.log("accuracy", (scores.argmax(1) == labels).float().mean(), batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch:
        train, dev = sys.argv[1:] or (
            write_cuts(Path(scratch), "train", {"en": 400, "de": 80, "cy": 20}),
            write_cuts(Path(scratch), "dev", {"en": 20, "de": 20, "cy": 20}),
        )
        languages = {cut.supervisions[0].language for path in (train, dev) for cut in CutSet.from_file(path)}
        data = WeightedLangDataModule(train, dev, alpha=0.3, max_duration=30, sampling_rate=RATE, cache_dir=scratch)
        trainer = pl.Trainer(max_epochs=2, log_every_n_steps=10, callbacks=[DataTimeMonitor()])
        trainer.fit(Identifier(sorted(languages)), datamodule=data)
    print(f"accuracy: {trainer.callback_metrics['accuracy']:.2f}")
