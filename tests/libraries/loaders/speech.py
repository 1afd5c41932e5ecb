"""lhotse."""

from lhotse import CutSet
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, SimpleCutSampler
from torch.utils.data import DataLoader


def manifest(data):
    return str(data / "speech/cuts.jsonl.gz")


def lhotse_dataset():
    return K2SpeechRecognitionDataset(input_strategy=AudioSamples())


def lhotse_loader(data):
    sampler = SimpleCutSampler(CutSet.from_file(manifest(data)).to_eager(), max_cuts=4, shuffle=True)
    return DataLoader(lhotse_dataset(), sampler=sampler, batch_size=None)
