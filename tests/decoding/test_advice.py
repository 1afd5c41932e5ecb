"""A wait in a decoder that the cache covers is traced to that decoder, and the advice is the cache."""

import io
import threading
from dataclasses import replace

import pytest
from PIL import Image

from lightning_dataperf import DecodeCache
from lightning_dataperf.measure.records import DecodeCacheStats, Phase, Site, Startup
from lightning_dataperf.measure.sampling import activity, covered, source
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.schema import Report
from tests.decoding.support import encoded, picture
from tests.report.runs import recorded


def stack_at_a_read(data):
    """As a sampler would see it while the pixels load."""
    stacks = []

    class File(io.BytesIO):
        def read(self, size=-1):
            stacks.append(source.stack_of(threading.get_ident()))
            return super().read(size)

    image = Image.open(File(data))
    stacks.clear()
    image.convert("RGB")
    start = next(number for number, frame in enumerate(stacks[-1]) if frame.function == "stack_at_a_read")
    return [frame for frame in stacks[-1][start:] if frame.function not in ("read", "stack_of", "of")]


@pytest.mark.usefixtures("everything_pays")
def test_the_caches_wrappers_are_left_out_of_a_stack():
    data = encoded(picture(0))
    stock = activity.loading(stack_at_a_read(data))
    with DecodeCache("cache"):
        cached = activity.loading(stack := stack_at_a_read(data))
    assert (
        (stock.stage, stock.location.decoder)
        == ("decode", "PIL.ImageFile.load")
        == (cached.stage, cached.location.decoder)
    )
    assert cached.location.where == stock.location.where
    assert not [frame for frame in stack if frame.module.startswith("lightning_dataperf.cache")]


def first_finding(**changes):
    report = recorded("40 PNGs")
    profile = report.profiles["train"]
    sites = [replace(site, decoder="PIL.ImageFile.load") if site.stage == "decode" else site for site in profile.sites]
    return findings(replace(report, profiles={"train": replace(profile, sites=sites)}, **changes))[0]


def test_the_cache_comes_first_with_its_size_and_gain():
    first = first_finding(by_command=True)
    assert first.advice.startswith("Run with `dataperf run --cache`.") and first.speedup > 2
    assert f"up to {40 * 1280 * 720 * 4 / 2**20:.0f} MB" in first.advice
    assert "`DecodeCache()`" in first_finding().advice


@pytest.mark.parametrize(
    ("stats", "words"),
    [
        (DecodeCacheStats(0, 40, 10**8), "still filling"),
        (DecodeCacheStats(4, 36, 10**8, full=True), "Raise the decode cache's `max_bytes`"),
        (DecodeCacheStats(0, 40), "served 0% of 40 reads"),
    ],
)
def test_with_the_cache_on_it_is_not_recommended_again(stats, words):
    first = first_finding(decode_cache=stats)
    assert words in f"{first.detail} {first.advice}" and "DecodeCache" not in first.advice


def test_yolos_preload():
    site = Site("decode", "ultralytics/data/base.py:335 cache_images", "cv2.imdecode", cpu_s=60, decoder="cv2.imdecode")
    (finding,) = findings(Report(startup=Startup(64, {"dataset": 64}, {"dataset": Phase(60, 0, [site])})))
    assert "cache_images, in cv2.imdecode" in finding.message
    assert "Add `DecodeCache()`" in finding.advice


@pytest.mark.parametrize(
    ("module", "function", "call", "expected"),
    [
        ("soundfile", "read", "sf.read(path, dtype='float32')", True),
        ("soundfile", "read", "sf.read(path, start=first, frames=16000)", False),
        ("librosa.core.audio", "load", "librosa.load(path, sr=16000)", True),
        ("librosa.core.audio", "load", "librosa.load(path, offset=at)", False),
        ("lhotse.audio.source", "load_audio", "source.load_audio(offset=offset)", True),
        ("torchcodec.decoders._audio_decoder", "get_samples_played_in_range", "", False),
        ("PIL.TiffImagePlugin", "load", "", True),
    ],
)
def test_a_decoder_is_covered_unless_it_may_read_a_random_part(module, function, call, expected):
    assert bool(covered.decoder(module, function, call)) == expected
