"""torchvision, lightly, timm, Albumentations, BasicSR and Ultralytics, set up as in their own guides."""

import albumentations
import basicsr.data
import cv2
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from basicsr.data.paired_image_dataset import PairedImageDataset
from lightly.data import LightlyDataset
from lightly.transforms import SimCLRTransform
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from tests.libraries.files import SAMPLES

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _pictures(data, augment):
    return str(data / "pictures" / ("copies" if augment else "distinct"))


def image_folder_v1(data, augment=False):
    if augment:
        steps = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ColorJitter(0.4)]
    else:
        steps = [transforms.Resize(72), transforms.CenterCrop(64)]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return ImageFolder(_pictures(data, augment), transform)


def image_folder_v2(data, augment=False):
    """Its samples are `tv_tensors.Image`s."""
    steps = [v2.RandomResizedCrop(64), v2.RandAugment()] if augment else [v2.Resize(72), v2.CenterCrop(64)]
    transform = v2.Compose([v2.ToImage(), *steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    return ImageFolder(_pictures(data, augment), transform)


def decoded_by_torchvision(data):
    return ImageFolder(_pictures(data, augment=False), v2.RandomCrop(64), loader=decode_image)


def mixup_loader(data):
    mixup = v2.MixUp(num_classes=SAMPLES)

    def collate(samples):
        return mixup(*default_collate(samples))

    return DataLoader(image_folder_v2(data, augment=True), 4, shuffle=True, num_workers=2, collate_fn=collate)


class Boxes(ImageFolder):
    """Pictures with boxes, whose format and canvas size are attributes of the tensor."""

    def __init__(self, data):
        super().__init__(_pictures(data, augment=False))
        self.resize = v2.Compose([v2.ToImage(), v2.Resize(64)])

    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        boxes = tv_tensors.BoundingBoxes([[label, 8, 48, 64]], format="XYXY", canvas_size=(96, 96))
        return self.resize(picture, {"boxes": boxes, "labels": torch.tensor([label])})


def boxes_loader(data):
    return DataLoader(Boxes(data), 4, shuffle=True, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


def lightly_dataset(data, augment=False):
    transform = SimCLRTransform(input_size=64) if augment else transforms.ToTensor()
    return LightlyDataset(_pictures(data, augment), transform=transform)


def timm_loader(data, augment=False, **options):
    return timm.data.create_loader(
        timm.data.create_dataset("", _pictures(data, augment)),
        input_size=(3, 64, 64),
        batch_size=4,
        is_training=True,
        no_aug=not augment,
        auto_augment="rand-m9-mstd0.5" if augment else None,
        num_workers=2 if augment else 0,
        device=torch.device("cpu"),
        **options,
    )


class Albumented(Dataset):
    def __init__(self, data, augment=False):
        self.samples = ImageFolder(_pictures(data, augment)).samples
        if augment:
            steps = [albumentations.RandomCrop(64, 64), albumentations.RandomBrightnessContrast(p=1)]
        else:
            steps = [albumentations.CenterCrop(64, 64)]
        self.transform = albumentations.Compose([*steps, albumentations.Normalize(), ToTensorV2()], seed=137)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        picture = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=picture)["image"], label


def basicsr_dataset(data, augment=False):
    folder = data / "pairs" / ("copies" if augment else "distinct")
    options = {
        "phase": "train" if augment else "val",
        "dataroot_gt": str(folder / "gt"),
        "dataroot_lq": str(folder / "lq"),
        "io_backend": {"type": "disk"},
        "scale": 2,
        "gt_size": 32,
        "use_hflip": True,
        "use_rot": True,
        "batch_size_per_gpu": 4,
        "num_worker_per_gpu": 2,
    }
    return PairedImageDataset(options)


def basicsr_loader(data, augment=False):
    dataset = basicsr_dataset(data, augment)
    return basicsr.data.build_dataloader(dataset, dataset.opt, num_gpu=0, seed=0)


def yolo_dataset(data, mode="val"):
    """For training it keeps recent pictures to make mosaics from, so a sample depends on the earlier ones."""
    # Importing Ultralytics replaces functions of Pillow, OpenCV and torch, which must not reach the other cases.
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    description = check_det_dataset(str(data / "detection/data.yaml"))
    return build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), description[mode], 4, description, mode)


def yolo_loader(data, mode, workers):
    from ultralytics.data import build_dataloader

    return build_dataloader(yolo_dataset(data, mode), 4, workers, shuffle=mode == "train", device="cpu")


def two_epochs_with_reset(loader):
    """YOLO's trainer calls `reset()` to restart the workers after it has changed the dataset."""
    yield from loader
    loader.reset()
    yield from loader
