"""Every frame against a plain sequential decode."""

import io
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from nvidia.dali import fn, types

from lightning_dataperf.util.log import FallbackWarning
from lightning_dataperf.video.input.metadata import Access
from lightning_dataperf.video.input.probe import probe, video_stream
from lightning_dataperf.video.loading import packets, pipelines, pyav
from tests.video.support import clips, decode_with_dali, file_list, module, plain, remux, videos, write

UNEVEN = [number + number // 3 * 2 for number in range(40)]


def h264(name, params="", **more):
    return write(name, codec="libx264", options={"x264-params": params} if params else {}, **more)


KINDS = {
    "vp9 mp4": lambda: write("a.mp4"),
    "vp9 webm at 29.97": lambda: write("a.webm", rate=Fraction(30000, 1001)),
    "vp9 with lag": lambda: write("a.webm", options={"deadline": "good", "auto-alt-ref": "1", "lag-in-frames": "16"}),
    "vp9 of varying rate": lambda: write("a.mkv", times=UNEVEN),
    "vp9 4:4:4": lambda: write("a.webm", pix_fmt="yuv444p"),
    "h264 10 bits": lambda: h264("a.mp4", pix_fmt="yuv420p10le"),
    "vp9 full range": lambda: write("a.webm", color_range=2),
    "vp9 full range bt709": lambda: write("a.webm", color_range=2, colorspace=1),
    "vp9 of odd size": lambda: write("a.webm", size=(37, 51)),
    "vp8 webm": lambda: write("a.webm", codec="libvpx"),
    "mjpeg avi": lambda: write("a.avi", codec="mjpeg"),
    "mjpeg mov 4:2:2": lambda: write("a.mov", codec="mjpeg", pix_fmt="yuvj422p"),
    "h264 mp4": lambda: h264("a.mp4"),
    "h264 with sound": lambda: h264("a.mp4", sound=3, muxing={"movflags": "faststart"}),
    "h264 mkv": lambda: h264("a.mkv"),
    "h264 ts": lambda: h264("a.ts"),
    "h264 flv": lambda: h264("a.flv"),
    "h264 avi": lambda: h264("a.avi"),
    "h264 avi without b-frames": lambda: h264("a.avi", "bframes=0"),
    "h264 raw": lambda: h264("a.h264"),
    "h264 fragmented": lambda: h264("a.mp4", muxing={"movflags": "frag_keyframe+empty_moov"}),
    "h264 negative offsets": lambda: h264("a.mp4", muxing={"movflags": "negative_cts_offsets"}),
    "h264 open groups": lambda: h264("a.mp4", "open-gop=1:b-adapt=0"),
    "h264 intra refresh": lambda: h264("a.mp4", "intra-refresh=1:bframes=0"),
    "h264 interlaced": lambda: h264("a.ts", "interlaced=1"),
    "h264 of varying rate": lambda: h264("a.mp4", times=UNEVEN),
    "h264 trimmed": lambda: remux(h264("a.mp4"), "b.mp4", shift=15),
    "h264 late": lambda: remux(h264("a.mp4"), "b.mp4", shift=-15),
    "h264 begun mid-group": lambda: remux(h264("a.ts"), "b.ts", skip=4),
    "vp9 trimmed": lambda: remux(write("a.mp4"), "b.mp4", shift=13),
    "hevc mp4": lambda: write("a.mp4", codec="libx265"),
    "hevc tagged only in its packets": lambda: write("a.ts", codec="libx265", color_range=2, colorspace=1),
    "h264 tagged only in its packets": lambda: h264("a.ts", color_range=2, colorspace=1),
    "hevc mkv": lambda: write("a.mkv", codec="libx265"),
    "av1 mp4": lambda: write("a.mp4", codec="libsvtav1", size=(64, 64), options={"preset": "12"}),
    "mpeg4 avi": lambda: write("a.avi", codec="mpeg4"),
    "mpeg4 avi with b-frames": lambda: write("a.avi", codec="mpeg4", max_b_frames=2),
    "mpeg4 mp4 with b-frames": lambda: write("a.mp4", codec="mpeg4", max_b_frames=2),
    "mpeg2 program stream": lambda: write("a.mpg", codec="mpeg2video", max_b_frames=2),
    "ffv1 mkv": lambda: write("a.mkv", codec="ffv1"),
    "wmv": lambda: write("a.wmv", codec="wmv2"),
}


def check(path, expected, **options):
    length, stride, firsts = options.get("sequence_length", 4), options.get("stride", 1), []
    for batch in module([path], **options).train_dataloader():
        for frames, first in zip(batch["frames"].numpy(), batch["frame_num"].tolist(), strict=True):
            assert np.array_equal(frames, expected[first::stride][:length]), first
            firsts.append(first)
    return sorted(firsts)


@pytest.mark.parametrize("kind", KINDS)
def test_every_clip_of_every_kind_of_file(kind):
    path = KINDS[kind]()
    expected = plain(path)
    assert check(path, expected, step=1) == list(range(len(expected) - 3))
    assert check(path, expected, step=2, stride=3, random_shuffle=False) == list(range(0, len(expected) - 9, 2))


@pytest.mark.parametrize(
    "kind", ["h264 mp4", "h264 with sound", "h264 of varying rate", "hevc mp4", "h264 ts", "h264 mkv"]
)
def test_ordinary_files_are_never_decoded_from_their_start(kind, monkeypatch):
    path, read, by_time = KINDS[kind](), [], pyav.by_time
    monkeypatch.setattr(
        pyav, "by_time", lambda stream, some, *more: read.append(len(some)) or by_time(stream, some, *more)
    )
    check(path, plain(path), step=1, batch_size=1)
    assert len(read) == 37 and max(read) <= 24


@pytest.mark.parametrize("kind", ["vp9 mp4", "vp8 webm", "vp9 4:4:4", "vp9 full range", "vp9 trimmed", "vp9 with lag"])
def test_dali_decodes_what_it_can(kind, monkeypatch):
    decode_with_dali(monkeypatch)
    monkeypatch.delattr(pyav, "by_time")
    path = KINDS[kind]()
    assert check(path, plain(path))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith(("h264", "hevc", "av1", "mpeg4"))])
