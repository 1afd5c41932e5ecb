"""`DecodeCache` beneath librosa, torchcodec and Hugging Face's `Audio`."""

import functools
import io
import os
from pathlib import Path

import datasets
import lhotse
import librosa
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchcodec import decoders

from lightning_dataperf import DecodeCache
from tests.decoding import recordings, support
from tests.decoding.recordings import assert_same_off_empty_and_full, described, write
from tests.decoding.support import counts, entries
from tests.decoding.test_same_as_pillow import files as pictures
from tests.libraries.isolation import apart

pytestmark = pytest.mark.usefixtures("everything_pays")
any_examples = settings(max_examples=50, suppress_health_check=list(HealthCheck))
recording_names = st.sampled_from(sorted(recordings.files()))


def load(name, in_memory, options):
    file = io.BytesIO(Path(name).read_bytes()) if in_memory else name
    return librosa.load(file, **options), in_memory and file.tell()


LOAD_OPTIONS = {
    "sr": st.sampled_from([None, 16000, 16000.0, np.int64(8000), 15000, 15001, -1]),
    "mono": st.booleans(),
    "offset": st.sampled_from([0, 0.1, 0.101, 9.0]),
    "duration": st.sampled_from([None, 0.05, 0]),
    "dtype": st.sampled_from([np.float64, np.int16]),
    "res_type": st.sampled_from(["soxr_lq", "polyphase"]),
}


@apart
@any_examples
@given(
    recording_names.filter(lambda name: name != "text.flac"),  # For that, librosa would start FFmpeg each time.
    st.lists(st.tuples(st.booleans(), st.fixed_dictionaries({}, optional=LOAD_OPTIONS)), min_size=1, max_size=3),
)
def test_any_loads_by_librosa(name, arguments):
    Path(name).write_bytes(recordings.files()[name])
    load(write(), False, {})  # Its first call imports modules, which warn.
    assert_same_off_empty_and_full([functools.partial(load, name, *each) for each in arguments])


READS = {
    "all": lambda decoder: decoder.get_all_samples(),
    "nothing": lambda decoder: decoder.get_samples_played_in_range(0, 0),
    "part": lambda decoder: decoder.get_samples_played_in_range(0.1, stop_seconds=0.2),
    "backwards": lambda decoder: decoder.get_samples_played_in_range(0.2, 0.1),
}


def read(name, how, options, reads):
    decoder = decoders.AudioDecoder(Path(name).read_bytes() if how is bytes else how(name), **options)
    return [recordings.outcome(lambda each=each: vars(READS[each](decoder))) for each in reads]


@apart
@any_examples
@given(
    recording_names,
    st.lists(
        st.tuples(
            st.sampled_from([str, Path, bytes]),
            st.sampled_from([{}, {"sample_rate": 16000}, {"num_channels": 1}, {"stream_index": 3}]),
            st.lists(st.sampled_from(["all", "all", *READS]), min_size=1, max_size=4),
        ),
        min_size=1,
        max_size=2,
    ),
)
def test_any_reads_by_torchcodecs_audio_decoder(name, arguments):
    Path(name).write_bytes(recordings.files()[name])
    assert_same_off_empty_and_full([functools.partial(read, name, *each) for each in arguments], describe=list)


@apart
def test_a_file_that_is_replaced_under_an_open_audio_decoder_is_not_mixed_up():
    first, second = write("a.flac"), write("b.flac", seed=1)
    expected = [decoders.AudioDecoder(path).get_all_samples().data for path in (first, second)]
    with DecodeCache("cache"):
        decoder = decoders.AudioDecoder(first)
        os.replace(second, first)
        assert decoder.get_all_samples().data.equal(expected[0])
        assert decoders.AudioDecoder(first).get_all_samples().data.equal(expected[1])


@apart
@any_examples
@given(
    st.sampled_from(sorted(pictures())),
    st.lists(
        st.tuples(
            st.sampled_from(["decode_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp"]),
            st.sampled_from(["RGB", "GRAY", "UNCHANGED", "RGB_ALPHA"]),
            st.sampled_from([torch.uint8, torch.uint16, "auto"]),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_pictures_by_torchcodec(name, arguments):
    Path("picture").write_bytes(pictures()[name])
    assert_same_off_empty_and_full(
        [
            functools.partial(getattr(decoders, function), "picture", mode=mode, output_dtype=dtype)
            for function, mode, dtype in arguments
        ]
    )


@apart
def test_what_lhotse_reads_through_another_library_is_left_to_that_librarys_adapter():
    recording = lhotse.Recording.from_file(write()).resample(16000)
    with lhotse.audio_backend("TorchcodecBackend"):
        expected = recording.load_audio()
        with DecodeCache("cache") as cache:
            assert all(np.array_equal(recording.load_audio(), expected) for _ in range(4))
    (entry,) = entries()
    assert cache.stats().hits == 1 and entry.stat().st_size > 4 * recordings.FRAMES


class Loaded:
    def __init__(self, paths, function):
        self.paths, self.function = paths, function

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.function(self.paths[index])


def clips():
    return [write(f"{seed}.mp3", seed=seed) for seed in range(4)]


def hugging_face():
    table = datasets.Dataset.from_dict({"audio": [{"bytes": Path(path).read_bytes()} for path in clips()]})
    table = table.cast_column("audio", datasets.Audio(sampling_rate=16000))
    return Loaded(table, lambda row: (row["audio"]["array"], row["audio"]["sampling_rate"]))


JOBS = {
    "librosa": lambda: Loaded(clips(), functools.partial(librosa.load, sr=16000)),
    "Hugging Face": hugging_face,
    "torchcodec": lambda: Loaded(support.write(4), decoders.decode_image),
}


def run_with_workers(job):
    torch.set_num_threads(1)
    loader = DataLoader(dataset := JOBS[job](), 2, num_workers=2, multiprocessing_context="fork")
    dataset[0]  # Imports, which write files, and so would keep a worker's first sample out.
    expected = described(list(loader))
    with DecodeCache("cache") as cache:
        same = [described(list(loader)) == expected for _ in range(2)]
    return same, counts(cache.stats()), len(entries())


@pytest.mark.parametrize("job", JOBS)
def test_workers_store_each_file_once_and_the_next_epoch_hits(job, shared):
    assert shared.once(f"{job} with workers", run_with_workers, job) == ([True, True], (4, 4), 4)
