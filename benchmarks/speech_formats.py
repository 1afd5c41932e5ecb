"""NeMo manifests, indexed Shar folders and batches of equal cost, and the start beside lhotse 2's indexed loading.

`python benchmarks/speech_formats.py MANIFEST REPEATS` is the part that runs under lhotse 2.

Idle time is modelled: a step lasts as long as its costliest batch, for cuts of 1 to 30 s with `quadratic_duration=15`,
and lhotse's sampler has 30 buckets. The Shar figures are for one rank of eight, audio included, against our own stream
with one group, which is its best case. Beside lhotse 2, both sides have their indexes built, and its buckets are
estimated beforehand.
"""

import gc
import gzip
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import speech
from harness import Meter, apart, install_into, mark
from lhotse import CutSet, MonoCut, Recording
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets

HEADER = ["Figure", "Ours", "Peer", "Result", "Target"]
RANKS, QUADRATIC_DURATION = 8, 15
LHOTSE_2 = Path(__file__).parents[1] / "scripts/lhotse2.txt"
BUFFERS = {"its default buffer": 20_000, "a buffer of 1,000 cuts": 1000}


def idle_share(steps):
    """Of the ranks' time, if each step lasts as long as its dearest batch takes."""
    longest = np.array([[max(batch) for batch in step] for step in steps])
    costs = np.array([list(map(len, step)) for step in steps]) * (longest + longest**2 / QUADRATIC_DURATION)
    return 1 - costs.mean() / costs.max(1).mean()


def idle_shares(folder, steps=200):
    draw, audio = np.random.default_rng(0), Recording.from_file(folder / "speech.wav")
    cuts = [MonoCut(str(k), 0, draw.uniform(1, 30), 0, recording=audio) for k in range(40_000)]
    languages = draw.choice(list(speech.LANGUAGES), len(cuts), p=list(speech.LANGUAGES.values())).tolist()
    for cut, language in zip(cuts, languages, strict=True):
        cut.language = language
    CutSet(cuts).to_file(path := folder / "long.jsonl")
    loader = speech.module(
        path, quadratic_duration=QUADRATIC_DURATION, batches_per_epoch=steps * RANKS
    ).train_dataloader()
    ours = [job.rows["duration"] for job in loader.sampler]
    options = {"max_duration": speech.MAX_DURATION, "quadratic_duration": QUADRATIC_DURATION, "num_buckets": 30}
    ranks = (DynamicBucketingSampler(CutSet(cuts), **options, world_size=RANKS, rank=rank) for rank in range(RANKS))
    peer = [[[cut.duration for cut in batch] for batch in itertools.islice(sampler, steps)] for sampler in ranks]
    return idle_share([ours[at : at + RANKS] for at in range(0, len(ours), RANKS)]), idle_share(
        list(zip(*peer, strict=True))
    )


def write_plain_manifests(packed):
    """The same cuts, uncompressed, in lhotse's format and in NeMo's. NeMo's rows give no sampling rate."""
    cuts, nemo = packed.with_suffix(""), packed.with_name("nemo.json")
    with gzip.open(packed, "rt") as lines, open(cuts, "w") as cuts_file, open(nemo, "w") as nemo_file:
        for number, line in enumerate(lines):
            cuts_file.write(line)
            said = json.loads(line)["supervisions"][0]
            # A file for each row would not fit, so the offsets and the spelling of the path tell the rows apart.
            path = "".join("./" if bit == "1" else ".//" for bit in f"{number // 100:b}") + "speech.wav"
            row = {"audio_filepath": path, "duration": min(said["duration"], 19), "offset": number % 100 / 100}
            nemo_file.write(json.dumps(row | {"text": said["text"], "lang": said["language"]}) + "\n")
    return cuts, nemo


def starts(path):
    shutil.rmtree(path.parent / "index", ignore_errors=True)
    return apart(speech.start, path), statistics.median(apart(speech.start, path) for _ in range(3))


def write_shar(folder, manifest, codec):
    (target := folder / f"shar-{codec}").mkdir()
    CutSet.from_file(manifest).subset(first=2000).to_shar(target, {"recording": codec}, shard_size=250)
    return target


