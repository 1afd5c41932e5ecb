"""Videos whose size, pixel format or parameters change part of the way through."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from lightning_dataperf.video.input import bitstream
from lightning_dataperf.video.input.probe import video_stream
from lightning_dataperf.video.loading import packets as packet_reading
from tests.video.support import QUICK, decode_with_dali, module, picture, plain, write

PART = 12
CHANGES = {
    "shrinks": {"height": 48, "width": 64},
    "grows": {"height": 96, "width": 128},
    "format": {"pix_fmt": "yuv444p"},
    "depth": {"pix_fmt": "yuv420p10le"},
    "range": {"color_range": 2},
    "matrix": {"colorspace": 1},
    "entropy coding": {"options": {"x264-params": "cabac=0:ref=1"}},
}
CASES = [
    *(("libvpx-vp9", "a.webm", change) for change in ("shrinks", "grows", "format", "range")),
    *(("libx264", "a.mp4", change) for change in CHANGES),
    *((codec, name, "shrinks") for codec, name in [("libvpx", "a.webm"), ("libx264", "a.ts"), ("libx264", "a.mkv")]),
    *((codec, "a.mp4", "shrinks") for codec in ("libvpx-vp9", "libx265", "mpeg4", "libsvtav1")),
    ("libx265", "a.mp4", "matrix"),
    ("mjpeg", "a.avi", "shrinks"),
]


def write_parts(path, codec, changes, headers="every keyframe"):
    """The encoder starts again for each part. Returns the frames, as a fresh decoder gives them for each part."""
    frames, pixels = [], "yuvj420p" if codec == "mjpeg" else "yuv420p"
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, height=64, width=96, pix_fmt=pixels, options=QUICK.get(codec, {}))
        for part, change in enumerate(changes):
            encoder = av.CodecContext.create(codec, "w")
            settings = {"height": 64, "width": 96, "pix_fmt": pixels, "gop_size": 4, "bit_rate": 500_000} | change
            if codec == "libsvtav1":
                settings |= {"height": settings["height"] + 16 * bool(change), "bit_rate": 0}
            settings["options"] = QUICK.get(codec, {"preset": "12"}) | change.get("options", {})
            for name, value in {"time_base": Fraction(1, 25), "thread_count": 1, **settings}.items():
                setattr(encoder, name, value)
            packets = []
            for number in range(part * PART, (part + 1) * PART):
                frame = av.VideoFrame.from_ndarray(picture(number, (encoder.height, encoder.width), 0))
                frame.pts = number
                packets += encoder.encode(frame)
            packets += encoder.encode()
            decoder = av.CodecContext.create("libdav1d" if codec == "libsvtav1" else encoder.codec.canonical_name, "r")
            frames += [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
            for packet in packets if headers == "every keyframe" else with_one_header(packets, headers):
                packet.stream = stream
                container.mux(packet)
    return frames


def with_one_header(packets, where):
    """H.264 whose SPS and PPS come once: in its first packet, or as a new codec header of the container."""
    for place, packet in enumerate(packets):
        units = [b"\0\0\1" + unit for unit in bytes(packet).split(b"\0\0\1")[1:]]
        sets, rest = (b"".join(unit for unit in units if (unit[3] & 31 in (7, 8)) == kept) for kept in (True, False))
        copy = av.Packet(sets + rest if where == "first packet" and not place else rest)
        copy.pts, copy.dts, copy.time_base, copy.is_keyframe = (
            packet.pts,
            packet.dts,
            packet.time_base,
            packet.is_keyframe,
        )
        if where == "container" and not place:
            header = av.packet.PacketSideData(av.packet.packet_sidedata_type_from_literal("new_extradata"), len(sets))
            header.update(sets)
            copy.set_sidedata(header)
        yield copy


def check(path, frames, codec):
    how = (
        {"interpolation": 0x2 | 0x2000 | 0x40000, "src_colorspace": "ITU601"}
        if "vpx" in codec or codec == "mjpeg"
        else {}
    )
    pictures = (
        torch.tensor(frame.to_ndarray(format="rgb24", **how)).permute(2, 0, 1)[None].float() for frame in frames
    )
    expected = torch.cat(
        [torch.nn.functional.interpolate(each, (32, 32), mode="bilinear", antialias=True) for each in pictures]
    )
    seen = set()
    for options in ({"sampling": "random", "step": 1}, {"sampling": "uniform", "clips_per_video": 6}):
        for batch in module([path], size=(32, 32), **options).train_dataloader():
            difference = batch["frames"].permute(0, 1, 4, 2, 3) - expected[batch["frame_nums"]]
            assert difference.abs().mean((2, 3, 4)).max() < 1, batch["frame_nums"]
            seen.update(batch["frame_nums"].flatten().tolist())
    assert seen == set(range(len(frames)))


@pytest.mark.parametrize(("codec", "name", "change"), CASES)
def test_every_frame_is_right(codec, name, change, monkeypatch):
    frames = write_parts(name, codec, [{}, CHANGES[change], {}])
    check(name, frames, codec)
    if "vpx" in codec:
        decode_with_dali(monkeypatch)
        check(name, frames, codec)


@pytest.mark.parametrize("change", ["shrinks", "entropy coding"])
@pytest.mark.parametrize(
    ("name", "headers"),
    [("a.mp4", "first packet"), ("a.mkv", "first packet"), ("a.mp4", "container"), ("a.flv", "container")],
)
def test_new_parameters_that_later_keyframes_do_not_repeat(name, headers, change):
    check(name, write_parts(name, "libx264", [{}, CHANGES[change], {}], headers), "libx264")


def test_a_seek_that_lands_early_keeps_the_new_header_that_it_passes(monkeypatch):
    monkeypatch.setattr(packet_reading, "_SEEK_BACK_S", (0.2,))
    check("a.mp4", write_parts("a.mp4", "libx264", [{}, CHANGES["entropy coding"]], "container"), "libx264")


def groups_for_dali(path, size):
    with open(path, "rb") as file, video_stream(file) as stream:
        packets = [packet for packet in stream.container.demux(stream) if packet.size]
        return [bitstream.match_header(packets[at : at + PART], stream.codec_context, size) for at in (0, PART)]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "libsvtav1", "libvpx-vp9"])
def test_a_gpu_is_given_steady_packets_and_never_changed_ones(codec):
    assert groups_for_dali(write("steady.mp4", 2 * PART, codec, (64, 96), gop_size=4, bit_rate=0), (64, 96))[0]
    write_parts("a.mp4", codec, [{}, CHANGES["shrinks"]])
    assert not groups_for_dali("a.mp4", (64, 96))[1]


def test_with_no_size_every_frame_has_the_first_size():
    write_parts("a.webm", "libvpx-vp9", [{}, CHANGES["shrinks"]])
    frames = torch.cat([batch["frames"] for batch in module(["a.webm"], random_shuffle=False).train_dataloader()])
    write_parts("b.webm", "libvpx-vp9", [{}])
    assert frames.shape == (6, 4, 64, 96, 3) and np.array_equal(frames[:3].flatten(0, 1), plain("b.webm"))
