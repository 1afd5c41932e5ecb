"""DALIVideoDataModule beside torchcodec, on 720p H.264 resized to 224: clips for each second of CPU time.

There are eight distinct files of 10 s, with B-frames. Both sides decode the same frames with the same FFmpeg. The peer
is torchcodec 0.13, since later releases on PyPI need a CUDA build of torch. It runs on one thread, with the best of
its two seek modes and two ways to resize.
"""

import itertools
import json
import logging
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import skimage.data
import torch
from harness import install_into, mark

from lightning_dataperf import DALIVideoDataModule

HEADER = ["Clips", "Keyframe every", "Ours", "torchcodec", "Its best setting", "Result", "Target"]
FILES, FRAMES, SIZE, BATCH = 8, 300, (224, 224), 8
PHOTOGRAPHS = ["astronaut", "coffee", "chelsea", "rocket"]
CLIPS = {
    "16 frames, shuffled": {"sequence_length": 16},
    "8 frames, spread evenly": {"sequence_length": 8, "sampling": "uniform"},
}
TARGETS = {("16 frames, shuffled", 25): 1.3}
PEER_SETTINGS = list(itertools.product(("approximate", "exact"), ("decoder", "torch")))
"""Its `seek_mode`, and what resizes."""


def write_video(path, number, group):
    """A pan over a photograph, with a second one that moves across it. It has B-frames, at about 2.5 Mbit/s."""
    back, front = (getattr(skimage.data, PHOTOGRAPHS[(number + k) % 4])() for k in (0, 1))
    back = np.tile(back.repeat(2, 0).repeat(2, 1), (4, 4, 1))[7 * number :]
    grain = np.random.default_rng(number).integers(0, 8, (784, 1344, 1), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast", "sc_threshold": "0"})
        stream.height, stream.width, stream.gop_size, stream.bit_rate = 720, 1280, group, 2_500_000
        for k in range(FRAMES):
            picture = back[k:, (2 + number % 3) * k :][:720, :1280].copy()
            picture[400 - k :, 3 * k :][:300, :300] = front[:300, :300]
            picture = np.minimum(picture, 247) + grain[37 * k % 64 :, 23 * k % 64 :][:720, :1280]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())


def write_set(folder, group):
    (own := folder / f"h264-{group}").mkdir(exist_ok=True)
    for number in range(FILES):
        if not (path := own / f"{number}.mp4").exists():
            write_video(path, number, group)
    return own


def shared_ffmpeg(folder):
    """torchcodec brings no FFmpeg, and loads none after 8. So both sides get the PyAV that has that one."""
    variables = install_into(folder / "pyav", "av==18.*")
    (links := folder / "ffmpeg").mkdir(exist_ok=True)
    libraries = folder / "pyav/av.libs"
    for path in libraries.iterdir():
        if not (link := links / re.sub(r"-\w+(\.so\.\d+).*", r"\1", path.name)).exists():
            link.symlink_to(path)
    return variables | {"LD_LIBRARY_PATH": f"{links}:{libraries}"}


def ours(videos, kind, seed):
    """Clips for each CPU second in one epoch, and each clip's file and frames."""
    settings = {"batch_size": BATCH, "size": SIZE, "clips_per_video": 2, "device": "cpu", "seed": seed}
    paths, clips = sorted(Path(videos).glob("*.mp4")), []
    loader = DALIVideoDataModule(paths, cache_dir=Path(videos) / "index", **settings, **CLIPS[kind]).train_dataloader()
    began = time.process_time()
    for batch in loader:
        numbers = batch["frame_nums"] if "frame_nums" in batch else batch["frame_num"][:, None] + torch.arange(16)
        clips += zip(batch["path"], numbers.tolist(), strict=True)
    return len(clips) / (time.process_time() - began), clips


def peer(clips, seek_mode, resizer):
    """A decoder for each clip, as in a shuffled dataset, on one thread, which takes the least CPU time."""
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    torch.set_num_threads(1)
    transforms = [Resize(SIZE)] if resizer == "decoder" else None
    began = time.process_time()
    for path, numbers in clips:
        decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=transforms)
        frames = decoder.get_frames_at(numbers).data
        if resizer == "torch":
            torch.nn.functional.interpolate(frames, SIZE, mode="bilinear", antialias=True)
    return len(clips) / (time.process_time() - began)


def measure(videos, kind, repeats):
    """Both sides decode the same frames, in turn. The peer has the best of its settings on a first few clips."""
    clips = ours(videos, kind, repeats)[1][:6]
    peer(clips[:1], *PEER_SETTINGS[0])
    best, runs = max(PEER_SETTINGS, key=lambda setting: peer(clips, *setting)), []
    for seed in range(repeats):
        rate, clips = ours(videos, kind, seed)
        runs.append((rate, peer(clips, *best)))
    return sorted(runs, key=lambda run: run[0] / run[1])[repeats // 2], best


def rows(folder, repeats):
    environment = os.environ | shared_ffmpeg(folder)
    for kind, group in itertools.product(CLIPS, (25, 250)):
        command = [sys.executable, __file__, json.dumps([str(write_set(folder, group)), kind, repeats])]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        (mine, theirs), (seek_mode, resizer) = json.loads(done.stdout.splitlines()[-1])
        ratio, target = mine / theirs, TARGETS.get((kind, group), 1.1)
        cells = [kind, str(group), f"{mine:.3g}", f"{theirs:.3g}", f"{seek_mode}, resized by {resizer}"]
        yield [*cells, f"{ratio:.2f}×{mark(ratio >= target)}", f"{target}×"], ratio >= target


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