def test_what_a_gpu_would_be_given_holds_the_right_frames(kind):
    path = KINDS[kind]()
    video, expected, cuts = probe(path).video, plain(path), 0
    for first in range(0, video.frames - 3, 3) if video.access == Access.PACKETS else ():
        wanted = video.timeline().times[first : first + 4].tolist()
        with open(path, "rb") as file, video_stream(file) as stream:
            cut = packets.remuxed(stream, video, packets.needed(stream, video.timeline(), wanted), wanted)
        if cut is not None:
            with av.open(io.BytesIO(cut[0])) as container:
                frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
            assert np.array_equal(frames[cut[1]], expected[first : first + 4])
            cuts += 1
    assert cuts == 13 or kind not in ("h264 mp4", "h264 ts", "hevc mp4", "av1 mp4", "mpeg4 avi")


def test_vp8_packets_that_show_nothing_are_not_frames():
    with av.open(write("a.webm", codec="libvpx")) as old, av.open("hidden.webm", "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            if number % 10 == 4:  # Clears the flag that shows it, as in an alt-ref frame.
                packet.update(bytes([bytes(packet)[0] & ~0x10]) + bytes(packet)[1:])
            packet.stream = stream
            new.mux(packet)
    assert check("hidden.webm", plain("hidden.webm"), step=1) == list(range(33))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("codec", ["libvpx-vp9", "libx264"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_rotation(name, codec, degrees, mirrored, monkeypatch):
    decode_with_dali(monkeypatch)
    path = write(name, 8, codec, rotation=(degrees, mirrored))
    upright = np.rot90(plain(path), degrees // 90, (1, 2))
    assert check(path, upright[:, :, ::-1] if mirrored else upright) == [0, 4]


def test_mixed_sizes_codecs_and_rotations_in_one_batch():
    paths = [
        write("a.mp4", 4),
        write("b.mp4", 4, "libx264", (96, 128)),
        write("c.mp4", 4, size=(64, 48), rotation=(90,)),
    ]
    with pytest.raises(ValueError, match=r"differ in size: .*\.mp4 is .*96×128.*Pass `size"):
        module(paths).setup()
    (batch,) = module(paths, size=(24, 32), random_shuffle=False).train_dataloader()
    assert batch["frames"].shape == (3, 4, 24, 32, 3) and batch["frames"].dtype == torch.uint8
    for frames, whole in zip(
        batch["frames"], (plain(paths[0]), plain(paths[1]), np.rot90(plain(paths[2]), 1, (1, 2))), strict=True
    ):
        expected = torch.nn.functional.interpolate(
            torch.tensor(whole.copy()).permute(0, 3, 1, 2).float(), (24, 32), mode="bilinear", antialias=True
        )
        assert (frames.permute(0, 3, 1, 2) - expected).abs().mean() < 1


@pytest.mark.parametrize(("codec", "levels"), [("libvpx-vp9", 2), ("libx264", 0.5)])
def test_resizing_a_large_frame_stays_close_to_dalis_resize(codec, levels):
    path = write("a.mp4", 2, codec, (720, 1280), colorspace=1, bit_rate=9_000_000)
    ours, dalis = (
        next(iter(module([path], sequence_length=2, **how).train_dataloader()))["frames"].float()
        for how in ({"size": (224, 224)}, {"transform": lambda frames: fn.resize(frames, size=(224, 224))})
    )
    assert (ours - dalis).abs().mean() < levels


def augment(frames):
    mirror = fn.random.coin_flip()
    return fn.crop_mirror_normalize(
        frames,
        crop=(8, 8),
        crop_pos_x=fn.random.uniform(range=(0, 1)),
        mirror=mirror,
        dtype=types.FLOAT,
        output_layout="CFHW",
    )


def test_transform_may_change_type_and_layout_and_even_out_sizes():
    paths = [write("a.mp4", 4), write("b.mp4", 4, size=(96, 128))]
    (batch,) = module(paths, transform=f"{__name__}.augment").train_dataloader()
    assert batch["frames"].shape == (2, 3, 4, 8, 8) and batch["frames"].dtype == torch.float32
    (batch,) = module(paths[:1], transform=fn.flip).train_dataloader()
    assert np.array_equal(batch["frames"][0], plain(paths[0])[:, :, ::-1])
    with pytest.raises(ValueError, match=r"After `transform`.*Pass `size`"):
        clips(module(paths, transform=fn.flip).train_dataloader())
    with pytest.raises(TypeError, match="`transform` must return"):
        clips(module(paths, transform=lambda frames: None).train_dataloader())
    with pytest.raises(ZeroDivisionError):
        clips(module(paths, transform=lambda frames: 1 / 0, on_error="skip").train_dataloader())


def test_random_transforms_differ_between_epochs_and_resume_exactly():
    paths = videos(45, 45)

    def data():
        return module(paths, transform=augment, step=1, batch_size=2, random_shuffle=False)

    whole, states = data(), []
    first = [(batch["frames"], states.append(whole.state_dict()))[0] for batch in whole.train_dataloader()]
    assert not torch.equal(torch.cat(first), torch.cat([batch["frames"] for batch in whole.train_dataloader()]))
    for done in (5, 35):
        resumed = data()
        resumed.load_state_dict(states[done - 1])
        assert torch.equal(
            torch.cat([batch["frames"] for batch in resumed.train_dataloader()]), torch.cat(first[done:])
        )


def test_an_operator_whose_own_seed_would_repeat_its_numbers_is_refused():
    def seeded(frames):
        return fn.flip(frames, horizontal=fn.random.coin_flip(seed=42))

    with pytest.raises(ValueError, match="`transform` gives CoinFlip a `seed`"):
        clips(module(videos(8), transform=seeded).train_dataloader())
    assert clips(module(None, videos(8), eval_transform=seeded).val_dataloader())


def test_a_batch_that_is_kept_is_never_written_over():
    (path,) = videos(60)
    kept = [
        batch["frames"][0, 0] for batch in module([path], step=1, batch_size=2, random_shuffle=False).train_dataloader()
    ]
    assert np.array_equal(torch.stack(kept), plain(path)[:57:2])


def test_if_dali_fails_pyav_gives_the_same_frames_with_one_warning(monkeypatch):
    decode_with_dali(monkeypatch)
    monkeypatch.setattr(pipelines, "for_clips", lambda *args: 1 / 0)
    path = write("a.mp4")
    with pytest.warns(FallbackWarning, match="DALI keeps failing on vp9") as warned:
        check(path, plain(path), step=1, num_threads=1)
    assert len(warned) == 1


def damaged(good):
    """In its second group of frames."""
    path = shutil.copy(good, "bad.mp4")
    with av.open(path) as container:
        spoilt = [(packet.pos, packet.size) for packet in container.demux(video=0)][10:20]
    with open(path, "r+b") as file:
        for at, size in spoilt:
            os.pwrite(file.fileno(), b"\x07" * size, at)
    return path


@pytest.mark.parametrize("codec", ["libvpx-vp9", "libx264"])
def test_damage_inside_a_file_is_named_or_skipped_and_never_shown(codec, said):
    expected, rows = plain(write("good.mp4", codec=codec)), file_list([(damaged("good.mp4"), 0)])
    with pytest.raises(RuntimeError, match=r"list.txt, line 1: .*bad.mp4, from frame \d+,.*on_error"):
        clips(module(rows, sequence_length=5).train_dataloader())
    data = module(rows, rows, sequence_length=5, on_error="skip")
    trained, scored = list(data.train_dataloader()), list(data.val_dataloader())
    assert [len(batch["path"]) for batch in trained] == [4, 4]
    assert torch.cat([batch["frame_num"] for batch in scored]).tolist() == [0, 5, 20, 25, 30, 35]
    for batch in trained + scored:
        assert all(
            np.array_equal(each, expected[k : k + 5])
            for each, k in zip(batch["frames"], batch["frame_num"], strict=True)
        )
    assert len(data.skipped) == len(said("skipped")) == 2


def test_a_file_that_is_replaced_or_removed_after_set_up():
    loader = module([write("a.mp4")]).train_dataloader()
    write("a.mp4", 12)
    with pytest.raises(RuntimeError, match="has changed since set-up"):
        clips(loader)
    os.remove("a.mp4")
    with pytest.raises(RuntimeError, match="No such file"):
        clips(loader)
