"""The files and the libraries' own datasets that `decoding.py` measures, and the same work in each peer."""

import os
import sys
from pathlib import Path

import cv2
import monai
import numpy as np
import torch
from basicsr.data.paired_image_dataset import PairedImageDataset
from PIL import Image, ImageChops
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_dataperf.cli.photographs import write_photographs

BATCH_SIZE = 8
TRANSFORMS = {
    "crop": [transforms.RandomCrop(256)],
    "resize": [transforms.Resize(256), transforms.RandomCrop(224)],
    "resized crop": [transforms.RandomResizedCrop(224)],
    "flip": [transforms.RandomHorizontalFlip()],
}


def write(folder, size, suffix, count, first=0):
    """Eight real photographs, each shifted by other amounts, so that no two files are alike."""
    if not folder.exists():
        folder.mkdir(parents=True)
        paths = write_photographs(folder, size, ".bmp")
        photographs = [Image.open(path).copy() for path in paths]
        for number in range(first, first + count):
            shifted = ImageChops.offset(photographs[number % 8], number // 8, number // 8 // size[0])
            shifted.save(folder / f"{number - first:05}{suffix}", quality=92)
        for path in paths:
            path.unlink()
    return folder


def image_folder(folder, transform):
    return ImageFolder(folder, transforms.Compose([*TRANSFORMS[transform], transforms.ToTensor()]))


def pairs(folder):
    roots = {"dataroot_gt": str(folder / "sharp"), "dataroot_lq": str(folder / "blurred")}
    options = {"phase": "train", "scale": 1, "gt_size": 256, "use_hflip": True, "use_rot": True}
    return PairedImageDataset({**roots, **options, "io_backend": {"type": "disk"}})


class FlippedInPlace(torch.utils.data.Dataset):
    """The order of mmagic's restoration pipelines: `imdecode`, a flip that overwrites the picture, and then a crop."""

    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.imdecode(np.frombuffer(self.paths[index].read_bytes(), np.uint8), cv2.IMREAD_COLOR)
        cv2.flip(image, int(torch.randint(2, ())), image)
        top, left = (int(torch.randint(side - 256, ())) for side in image.shape[:2])
        return image[top : top + 256, left : left + 256].copy()


def yolo(images, cache):
    """With no augmentation, so that a sample is one picture."""
    from ultralytics.data import YOLODataset

    return YOLODataset(str(images), imgsz=640, cache=cache, augment=False, data={"names": {0: "thing"}})


def label_for_yolo(images):
    (labels := images.with_name("labels")).mkdir(exist_ok=True)
    for path in images.glob("*.jpg"):
        (labels / f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.4\n")


def persistent_dataset(folder, transform, cache_dir):
    """MONAI stores what comes before its first random transform. Bytes are the smallest that it can keep."""
    steps = [monai.transforms.LoadImage(ensure_channel_first=True, dtype=np.uint8)]
    if transform == "resize":
        steps += [monai.transforms.Resize(455, "longest", mode="bilinear"), monai.transforms.CastToType(np.uint8)]
    side = 224 if transform == "resize" else 256
    steps += [monai.transforms.RandSpatialCrop(side), monai.transforms.ToTensor(track_meta=False), lambda x: x / 255]
    paths = sorted(map(str, Path(folder).rglob("*.jpg")))
    return monai.data.PersistentDataset(paths, monai.transforms.Compose(steps), cache_dir)


def dali_pipeline(folder, transform):
    """On the CPU, with DALI's decoders that skip what a crop leaves out."""
    sys.path.append(os.environ["DALI_FOLDER"])
    import nvidia

    nvidia.__path__ = [*nvidia.__path__, os.path.join(os.environ["DALI_FOLDER"], "nvidia")]
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=os.cpu_count(), device_id=None)
    def pipeline():
        files, _ = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
        place = {name: fn.random.uniform(range=(0.0, 1.0)) for name in ("crop_pos_x", "crop_pos_y")}
        if transform == "crop":
            images = fn.decoders.image_crop(files, crop=(256, 256), **place)
        elif transform == "resize":
            images = fn.crop(fn.resize(fn.decoders.image(files), resize_shorter=256), crop=(224, 224), **place)
        else:
            images = fn.resize(fn.decoders.image_random_crop(files), size=(224, 224))
        return fn.crop_mirror_normalize(images, std=[255.0])

    return pipeline()