def shar_cpu_s(folder, streams, steps=32):
    """For a batch of one rank of eight, audio included. The stream gets one group, which is its best case."""
    data = speech.module(folder, RANKS, group_by=None, batches_per_epoch=10**6 if streams else None)
    loader = data.train_dataloader()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    list(itertools.islice(batches, 4))
    gc.collect()
    gc.freeze()
    began = time.process_time()
    for _ in range(steps):
        next(batches)
    return (time.process_time() - began) / steps


def indexed_sampler(path, bins, buffer_size):
    cuts = CutSet.from_file(path, indexed=True, shuffle=True)
    return DynamicBucketingSampler(cuts, max_duration=speech.MAX_DURATION, duration_bins=bins, buffer_size=buffer_size)


def indexed_start(path, bins, buffer_size, state=None):
    gc.disable()
    meter, sampler = Meter(), indexed_sampler(path, bins, buffer_size)
    if state is not None:
        sampler.load_state_dict(state)
    speech.load_audio(next(iter(sampler)))
    return meter.seconds()


def indexed_state(path, bins, buffer_size):
    batches = iter(sampler := indexed_sampler(path, bins, buffer_size))
    for _ in range(100):  # Its resume takes as long from any batch.
        next(batches)
    return sampler.state_dict()


def beside_lhotse_2(path, repeats):
    """Both sides run on lhotse 2 with their indexes built. The peer's buckets are estimated beforehand."""
    from lhotse.dataset.sampling.base import TimeConstraint

    first = itertools.islice(CutSet.from_file(path, indexed=True), 10_000)
    bins = estimate_duration_buckets(first, 10, TimeConstraint(speech.MAX_DURATION))
    runs = {"ours": [(speech.start, path), (speech.resume, path, apart(speech.saved_state, path))]}
    for name, size in BUFFERS.items():
        start = (indexed_start, path, bins, size)
        runs[name] = [start, (*start, apart(indexed_state, path, bins, size))]
    return {
        name: [statistics.median(apart(*run) for _ in range(repeats)) for run in both] for name, both in runs.items()
    }


def under_lhotse_2(folder, path, repeats):
    environment = os.environ | install_into(folder / "lhotse2", "--requirement", LHOTSE_2)
    return json.loads(subprocess.check_output([sys.executable, __file__, path, str(repeats)], env=environment))


def timed_row(title, ours, peer, least):
    met = least is None or peer / ours >= least
    target = "" if least is None else f"{least:.2g}×"
    return [title, f"{ours:.3g} s", f"{peer:.3g} s", f"{peer / ours:.2f}×{mark(met)}", target], met


def rows(folder, repeats, size=2_000_000):
    small = apart(speech.write_manifest, folder, 200_000)
    ours, peer = apart(idle_shares, folder)
    met = ours <= 0.05
    yield ["Idle time of 8 ranks, against lhotse's sampler", f"{ours:.1%}{mark(met)}", f"{peer:.1%}", "", "5%"], met
    for codec in ("wav", "flac"):
        shar = apart(write_shar, folder, small, codec)
        ours, peer = np.median(
            [[apart(shar_cpu_s, shar, streams) for streams in (False, True)] for _ in range(repeats)], 0
        )
        yield timed_row(f"Shar of {codec.upper()}: CPU time for a batch, against our stream", ours, peer, 4)
        shutil.rmtree(shar)
    for cuts in (200_000, size):
        manifest, nemo = apart(
            write_plain_manifests, small if cuts == 200_000 else apart(speech.write_manifest, folder, cuts)
        )
        if cuts == size:
            for index, ours, peer in zip(("cold", "warm"), starts(nemo), starts(manifest), strict=True):
                yield timed_row(f"{cuts:,} NeMo rows: first batch, {index}, against lhotse cuts", ours, peer, 1 / 1.5)
        figures = under_lhotse_2(folder, manifest, repeats)
        for name, (number, what) in itertools.product(BUFFERS, enumerate(("first batch", "resume"))):
            title = f"{cuts:,} cuts: {what}, against lhotse 2 with {name}"
            yield timed_row(title, figures["ours"][number], figures[name][number], 1)


if __name__ == "__main__":
    print(json.dumps(beside_lhotse_2(Path(sys.argv[1]), int(sys.argv[2]))))
