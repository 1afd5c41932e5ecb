"""`soundfile.read`, and through it what all the audio adapters share."""

import functools
import io
import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from soundfile import read
from torch.utils.data import DataLoader

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders import calls, keys, sources
from tests.decoding import recordings
from tests.decoding.recordings import FRAMES, assert_same_off_empty_and_full, files, write
from tests.decoding.support import counts, entries

pytestmark = pytest.mark.usefixtures("everything_pays", "no_garbage")
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "dtype": st.sampled_from(["float32", "int16", np.float32, np.dtype("int32"), "uint8"]),
        "always_2d": st.booleans(),
        "start": st.sampled_from([0, 100, 101, np.int64(5000), -300, 2 * FRAMES, 0.5]),
        "frames": st.sampled_from([-1, 0, 1000, 1001, 2 * FRAMES]),
        "fill_value": st.sampled_from([None, 0, 0.5]),
    },
) | st.sampled_from([{"stop": 900}, {"stop": -1}, {"start": 9, "stop": 8}, {"stop": 9, "frames": 9}, {"unknown": 1}])


def through(how, path, options):
    if how in (str, Path, os.fsencode):
        return read(how(path), **options)
    with open(path, "rb") if how is open else io.BytesIO(Path(path).read_bytes()) as file:
        return read(file, **options), file.tell(), file.closed


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(files())),
    st.lists(st.tuples(st.sampled_from([str, Path, os.fsencode, open, io.BytesIO]), OPTIONS), min_size=1, max_size=3),
)
def test_any_calls_on_any_file(capfd, name, arguments):
    Path(name).write_bytes(files()[name])
    assert_same_off_empty_and_full([functools.partial(through, how, name, each) for how, each in arguments], capfd)


@pytest.mark.parametrize("how", [str, open, io.BytesIO])
def test_paths_and_file_objects_hit(how):
    assert assert_same_off_empty_and_full([functools.partial(through, how, write("a.mp3"), {})]) == 1


def test_an_array_to_read_into_is_filled_every_time():
    path, outputs = write(), np.zeros((2, FRAMES))
    with DecodeCache("cache"):
        assert all(np.shares_memory(read(path, out=row)[0], outputs) for row in outputs)
    assert (outputs == read(path)[0]).all()


def test_fixed_parts_hit_and_random_parts_do_not_fill_the_cache():
    path, starts = write(), np.random.default_rng(0).integers(0, FRAMES - 1500, 200)
    with DecodeCache("cache") as cache:
        for start in [*range(0, FRAMES, 1500)] * 2:
            read(path, 1500, start)
        assert counts(cache.stats()) == (8, 8)
        parts = [read(path, 1500, start)[0] for start in starts]
    assert all(np.array_equal(part, read(path, 1500, start)[0]) for part, start in zip(parts, starts, strict=True))
    assert len(entries()) * 1500 <= 2 * FRAMES


def test_a_random_fill_value_does_not_fill_the_cache():
    path, fills = write(), [*np.random.default_rng(0).random(20).tolist()] * 2
    with DecodeCache("cache") as cache:
        assert [read(path, FRAMES + 1, fill_value=fill)[0][-1] for fill in fills] == fills
    assert counts(cache.stats()) == (1, 39) and len(entries()) == 1


def set_clock(monkeypatch, path, seconds_after_its_change):
    now = os.stat(path).st_ctime_ns + round(seconds_after_its_change * 1e9)
    monkeypatch.setattr(sources, "time", SimpleNamespace(time_ns=lambda: now, monotonic=time.monotonic))


def test_a_long_recording_is_hashed_once_for_all_processes_and_again_when_it_changes(monkeypatch):
    path, hashed, stock = write("a.wav", frames=sources.LONG_BYTES // 2), [], keys.of_descriptor
    monkeypatch.setattr(keys, "of_descriptor", lambda *arguments: hashed.append(1) or stock(*arguments))
    set_clock(monkeypatch, path, 10)
    for _ in range(2):
        sources._known.clear()  # As in a new process.
        with DecodeCache("cache") as cache:
            old = [read(path, 100, start)[0] for start in (0, 100, 200)]
    assert len(hashed) == 1 and counts(cache.stats()) == (3, 0)
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        write("a.wav", frames=sources.LONG_BYTES // 2, seed=1)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with DecodeCache("cache"):
        new = read(path, 100)[0]
    assert np.array_equal(new, read(path, 100)[0]) and not np.array_equal(new, old[0])


def test_a_long_recording_that_is_rewritten_within_one_tick_is_not_stale(monkeypatch):
    path = write("a.wav", frames=sources.LONG_BYTES // 2)
    monkeypatch.setattr(sources, "_identity", lambda status: ("a clock that has not ticked",))
    with DecodeCache("cache"):
        set_clock(monkeypatch, path, 0.001)
        read(path, 100)
        set_clock(monkeypatch, write("a.wav", frames=sources.LONG_BYTES // 2, seed=1), 0.001)
        new = read(path, 100)[0]
    assert np.array_equal(new, read(path, 100)[0])


@pytest.mark.parametrize("action", ["ignore", "default"])
@pytest.mark.parametrize(
    "warn", [lambda: warnings.warn("odd", stacklevel=1), lambda: np.ones(1) / 0], ids=["Python", "C"]
)
def test_a_call_that_warns_is_not_stored_even_if_the_warning_is_hidden(action, warn):
    with warnings.catch_warnings(record=True) as warned, DecodeCache("cache"):
        warnings.simplefilter(action)
        filters, function = list(warnings.filters), warnings.warn
        calls.cached("warns", (), [sources.of_bytes(b"a")], warn)
        assert (warnings.filters, warnings.warn) == (filters, function)
    assert not entries() and [each.filename for each in warned] == [__file__] * (action == "default")


def test_a_warning_that_python_shows_only_once_keeps_each_such_call_out():
    with warnings.catch_warnings(record=True) as warned, DecodeCache("cache"):
        warnings.simplefilter("default")
        for data in (b"a", b"b"):
            calls.cached("warns", (), [sources.of_bytes(data)], lambda: warnings.warn("odd", stacklevel=1))
    assert not entries() and len(warned) == 1


class Clips(list):
    def __getitem__(self, index):
        return soundfile.read(super().__getitem__(index), dtype="float32")


@pytest.mark.forks
def test_workers_fill_it_and_the_next_epoch_hits():
    loader = DataLoader(Clips(write(f"{seed}.opus", seed=seed) for seed in range(4)), 2, num_workers=2)
    expected = recordings.described(list(loader))
    with DecodeCache("cache") as cache:
        assert [recordings.described(list(loader)) for _ in range(2)] == [expected] * 2
    assert counts(cache.stats()) == (4, 4) and not hasattr(read, "__wrapped__")
