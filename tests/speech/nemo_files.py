"""Manifests, tarred sets and `input_cfg` files as NeMo's scripts write them."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import yaml

from tests.speech.support import RATE


def signal(number, seconds, rate=RATE):
    """Each file has its own level, and rises with time, so that a wrong file or offset shows."""
    return ((number * 100 + np.arange(round(seconds * rate)) // 10) % 30_000 / 32_768).astype(np.float32)


def encoded(samples, rate=RATE, suffix="wav"):
    file = io.BytesIO()
    soundfile.write(file, (samples * 32_768).astype(np.int16), rate, format=suffix)
    return file.getvalue()


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def rows_of(name, size, suffix="wav", **fields):
    return [
        {"audio_filepath": f"{name}{k}.{suffix}", "duration": 1 + k % 8 / 4, "text": f"{name} {k}", **fields}
        for k in range(size)
    ]


def manifest(name, size, rate=RATE, **fields):
    """In a folder of its own, with its audio beside it."""
    path = write_rows(f"{name}/manifest.json", rows := rows_of(name, size, **fields))
    for number, row in enumerate(rows):
        Path(name, row["audio_filepath"]).write_bytes(encoded(signal(number, row["duration"], rate), rate))
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def tarred(name, size, shards=3, **fields):
    """The entry for its sharded manifests. `NAME/all.json` lists every shard."""
    rows = [row | {"shard_id": k % shards} for k, row in enumerate(rows_of(name, size, "flac", **fields))]
    write_rows(f"{name}/all.json", rows)
    audio = [(row["audio_filepath"], encoded(signal(k, row["duration"]), suffix="flac")) for k, row in enumerate(rows)]
    for shard in range(shards):
        write_rows(f"{name}/sharded_manifests/manifest_{shard}.json", rows[shard::shards])
        write_tar(f"{name}/audio_{shard}.tar", dict(audio[shard::shards][::-1]))
    return {
        "type": "nemo_tarred",
        "manifest_filepath": f"{name}/sharded_manifests/manifest__OP_0..{shards - 1}_CL_.json",
        "tarred_audio_filepaths": f"{name}/audio_{{0..{shards - 1}}}.tar",
    }


def call(rows, in_tar=False):
    """The entry for rows of one second from one file, whose three channels have the levels 0, 2 and 4."""
    sound = encoded(np.stack([signal(level, 2) for level in (0, 2, 4)], 1))
    write_rows("call.json", [{"audio_filepath": "call.wav", "duration": 1.0, **row} for row in rows])
    if not in_tar:
        Path("call.wav").write_bytes(sound)
        return {"type": "nemo", "manifest_filepath": "call.json"}
    write_tar("audio_0.tar", {"call.wav": sound})
    return {"type": "nemo_tarred", "manifest_filepath": "call.json", "tarred_audio_filepaths": "audio_0.tar"}


def entry(name, size, **options):
    return {"type": "nemo", "manifest_filepath": manifest(name, size), **options}


def input_cfg(content, path="input_cfg.yaml"):
    Path(path).write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
    return path


def heard(loader):
    """Each cut's audio by its text, from default batches."""
    rows = (each for batch in loader for each in zip(batch["text"], batch["audio"], batch["audio_lens"], strict=True))
    return {text: audio[:length].numpy() for text, audio, length in rows}


def is_own_audio(found):
    numbers = {text: int(text.split()[1]) for text in found}
    return all(np.array_equal(found[text], signal(k, 1 + k % 8 / 4)) for text, k in numbers.items())
