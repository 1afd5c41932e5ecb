"""Write videos of a moving square, a folder for each direction, to made_up/videos."""

from pathlib import Path

import av
import numpy as np

MOVES = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}


def write_videos(folder, each):
    draw = np.random.default_rng(each)
    for name, move in MOVES.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            picture = draw.integers(0, 30, (64, 64, 3), np.uint8)
            picture[:16, :16] = draw.integers(150, 256, 3)
            start = draw.integers(0, 64, 2)
            with av.open(str(folder / name / f"{number}.mp4"), "w") as container:
                stream = container.add_stream("libx264", 25, width=64, height=64)
                for time in range(24):
                    moved = np.roll(picture, start + 2 * time * np.array(move), (0, 1))
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(moved)))
                container.mux(stream.encode())
    return folder


def write(folder):
    return write_videos(folder / "train", 12), write_videos(folder / "val", 4)


if __name__ == "__main__":
    print(*write(Path("made_up/videos")))
