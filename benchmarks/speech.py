"""WeightedLangDataModule beside the usual recipe: to_eager, group, mux(repeat()), DynamicBucketingSampler.

The recipe has Python's collector off while it loads, which saves it a third. Both read one `.jsonl.gz` of seven
languages, with no workers, and imports are not counted. Our memory includes that of our parsing processes. In planning
the sides take turns, and the eight-rank figure is one rank's work. Our resume includes set-up, and the recipe's replay
does not. The larger size is run once.
"""

import collections
import contextlib
import gc
import gzip
import itertools
import json
import shutil
import statistics
import threading
import time

import numpy as np
import psutil
import soundfile
import torch
from harness import Meter, apart, mark
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler

from lightning_dataperf import WeightedLangDataModule

LANGUAGES = {"en": 0.6, "de": 0.2, "fr": 0.1, "es": 0.06, "pl": 0.03, "cy": 0.009, "br": 0.001}
RATE, LONGEST_S, MAX_DURATION, RESUME_AT = 16000, 20, 200.0, 10_000
WORDS = ["the", "of", "and", "river", "morning", "said", "between", "light", "house", "never", "small", "again"]


def write_manifest(folder, cuts):
    """Durations of 1 to 20 s, and lines of the usual length. All the cuts are parts of one real file."""
    draw = np.random.default_rng(0)
    audio, path = folder / "speech.wav", folder / f"cuts-{cuts}.jsonl.gz"
    soundfile.write(audio, draw.uniform(-0.1, 0.1, RATE * LONGEST_S), RATE)
    durations = np.clip(draw.lognormal(1.8, 0.55, cuts), 1, LONGEST_S).round(2).tolist()
    languages = draw.choice(list(LANGUAGES), cuts, p=list(LANGUAGES.values())).tolist()
    texts = [" ".join(draw.choice(WORDS, 16)) for _ in range(5000)]
    source = {"type": "file", "channels": [0], "source": str(audio)}
    with gzip.open(path, "wt", compresslevel=6) as file:
        for number, (duration, language) in enumerate(zip(durations, languages, strict=True)):
            name, span = f"{language}-{number:08d}", {"start": 0.0, "duration": duration, "channel": 0}
            said = {"text": texts[number % len(texts)], "language": language, "speaker": f"s{number % 997}"}
            recording = {"id": name, "sources": [source], "sampling_rate": RATE, "num_samples": RATE * LONGEST_S}
            cut = {"id": name, **span, "supervisions": [{"id": name, "recording_id": name, **span, **said}]}
            cut["recording"] = {**recording, "duration": float(LONGEST_S), "channel_ids": [0]}
            file.write(json.dumps({**cut, "type": "MonoCut"}) + "\n")
    return path


def recipe_mix(path):
    gc.disable()  # The collector takes a third of the recipe's start, so it goes without.
    groups = collections.defaultdict(list)
    for cut in CutSet.from_file(path).to_eager():
        groups[cut.supervisions[0].language].append(cut)
    gc.freeze()
    gc.enable()
    total = sum(map(len, groups.values()))
    cycles = [CutSet.from_cuts(cuts).repeat() for cuts in groups.values()]
    return CutSet.mux(*cycles, weights=[(len(cuts) / total) ** 0.3 for cuts in groups.values()])


def recipe_sampler(mix, world_size=1):
    return DynamicBucketingSampler(mix, max_duration=MAX_DURATION, shuffle=True, world_size=world_size, rank=0)


def load_audio(cuts):
    """Quicker than lhotse's `collate_audio`, which pads by mixing."""
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(cut.load_audio()[0]) for cut in cuts], batch_first=True)


def turn(batches, seconds=0.5):
    """Batches planned, and the seconds that it took. No `for`: `iter()` would start lhotse's sampler afresh."""
    began, done = time.perf_counter(), 0
    while (passed := time.perf_counter() - began) < seconds:
        next(batches)
        done += 1
    return done, passed


