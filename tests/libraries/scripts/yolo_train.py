"""Ultralytics' own trainer. It turns the mosaic off for the second epoch, and so resets its loader."""

import sys
from pathlib import Path

from ultralytics import YOLO

model, losses = YOLO("yolo11n.yaml"), []
model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
model.train(
    data=f"{sys.argv[1]}/detection/data.yaml",
    project=str(Path("runs").resolve()),
    epochs=2,
    close_mosaic=1,
    batch=4,
    imgsz=64,
    device="cpu",
    pretrained=False,
    amp=False,
    plots=False,
    val=False,
)
Path("seen.txt").write_text(repr(losses))
