"""DecodeCache beneath MONAI, audio libraries and torchcodec. Prints a table, and exits with 1 on a missed target.

These are CPU times in one process with one thread, with the copy that collating would make. Epochs with and without
the cache take turns, and each is a new job. An epoch has 32 speech-like clips of 7 s at 48 kHz, 16 photographs, or 4
CT-like volumes of 256x256x60 with their labels. MONAI respaces those from 1.6x1.6x5 mm to 1.5x1.5x2 mm, and crops
96x96x96 voxels, four times in the spleen pipeline.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import decoding_media_datasets as datasets
import lightning.pytorch as pl
import torch
import xxhash
from decoding import row
from harness import apart, case_parser, parse_options, print_table

from lightning_dataperf import DecodeCache


@dataclass
class Case:
    title: str
    files: Callable
    """Writes them under a folder, unless they are there, and returns their paths."""
    samples: Callable
    """From the paths to the arrays of each sample in one epoch."""
    target: float
    turns: int = 3
    peer: Callable | None = None


def audio_cases(name, title, samples, target, suffixes):
    return {
        f"{name}-{suffix}": Case(f"{title}, {label}", partial(datasets.clips, suffix), samples, target)
        for suffix, label in {"wav": "WAV", "flac": "FLAC", "mp3": "MP3", "opus": "Opus"}.items()
        if suffix in suffixes
    }


def monai_case(title, steps, target):
    samples = partial(datasets.monai_samples, steps)
    return Case(title, datasets.volumes, samples, target, turns=1, peer=samples)


CASES = {
    "spleen": monai_case("MONAI's spleen pipeline", datasets.spleen_steps, 8),
    "respace": monai_case("MONAI: load, scale, orient, respace, random crop", datasets.respace_steps, 30),
    **audio_cases("librosa", "`librosa.load` at 16 kHz", datasets.librosa_samples, 10, ("flac", "mp3")),
    **audio_cases("lhotse", "lhotse's `load_audio` at 16 kHz", datasets.lhotse_samples, 8, ("flac", "mp3")),
    **audio_cases("soundfile", "`soundfile.read`", datasets.soundfile_samples, 5, ("flac", "mp3", "opus")),
    **audio_cases("speech", "`WeightedLangDataModule` with `Fbank`", datasets.speech_batches, 2, ("mp3", "opus")),
    **audio_cases("hf", "Hugging Face's `Audio` at 16 kHz", datasets.hugging_face_samples, 1, ("mp3",)),
    **audio_cases("plain", "`soundfile.read`", datasets.soundfile_samples, 0.97, ("wav",)),
    **audio_cases("random", "`soundfile.read` of 2 s at a random offset", datasets.soundfile_crops, 0.97, ("flac",)),
    "torchcodec": Case("torchcodec, 9 MP JPEGs with a crop", datasets.photographs, datasets.torchcodec_crops, 15, 2),
}


def epoch(samples, seed=0):
    """Its seconds of CPU time and its hash, which is not timed."""
    pl.seed_everything(seed, verbose=False)
    digest, seconds, began = xxhash.xxh3_64(), 0.0, time.process_time()
    for arrays in samples():
        seconds += time.process_time() - began
        for array in arrays:
            digest.update(torch.as_tensor(array).as_subclass(torch.Tensor).contiguous().numpy())
        began = time.process_time()
    return seconds, digest.hexdigest()


def one_round(case, files, cache):
    """For each epoch, the seconds with no cache and with one that starts empty."""
    torch.set_num_threads(1), shutil.rmtree(cache, ignore_errors=True), os.sync()
    samples, runs = case.samples(files), []
    next(iter(samples()))  # Imports and compilation are not timed.
    for seed in range(1 + case.turns):
        runs.append(epoch(samples, seed))
        with DecodeCache(cache):
            runs.append(epoch(samples, seed))
    seconds, hashes = zip(*runs, strict=True)
    if hashes[::2] != hashes[1::2]:
        raise AssertionError(f"{case.title}: the cache changed the samples")
    return list(zip(seconds[::2], seconds[1::2], strict=True))


def peer_epoch_s(case, files, cache):
    torch.set_num_threads(1)
    samples = case.peer(files, cache)
    seconds = [epoch(samples)[0] for _ in range(4)]
    shutil.rmtree(cache)
    return min(seconds)


def case_row(case, folder, options):
    files = apart(case.files, folder)
    rounds = [apart(one_round, case, files, folder / "cache") for _ in range(options.repeats)]
    peers = []
    if case.peer and not options.no_peers:
        peers = [("`PersistentDataset`", apart(peer_epoch_s, case, files, folder / "monai"))]
    laters = [pair for pairs in rounds for pair in pairs[1:]]
    return row(case.title, [pairs[0] for pairs in rounds], laters, case.target, peers)


def main():
    options = parse_options(case_parser(__doc__, list(CASES)))
    with tempfile.TemporaryDirectory() as scratch:
        rows = (case_row(CASES[name], options.folder or Path(scratch), options) for name in options.only)
        header = ["Unedited code", "No cache", "Later epochs", "Gain", "Target", "First epoch's time"]
        return 0 if print_table([*header, "Peer's time over ours"], rows) else 1


if __name__ == "__main__":
    sys.exit(main())
