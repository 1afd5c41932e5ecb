"""Write audio in three made-up languages to made_up/speech, with lhotse's manifests and NeMo's."""

import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment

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


def write_nemo(folder, cuts, language, shards=0):
    """One language's cuts as a NeMo manifest, or with `shards` as a tarred set."""
    own = [cut for cut in CutSet.from_file(cuts) if cut.supervisions[0].language == language]
    rows = [{"audio_filepath": f"{cut.recording_id}.flac", "duration": cut.duration, "text": ""} for cut in own]
    for shard in range(shards):
        with tarfile.open(folder / f"{language}_audio_{shard}.tar", "w") as archive:
            for row in rows[shard::shards]:
                row["shard_id"] = shard
                archive.add(folder / row["audio_filepath"], row["audio_filepath"])
    (folder / f"{language}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    train, dev = {"en": 400, "de": 80, "cy": 20}, {"en": 20, "de": 20, "cy": 20}
    return write_cuts(folder, "train", train), write_cuts(folder, "dev", dev)


if __name__ == "__main__":
    train_cuts, dev_cuts = write(target := Path("made_up/speech"))
    for name, tars in (("en", 4), ("de", 0), ("cy", 0)):
        write_nemo(target, train_cuts, name, tars)
    print(train_cuts, dev_cuts)
