"""What decoding on a GPU does differently, as far as a CPU can show it."""

import threading

import av
import numpy as np
import pytest
from nvidia.dali import fn

from lightning_dataperf.video.loading import colour, decoding, pipelines
from lightning_dataperf.video.loading.memory import HostMemory
from tests.video.support import clips, module, plain, videos, write


@pytest.mark.parametrize("tag", [1, 9], ids=["BT.709", "BT.2020"])
def test_a_tagged_video_has_one_matrix_whoever_decodes_it(tag, monkeypatch):
    """A VP9 file stands in for H.264 on a GPU: DALI decodes it as BT.601, and PyAV alone follows its tag."""

    def frames():
        return next(iter(module([path]).train_dataloader()))["frames"][0].numpy().astype(int)

    def as_on_a_gpu(pool, *arguments, inner=decoding.DecoderPool.__init__):
        inner(pool, *arguments)
        pool._codecs = decoding.DALI_ON_GPU

    path = write("a.webm", 4, colorspace=tag, bit_rate=5_000_000)
    with av.open(path) as container:
        as_bt601 = np.stack([each.to_ndarray(format="rgb24", src_colorspace="ITU601") for each in container.decode()])
    by_its_tag = frames()
    monkeypatch.setattr(decoding.DecoderPool, "__init__", as_on_a_gpu)
    by_dali = frames()
    monkeypatch.setattr(decoding.DecoderPool, "_with_dali", lambda *arguments: False)
    assert np.array_equal(frames(), by_dali)
    inside = (
        slice(None),
        slice(3, None, 8),
        slice(3, None, 8),
    )  # Of each block of colour. Their edges are interpolated.
    assert np.median(abs(by_dali - by_its_tag)[inside]) <= 2 < 4 <= np.median(abs(as_bt601 - by_its_tag)[inside])


def test_bt601_and_no_tag_need_no_correction_and_grey_stays_grey():
    assert [colour.correction(tag) for tag in (2, 5, 6)] == [None] * 3
    assert np.reshape(colour.correction(1), (3, 3)).sum(1) == pytest.approx(1)


def test_mjpeg_is_not_given_to_dali_on_a_gpu(monkeypatch):
    given = []
    monkeypatch.setattr(
        pipelines,
        "for_clips",
        lambda *kind, inner=pipelines.for_clips: given.append(kind[0]) or inner(*kind[:-1], None),
    )
    monkeypatch.setattr(HostMemory, "gpu", 0)
    path = write("a.mkv", 4, "mjpeg")
    (batch,) = module([path]).train_dataloader()
    assert np.array_equal(batch["frames"][0], plain(path)) and given == [False]


def test_the_transform_runs_on_our_own_stream(monkeypatch):
    aside, seen = threading.local(), []

    def run_synchronised(memory, work):
        aside.now = True
        try:
            return work()
        finally:
            aside.now = False

    def run(pipeline, inner=pipelines.DaliPipeline.run, **inputs):
        if "frames" in inputs:
            seen.append(getattr(aside, "now", False))
        return inner(pipeline, **inputs)

    monkeypatch.setattr(HostMemory, "run_synchronised", run_synchronised)
    monkeypatch.setattr(pipelines.DaliPipeline, "run", run)
    assert len(clips(module(videos(32), transform=fn.flip).train_dataloader())) == 2 and seen == [True, True]
