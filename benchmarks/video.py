"""DALIVideoDataModule beside DALI's `experimental.readers.video`, on the CPU. Each figure has a process of its own.

That reader cannot decode H.264 on a CPU, so the videos are VP9. Short ones have 90 frames of 320x240 with a keyframe
every 30, and long ones 1,800 of 720p with one every 60. They are links to one file, so all are in the page cache. A
batch is 8 clips of 16 frames. Each process collects its garbage before the clock starts. The peer is not charged for
copying into a tensor, as we are. The slow opens come from a preloaded library, and hit both sides.
"""

import gc
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import skimage.data
from harness import mark
from nvidia.dali import Pipeline, fn

from lightning_dataperf import DALIVideoDataModule

KINDS = {
    "short": {"size": (240, 320), "frames": 90, "group": 30},
    "long": {"size": (720, 1280), "frames": 1800, "group": 60},
}
SETS = [("short", 1000), ("short", 10_000), ("long", 100)]
LENGTH, BATCH, SECONDS = 16, 8, 8


def write_video(path, size, frames, group):
    """VP9, which DALI decodes on a CPU: a pan over a photograph, whose first groups are then repeated."""
    photograph = np.tile(skimage.data.astronaut(), (2, 4, 1))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libvpx-vp9", 30, options={"deadline": "realtime", "cpu-used": "8"})
        stream.height, stream.width, stream.gop_size, stream.bit_rate = *size, group, 2 * size[0] * size[1]
        pictures = (
            np.ascontiguousarray(photograph[k:, 3 * k :][: size[0], : size[1]]) for k in range(min(frames, 120))
        )
        packets = [packet for each in pictures for packet in stream.encode(av.VideoFrame.from_ndarray(each))]
        packets += stream.encode()
        for number in range(frames):
            source = packets[number % len(packets)]
            packet = av.Packet(bytes(source))
            packet.stream, packet.time_base, packet.is_keyframe = (
                stream,
                stream.codec_context.time_base,
                source.is_keyframe,
            )
            packet.pts, packet.dts, packet.duration = number, number, 1
            container.mux(packet)


def write_set(folder, kind, files):
    """The files are links to one video, so both sides find them all in the page cache."""
    if not (source := folder / f"{kind}.mp4").exists():
        write_video(source, **KINDS[kind])
    (own := folder / f"{kind}-{files}").mkdir(exist_ok=True)
    for number in range(files):
        if not (path := own / f"{number}.mp4").exists():
            os.link(source, path)
    (own / "list.txt").write_text("".join(f"{own}/{k}.mp4 {k % 10} 0 {KINDS[kind]['frames']}\n" for k in range(files)))
    return own / "list.txt"


def ours(rows, shuffled):
    settings = {"sequence_length": LENGTH, "batch_size": BATCH, "random_shuffle": shuffled, "file_list_frame_num": True}
    loader = DALIVideoDataModule(
        rows, device="cpu", cache_dir=Path(rows).parent / "index", **settings
    ).train_dataloader()
    while True:
        yield from loader


def dali(rows, shuffled):
    """Its batches stay in its own memory: it is not charged for the copy into a tensor, as we are."""
    pipeline = Pipeline(BATCH, os.cpu_count(), None)
    with pipeline:
        settings = {"file_list_format": "frames", "file_list_include_end": False, "enable_frame_num": "scalar"}
        pipeline.set_outputs(
            *fn.experimental.readers.video(file_list=rows, sequence_length=LENGTH, random_shuffle=shuffled, **settings)
        )
    while True:
        yield pipeline.run()


def measure(side, rows, seconds, shuffled):
    gc.collect()  # Importing torch may leave a full collection due, which would take 0.25 s from either side.
    began, batches = time.perf_counter(), {"ours": ours, "dali": dali}[side](rows, shuffled)
    next(batches)
    first, done = time.perf_counter(), 0
    while time.perf_counter() - first < seconds:
        next(batches)
        done += BATCH
    return {"first": first - began, "rate": done / (time.perf_counter() - first)}


def run(side, rows, seconds=0, shuffled=True, cold=False, preload=None):
    if cold:
        shutil.rmtree(rows.parent / "index", ignore_errors=True)
    command = [sys.executable, __file__, json.dumps([side, str(rows), seconds, shuffled])]
    environment = os.environ | ({"LD_PRELOAD": str(preload)} if preload else {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def slow_open(folder):
    if shutil.which("cc"):
        library = folder / "slow_open.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_open.c"), "-ldl"], check=True
        )
        return library
    print("With no C compiler, the rows for slow storage are left out.", file=sys.stderr)
    return None


def figures(rows, steady, preload):
    """Each as ours, then DALI's."""
    seconds = SECONDS * steady
    cold, warm, peer = run("ours", rows, cold=True), run("ours", rows, seconds), run("dali", rows, seconds)
    found = {
        "First batch, warm index": (warm["first"], peer["first"]),
        "First batch, cold index": (cold["first"], peer["first"]),
    }
    if preload:
        found["The same, 10 ms an open"] = [
            run(side, rows, cold=True, preload=preload)["first"] for side in ("ours", "dali")
        ]
    if steady:
        found["Clips a second, shuffled"] = warm["rate"], peer["rate"]
        found["Clips a second, in order"] = [
            run(side, rows, seconds / 2, shuffled=False)["rate"] for side in ("ours", "dali")
        ]
    return found


def rows(folder, repeats):
    preload = slow_open(folder)
    for kind, files in SETS:
        path, many = write_set(folder, kind, files), files >= 10_000
        runs = [figures(path, not many, None if many or kind == "long" else preload) for _ in range(repeats)]
        targets = {"First batch, cold index": 1, "The same, 10 ms an open": 5, "Clips a second, shuffled": 1.3}
        targets |= {"First batch, warm index": 20} if many else {}
        for title in runs[0]:
            mine, peer = (statistics.median(each[title][side] for each in runs) for side in (0, 1))
            rate, target = title.startswith("Clips"), targets.get(title, 0)
            ratio = mine / peer if rate else peer / mine
            shown = [f"{each:.3g}{'' if rate else ' s'}" for each in (mine, peer)]
            result = f"{ratio:.1f}×{mark(ratio >= target)}"
            yield [f"{files:,} {kind}", title, *shown, result, f"{target}×" if target else ""], ratio >= target


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print(json.dumps(measure(*json.loads(sys.argv[1]))), flush=True)
    os._exit(0)
