"""Each recipe of `docs/recipes.md`, as the page prints it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from PIL import Image

from tests.libraries.files import pixels

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
SMALL_AND_OFFLINE = {"Ultralytics": "imgsz=64 batch=4 plots=False amp=False pretrained=False"}
BASICSR = """
name: recipe
model_type: SRModel
scale: 2
num_gpu: 0
manual_seed: 0
datasets:
  train: {name: pairs, type: PairedImageDataset, dataroot_gt: pairs/gt, dataroot_lq: pairs/lq, io_backend: {type: disk},
    gt_size: 32, use_hflip: true, use_rot: true, num_worker_per_gpu: 2, batch_size_per_gpu: 4}
network_g: {type: MSRResNet, num_feat: 8, num_block: 1, upscale: 2}
path: {experiments_root: experiments}
train:
  {optim_g: {type: Adam, lr: 0.001}, scheduler: {type: MultiStepLR, milestones: [9]}, total_iter: 12,
  pixel_opt: {type: L1Loss}}
logger: {print_freq: 6, save_checkpoint_freq: 100, use_tb_logger: false}
"""


def blocks(recipe, language):
    return re.findall(rf"```{language}\n(.*?)```", recipe, re.DOTALL)


def write_photos():
    """Large enough to be worth caching."""
    for number in range(24):
        for path in (f"photos/{number % 2}/{number}.jpg", f"images/{number:02}.jpg", f"pairs/gt/{number}.png"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels(number, 640)).save(path)
        Path("pairs/lq").mkdir(exist_ok=True)
        Image.fromarray(pixels(number, 320)).save(f"pairs/lq/{number}.png")
    rows = {"image": [{"bytes": path.read_bytes()} for path in Path("images").iterdir()], "label": range(24)}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).save_to_disk("photos.arrow")
    Path("data.yaml").write_text(json.dumps({"path": os.getcwd(), "train": "images", "val": "images", "nc": 2}))


@pytest.mark.parametrize("library", RECIPES)
def test_the_recipe_is_tuned_and_its_second_epoch_cached(library, data):
    write_photos()
    shutil.copytree(data / "detection/labels", "labels")
    Path("volumes").symlink_to(data / "volumes/distinct")
    Path("options.yml").write_text(BASICSR)
    Path("train.py").write_text("".join(blocks(RECIPES[library], "python")))
    (command,) = blocks(RECIPES[library], "bash")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "LIGHTNING_DATAPERF_CACHE_DIR": os.path.abspath("cache")}
    words = shlex.split(f"{command} {SMALL_AND_OFFLINE.get(library, '')}")
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "lightning-dataperf:" not in done.stderr
    report = json.loads(Path("dataperf.json").read_text())
    assert report["tuned"] and report["loops"]["train"]["steps"] >= 5
    if "--cache" in command:
        cache = report["decode_cache"]
        assert cache["hits"] > 0, cache
    else:
        assert int(re.search(r"hits=(\d+)", done.stdout)[1]) >= 24 and "afresh" not in done.stderr
