"""lhotse's `load_audio`, alone and beneath `WeightedLangDataModule`."""

import functools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lhotse import AudioSource, CutSet, Fbank, Recording, SupervisionSegment
from lhotse.audio.backend import CompositeAudioBackend, LibsndfileBackend, audio_backend
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, PerturbSpeed

from lightning_dataperf import DecodeCache, WeightedLangDataModule
from tests import support
from tests.decoding.recordings import FRAMES, RATE, assert_same_off_empty_and_full, described, files, write
from tests.decoding.support import counts, entries

pytestmark = pytest.mark.usefixtures("everything_pays", "no_garbage")
STEPS = {
    "16 kHz": lambda recording: recording.resample(16000),
    "8 kHz": lambda recording: recording.resample(8000),
    "faster": lambda recording: recording.perturb_speed(1.1),
    "louder": lambda recording: recording.perturb_volume(2.0),
    "as dicts": lambda recording: Recording.from_dict(recording.to_dict()),
}
PARTS = [{}, {"offset": 0.05, "duration": 0.1}, {"offset": 0.051, "duration": 0.1}, {"offset": 0.1}, {"duration": 9}]


def recording_of(name, layout):
    channels = [0, 1] if name.startswith("2") else [0]
    content = Path(name).read_bytes() if layout == "memory" else name
    sources = [AudioSource("memory" if layout == "memory" else "file", channels, content)]
    sources += [AudioSource("file", [len(channels)], "other.flac")] * (layout == "two files")
    return Recording("id", sources, RATE, FRAMES, FRAMES / RATE)


def load(name, layout, steps, channels, part):
    recording = functools.reduce(lambda made, step: STEPS[step](made), steps, recording_of(name, layout))
    return recording.load_audio(channels, **part)


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(files())),
    st.lists(
        st.tuples(
            st.sampled_from(["file", "file", "memory", "two files"]),
            st.lists(st.sampled_from(sorted(STEPS)), max_size=3),
            st.sampled_from([None, 0, 1, [0, 1], []]),
            st.sampled_from(PARTS),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_loads_of_any_file(capfd, name, arguments):
    Path(name).write_bytes(files()[name])
    Path("other.flac").write_bytes(files()["1.flac"])
    calls = [functools.partial(load, name, *each) for each in arguments]
    with audio_backend(CompositeAudioBackend([LibsndfileBackend()])):  # The others would start FFmpeg on bad files.
        # Resampled channels lie end to end, where SciPy leaves a gap between them.
        assert_same_off_empty_and_full(calls, capfd, functools.partial(described, strides=False))


def test_only_the_resampled_audio_is_stored_whatever_the_later_speed():
    recording = Recording.from_file(write()).resample(16000)
    speeds = [recording.perturb_speed(speed / 100) for speed in range(90, 111, 4)]
    expected = [each.load_audio() for each in speeds]
    with DecodeCache("cache") as cache:
        assert all(np.array_equal(each.load_audio(), wanted) for each, wanted in zip(speeds, expected, strict=True))
    (entry,) = entries()
    assert counts(cache.stats()) == (5, 1) and entry.stat().st_size < 4 * FRAMES / 3 + 1000


def test_random_rates_do_not_fill_the_cache():
    recording = Recording.from_file(write())
    rates = [recording.resample(rate) for rate in range(14400, 16000, 200)]
    expected = [each.load_audio() for each in rates]
    with DecodeCache("cache"):
        assert all(np.array_equal(each.load_audio(), wanted) for each, wanted in zip(rates, expected, strict=True))
    assert len(entries()) == 1


def test_a_backend_of_the_users_is_asked_every_time():
    class Counting(LibsndfileBackend):
        def read_audio(self, *arguments, **options):
            asked.append(1)
            return super().read_audio(*arguments, **options)

    recording, asked = Recording.from_file(write()), []
    with DecodeCache("cache"):
        recording.load_audio()
        with audio_backend(Counting()):
            recording.load_audio(), recording.load_audio()
    assert len(asked) == 2


@pytest.mark.forks
def test_the_speech_datamodule_gives_the_same_batches_and_a_second_run_decodes_nothing():
    cuts = [Recording.from_file(write(f"{seed}.mp3", seed=seed)).to_cut() for seed in range(6)]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a", language="en")]
    CutSet.from_cuts(cuts).to_file("cuts.jsonl")

    def run():
        support.seed()
        dataset = K2SpeechRecognitionDataset(
            cut_transforms=[PerturbSpeed([0.9, 1.1], p=0.5)], input_strategy=OnTheFlyFeatures(Fbank())
        )
        module = WeightedLangDataModule(
            "cuts.jsonl", dataset=dataset, max_duration=1, sampling_rate=16000, num_workers=2
        )
        support.trainer(max_epochs=1).fit(model := support.Recorder(), datamodule=module)
        return described([batch["inputs"] for batch in model.batches])

    expected = run()
    for _ in range(2):
        with DecodeCache("cache") as cache:
            assert run() == expected
    assert cache.stats().hits >= 6 == len(entries())
