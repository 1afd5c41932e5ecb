"""The whole of Ultralytics' `yolo classify train`, from start to exit, as it ships and under `dataperf run`.

It runs 15 epochs of 448 pictures, with a network so small that a CPU steps about as quickly as an accelerator would.
On a CPU, Ultralytics uses no workers. The final weights must be equal.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import xxhash
from harness import mark

HEADER = ["`yolo classify train`", "Whole run", "CPU time", "Final weights"]
DATAPERF_RUN = [sys.executable, str(Path(sys.executable).with_name("dataperf")), "run"]
_EPOCHS, _CLASSES, _VALIDATED_EVERY = 15, 8, 8
# Far smaller than YOLO's own models, so that with no GPU the step still takes less time than its batch.
_MODEL = """
nc: 8
backbone: [[-1, 1, Conv, [16, 8, 8, 0]], [-1, 1, Conv, [32, 7, 7, 0]]]
head: [[-1, 1, Classify, [nc]]]
"""


def rows(images, folder):
    for number, path in enumerate(sorted(images.iterdir())):
        split = "train" if number // _CLASSES % _VALIDATED_EVERY else "val"
        (link := folder / "data" / split / str(number % _CLASSES) / path.name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    (folder / "small-cls.yaml").write_text(_MODEL)
    _train(folder, [*DATAPERF_RUN, "--fast"], epochs=1)  # Ultralytics checks the files once, and Numba compiles once.
    stock_s, stock_cpu_s, stock_weights = _train(folder, [sys.executable])
    yield ["Stock", f"{stock_s:.3g} s", f"{stock_cpu_s:.3g} s", stock_weights], True
    for flags in (["--fast"], ["--fast", "--cache"]):
        seconds, cpu_s, weights = _train(folder, DATAPERF_RUN + flags)
        times = f"{seconds:.3g} s, {stock_s / seconds:.2f}×", f"{cpu_s:.3g} s, {stock_cpu_s / cpu_s:.2f}×"
        yield [f"`{' '.join(flags)}`", *times, weights + mark(weights == stock_weights)], weights == stock_weights


def _train(folder, python, epochs=_EPOCHS):
    words = [f"data={folder / 'data'}", "model=small-cls.yaml", f"epochs={epochs}", "batch=64", "imgsz=224"]
    words += [f"project={folder}", "name=run", "exist_ok=True", "plots=False", "pretrained=False", "amp=False"]
    environment = {**os.environ, "LIGHTNING_DATAPERF_CACHE_DIR": str(folder / "cache")}
    command = [*python, Path(sys.executable).with_name("yolo"), "classify", "train", *words]
    began, began_cpu_s = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    seconds, cpu_s = time.perf_counter() - began, sum(os.times()[2:4]) - began_cpu_s
    state = torch.load(folder / "run/weights/last.pt", weights_only=False)["model"].state_dict()
    return seconds, cpu_s, xxhash.xxh3_64_hexdigest(b"".join(each.numpy().tobytes() for each in state.values()))