def recipe(path):
    meter = Meter()
    mix = recipe_mix(path)
    cuts = next(iter(recipe_sampler(mix)))
    figures = {"memory": meter.peak_bytes()}
    load_audio(cuts)
    figures["first"] = meter.seconds()
    # What lhotse's `load_state_dict` does. The recipe's set-up is not counted again.
    meter = Meter()
    load_audio(next(itertools.islice(recipe_sampler(mix), RESUME_AT, None)))
    figures["resume"] = meter.seconds()
    for ranks in (1, 8):
        figures["ours", ranks], figures[ranks] = planning(path, mix, ranks)
    return figures


def module(path, world_size=1, **more):
    data = WeightedLangDataModule(
        path, max_duration=MAX_DURATION, num_workers=0, cache_dir=path.parent / "index", **more
    )
    data._ranks = lambda: (0, world_size)  # One rank's work, with no other processes on these cores.
    return data


def start(path):
    meter = Meter()
    loader = module(path).train_dataloader()
    next(iter(loader))
    return meter.seconds()


def memory(path):
    """Ours counts what its parsing processes hold of their own."""
    meter, peaks, done = Meter(), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            with contextlib.suppress(psutil.Error):
                others = sum(child.memory_full_info().uss for child in psutil.Process().children())
                peaks.append(meter.memory("VmRSS") - meter.before + others)

    threading.Thread(target=watch, daemon=True).start()
    next(iter(module(path).train_dataloader().sampler))
    done.set()
    return max(meter.peak_bytes(), *peaks)


def planning(path, mix, ranks):
    """Ours, then the recipe's. They take turns, since this machine's speed may change from one minute to the next."""
    mine = module(path, ranks, batches_per_epoch=10**9).train_dataloader().sampler
    sides = iter(mine), iter(recipe_sampler(mix, ranks))
    for batches in sides:
        next(batches)
    done, seconds = np.sum([list(map(turn, sides)) for _ in range(8)], axis=0).T
    return done / seconds


def saved_state(path):
    data = module(path, batches_per_epoch=RESUME_AT)
    data.train_dataloader().sampler.set_epoch(1)
    return data.state_dict()


def resume(path, state):
    """Set-up included."""
    meter, data = Meter(), module(path)
    data.load_state_dict(state)
    next(iter(data.train_dataloader()))
    assert data.state_dict()["place"] == RESUME_AT + 1
    return meter.seconds()


def ours(path):
    shutil.rmtree(path.parent / "index", ignore_errors=True)
    figures = {"memory": apart(memory, path)}
    shutil.rmtree(path.parent / "index")
    figures |= {"cold": apart(start, path), "warm": apart(start, path)}
    return figures | {"resume": apart(resume, path, apart(saved_state, path))}


def show(figure, unit):
    return {"s": f"{figure:.3g} s", "MB": f"{figure / 2**20:,.0f} MB", "": f"{figure:,.0f}"}[unit]


def rows(folder, repeats, sizes=(200_000, 2_000_000)):
    for cuts in sizes:
        path = apart(write_manifest, folder, cuts)
        runs = [(ours(path), apart(recipe, path)) for _ in range(repeats if cuts < 1_000_000 else 1)]
        mine, peer = (
            {key: statistics.median(run[key] for run in side) for key in side[0]} for side in zip(*runs, strict=True)
        )
        mine = peer | mine
        for title, key, peers, unit, target in (
            ("First batch, cold index", "cold", "first", "s", 8),
            ("First batch, warm index", "warm", "first", "s", 100),
            ("Peak memory for set-up", "memory", "memory", "MB", 10),
            ("Batches planned a second, one rank", ("ours", 1), 1, "", 10),
            ("The same, for each of eight ranks", ("ours", 8), 8, "", 50),
            (f"Resume at batch {RESUME_AT:,}", "resume", "resume", "s", 20),
        ):
            ratio = peer[peers] / mine[key] if unit else mine[key] / peer[peers]
            shown = [show(figure, unit) for figure in (mine[key], peer[peers])]
            yield [f"{cuts:,}", title, *shown, f"{ratio:.1f}×{mark(ratio >= target)}", f"{target}×"], ratio >= target
