"""Real encoded audio, and comparing a call with the cache off, empty and full."""

import enum
import functools
import io
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import soundfile
import torch

from lightning_dataperf import DecodeCache

RATE, FRAMES = 48000, 12000
FORMATS = {"wav": ("WAV", None), "flac": ("FLAC", None), "mp3": ("MP3", None), "opus": ("OGG", "OPUS")}


def encoded(suffix="flac", channels=1, frames=FRAMES, seed=0):
    file, samples = io.BytesIO(), np.random.default_rng(seed).uniform(-0.3, 0.3, (frames, channels))
    soundfile.write(file, samples, RATE, FORMATS[suffix][1], format=FORMATS[suffix][0])
    return file.getvalue()


@functools.cache
def files():
    found = {f"{channels}.{suffix}": encoded(suffix, channels) for suffix in FORMATS for channels in (1, 2)}
    found |= {f"cut.{suffix}": found[f"1.{suffix}"][: len(found[f"1.{suffix}"]) * 2 // 3] for suffix in FORMATS}
    return found | {"empty.wav": encoded("wav", frames=0), "text.flac": b"no audio", "flac.raw": found["1.flac"]}


def write(name="a.flac", **options):
    Path(name).write_bytes(encoded(name.rpartition(".")[2], **options))
    return str(Path(name).resolve())


def described(value, strides=True):
    """All that a caller can see of a result. It then overwrites the arrays, which must reach no other caller."""
    arrays = []

    def describe(part):
        if isinstance(part, (np.ndarray, torch.Tensor)):
            array = part if isinstance(part, np.ndarray) else part.as_subclass(torch.Tensor).numpy()
            arrays.append(array)
            layout = array.strides if strides and array.size else None
            return type(part), array.dtype, array.shape, layout, array.tobytes(), describe(getattr(part, "__dict__", 0))
        if isinstance(part, (dict, list, tuple)):
            return type(part), [describe(each) for each in (part.items() if isinstance(part, dict) else part)]
        return type(part), part.name if isinstance(part, enum.Enum) else repr(part)

    seen = describe(value)
    for array in arrays:
        if array.flags.writeable:
            array[...] = 0
    return seen


def outcome(call, capfd=None, describe=described):
    """Its result or its error, its warnings, and what it printed."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = describe(call())
        except Exception as error:
            result = type(error), re.sub("0x[0-9a-f]+", "", f"{error} {error.__cause__}")
    # A ResourceWarning comes from whatever garbage happens to be collected.
    unrelated = (ImportWarning, ResourceWarning)
    messages = [(each.category, str(each.message)) for each in warned if each.category not in unrelated]
    return result, messages, capfd and capfd.readouterr().err


def assert_same_off_empty_and_full(calls, capfd=None, describe=described):
    """Returns the cache's hits."""
    expected = [outcome(call, capfd, describe) for call in calls]
    with tempfile.TemporaryDirectory() as folder, DecodeCache(folder) as cache:
        if capfd:
            capfd.readouterr()
        seen = [outcome(call, capfd, describe) for call in calls * 2]
    if capfd:
        capfd.readouterr()
    assert seen == expected * 2
    return cache.stats().hits
