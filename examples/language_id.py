"""Train a small language identifier on an unbalanced set of audio files.

python examples/language_id.py                              # on made-up speech, written to a temporary folder
python examples/language_id.py train.jsonl.gz dev.jsonl.gz  # on your own cuts
"""

import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import made_up_speech
import torch
from lhotse import CutSet

from lightning_dataperf import DataTimeMonitor, WeightedLangDataModule


class Identifier(pl.LightningModule):
    def __init__(self, languages: list[str]):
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
        train, dev = sys.argv[1:] or made_up_speech.write(Path(scratch))
        languages = {cut.supervisions[0].language for path in (train, dev) for cut in CutSet.from_file(path)}
        data = WeightedLangDataModule(train, dev, alpha=0.3, max_duration=30, sampling_rate=8000, cache_dir=scratch)
        trainer = pl.Trainer(max_epochs=2, log_every_n_steps=10, callbacks=[DataTimeMonitor()])
        trainer.fit(Identifier(sorted(languages)), datamodule=data)
    print(f"accuracy: {trainer.callback_metrics['accuracy']:.2f}")
