"""Ten training jobs that wait for data, for `advice.py --jobs benchmarks/advice_jobs.py`.

A language model wrote them without seeing the advice or the package's source. The data is synthetic, the training
step is a sleep, and so is the latency of the remote storage. An epoch takes about two seconds on two cores.
"""

import io
import os
import time
from pathlib import Path

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Its import would look for a newer release online.

import albumentations as A
import cv2
import datasets
import librosa
import lightning as L
import monai
import nibabel
import numpy as np
import pandas as pd
import rasterio
import soundfile
import timm
import torch
from albumentations.pytorch import ToTensorV2
from lightly.transforms import SimCLRTransform
from monai import transforms as M
from PIL import Image
from tokenizers import BertWordPieceTokenizer
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NUMERIC, CATEGORICAL = [f"I{i}" for i in range(13)], [f"C{i}" for i in range(26)]


def write(folder):
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 5, (800, 1100, 1)).astype(np.int16)

    def path(name):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        return Path(folder, name)

    def picture(width, height):
        coarse = Image.fromarray(rng.integers(30, 226, (height // 16, width // 16, 3), dtype=np.uint8))
        y, x = rng.integers(64, size=2)
        pixels = np.asarray(coarse.resize((width, height), Image.BILINEAR)) + grain[y : y + height, x : x + width]
        return Image.fromarray(pixels.astype(np.uint8))

    for i in range(1088):
        picture(500, 375).save(path(f"imagenet/n{i % 10}/{i}.jpg"), quality=92)
    for i in range(128):
        picture(640, 480).save(path(f"bucket/{i}.jpg"), quality=85)
    np.save(path("cifar.npy"), np.stack([picture(32, 32) for _ in range(5120)]))

    for i in range(72):
        picture(960, 720).save(path(f"streets/images/{i}.png"), compress_level=1)
        mask = Image.fromarray(rng.integers(12, size=(9, 12), dtype=np.uint8))
        mask.resize((960, 720), Image.NEAREST).save(path(f"streets/masks/{i}.png"))

    for i in range(256):
        video = cv2.VideoWriter(str(path(f"clips/{i}.avi")), cv2.VideoWriter_fourcc(*"XVID"), 25, (320, 240))
        scene = np.asarray(picture(400, 240))
        for frame in range(48):
            video.write(np.ascontiguousarray(scene[:, frame : frame + 320]))
        video.release()

    z, y, x = np.ogrid[-1:1:128j, -1:1:128j, -1:1:48j]
    for i in range(28):
        organ = (x - rng.uniform(-0.3, 0.3)) ** 2 + y**2 + z**2 < 0.1
        scan = np.where(y**2 + z**2 < 0.8, rng.normal(40, 20, organ.shape) + 60 * organ, -1000)
        for name, volume in ("images", scan.astype(np.int16)), ("labels", organ.astype(np.uint8)):
            nibabel.save(nibabel.Nifti1Image(volume, np.diag([1.2, 1.2, 4, 1])), path(f"ct/{name}/{i}.nii.gz"))

    profile = {"count": 13, "width": 256, "height": 256, "dtype": "uint16", "compress": "deflate", "predictor": 2}
    for i in range(120):
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 400000 + 2560 * i, 0, -10, 5000000)}
        ground = np.asarray(picture(256, 256), np.uint16).transpose(2, 0, 1)[np.arange(13) % 3]
        with rasterio.open(path(f"sentinel/{i}.tif"), "w", zlevel=1, **profile, **place) as tile:
            tile.write(ground * 12 + rng.integers(12, size=ground.shape, dtype=np.uint16))

    seconds = np.arange(5 * 44100, dtype=np.float32) / 44100
    for i in range(384):
        sound = 0.3 * np.sin(seconds * rng.uniform(600, 20000)) + 0.02 * rng.standard_normal(len(seconds), np.float32)
        soundfile.write(path(f"sounds/{i}.wav"), sound, 44100)

    letters = list("etaoinshrdlucmfwyp")
    words = np.array(list(dict.fromkeys("".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(30000))))
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{c}" for c in letters),
        *words[:20000].tolist(),
    ]
    BertWordPieceTokenizer({piece: i for i, piece in enumerate(pieces)}).save(str(path("tokenizer.json")))
    texts = [" ".join(words[(rng.zipf(1.2, rng.integers(80, 600)) - 1) % len(words)]) for _ in range(2400)]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(str(path("articles")))

    table = {name: rng.lognormal(size=4864) for name in NUMERIC}
    table |= {name: rng.integers(1000, size=4864) for name in CATEGORICAL}
    pd.DataFrame(table | {"clicked": rng.integers(2, size=4864)}).to_parquet(path("clicks.parquet"))


class Model(L.LightningModule):
    def __init__(self, setup):
        super().__init__()
        self.job = setup
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        time.sleep(self.job.step_s)
        return self.weight**2

    def on_train_epoch_end(self):
        self.job.epoch_ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(setup, loader):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(max_epochs=setup.epochs, accelerator="cpu", **quiet).fit(Model(setup), loader)


def imagenet_timm(folder, setup):
    transform = timm.data.create_transform(
        224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
    )
    fit(setup, setup.loader(ImageFolder(Path(folder, "imagenet"), transform), 32, shuffle=True, drop_last=True))


class Cifar(Dataset):
    def __init__(self, file, transform):
        self.data, self.transform = np.load(file), transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), index % 10


def simclr_lightly(folder, setup):
    dataset = Cifar(Path(folder, "cifar.npy"), SimCLRTransform(input_size=32, gaussian_blur=0.0))
    setup.train(setup.loader(dataset, 128, shuffle=True, drop_last=True))


class Files(Dataset):
    """One sample for each file in a folder."""

    def __init__(self, root, transform=None):
        self.files, self.transform = sorted(root.iterdir()), transform

    def __len__(self):
        return len(self.files)


class Streets(Files):
    def __getitem__(self, index):
        file = self.files[index]
        image = cv2.cvtColor(cv2.imread(str(file)), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(str(file.parents[1] / "masks" / file.name), cv2.IMREAD_GRAYSCALE)
        sample = self.transform(image=image, mask=mask)
        return sample["image"], sample["mask"].long()


def streets_albumentations(folder, setup):
    transform = A.Compose(
        [
            A.HorizontalFlip(),
            A.Affine(scale=(0.8, 1.2), rotate=(-10, 10), p=0.5),
            A.RandomCrop(512, 512),
            A.RandomBrightnessContrast(),
            A.HueSaturationValue(p=0.3),
            A.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )
    setup.train(setup.loader(Streets(Path(folder, "streets/images"), transform), 2, shuffle=True))


class Clips(Files):
    def __getitem__(self, index):
        video, frames = cv2.VideoCapture(str(self.files[index])), []
        while True:
            ok, frame = video.read()
            if not ok:
                break
            frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        video.release()
        start = torch.randint(len(frames) - 31, ()).item()
        clip = torch.from_numpy(np.stack(frames[start : start + 32 : 2])).permute(0, 3, 1, 2)
        return self.transform(clip).transpose(0, 1), index % 10


def video_opencv(folder, setup):
    transform = v2.Compose(
        [
            v2.Resize((128, 171)),
            v2.RandomCrop(112),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    setup.train(setup.loader(Clips(Path(folder, "clips"), transform), 8, shuffle=True))


def ct_monai(folder, setup):
    keys = ["image", "label"]
    transform = M.Compose(
        [
            M.LoadImaged(keys, ensure_channel_first=True),
            M.ScaleIntensityRanged("image", a_min=-57, a_max=164, b_min=0.0, b_max=1.0, clip=True),
            M.CropForegroundd(keys, source_key="image", allow_smaller=True),
            M.Orientationd(keys, axcodes="RAS"),
            M.Spacingd(keys, pixdim=(1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
            M.RandCropByPosNegLabeld(keys, "label", (64, 64, 64), num_samples=4, image_key="image"),
            M.RandFlipd(keys, prob=0.5, spatial_axis=0),
            M.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
        ]
    )
    images, labels = (sorted(map(str, Path(folder, "ct", name).iterdir())) for name in ("images", "labels"))
    scans = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    dataset = monai.data.Dataset(scans, transform)
    fit(setup, setup.loader(dataset, 1, shuffle=True, collate_fn=monai.data.list_data_collate))


class Tiles(Files):
    def __getitem__(self, index):
        with rasterio.open(self.files[index]) as tile:
            bands = tile.read().astype(np.float32)
        low, high = np.percentile(bands, (2, 98), axis=(1, 2), keepdims=True)
        bands = np.clip((bands - low) / (high - low + 1e-6), 0, 1)
        return self.transform(torch.from_numpy(bands).float()), index % 10


def sentinel_rasterio(folder, setup):
    transform = T.Compose([T.RandomCrop(224), T.RandomHorizontalFlip(), T.RandomVerticalFlip()])
    setup.train(setup.loader(Tiles(Path(folder, "sentinel"), transform), 4, shuffle=True))


class Sounds(Files):
    def __getitem__(self, index):
        sound, rate = librosa.load(self.files[index], sr=22050)
        mel = librosa.power_to_db(librosa.feature.melspectrogram(y=sound, sr=rate, n_mels=128), ref=np.max)
        band, moment = np.random.randint(128 - 16), np.random.randint(mel.shape[1] - 24)
        mel[band : band + 16] = mel[:, moment : moment + 24] = mel.mean()
        return torch.from_numpy(mel)[None], index % 50


def sounds_librosa(folder, setup):
    setup.train(setup.loader(Sounds(Path(folder, "sounds")), 8, shuffle=True))


def masked_text_transformers(folder, setup):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(Path(folder, "tokenizer.json")),
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")},
    )
    dataset = datasets.load_from_disk(str(Path(folder, "articles"))).with_transform(
        lambda rows: tokenizer(rows["text"], truncation=True, max_length=512, return_special_tokens_mask=True)
    )
    fit(setup, setup.loader(dataset, 32, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer)))


class Clicks(Dataset):
    def __init__(self, file):
        self.table = pd.read_parquet(file)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        row = self.table.iloc[index]
        return {
            "numeric": torch.tensor(row[NUMERIC].to_numpy(), dtype=torch.float32).log1p(),
            "categorical": torch.tensor(row[CATEGORICAL].to_numpy(), dtype=torch.long),
            "label": torch.tensor(row["clicked"], dtype=torch.float32),
        }


def clicks_pandas(folder, setup):
    setup.train(setup.loader(Clicks(Path(folder, "clicks.parquet")), 128, shuffle=True))


def download(file):
    """As from an object store: 20 ms to the first byte, then 50 MB a second."""
    content = file.read_bytes()
    time.sleep(0.02 + len(content) / 50e6)
    return content


class Bucket(Files):
    def __getitem__(self, index):
        image = Image.open(io.BytesIO(download(self.files[index]))).convert("RGB")
        return self.transform(image), index % 10


def remote_photographs(folder, setup):
    transform = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])
    setup.train(setup.loader(Bucket(Path(folder, "bucket"), transform), 4, shuffle=True))


CASES = {
    "imagenet_timm": (imagenet_timm, 2),
    "simclr_lightly": (simclr_lightly, 2),
    "streets_albumentations": (streets_albumentations, 0),
    "video_opencv": (video_opencv, 2),
    "ct_monai": (ct_monai, 2),
    "sentinel_rasterio": (sentinel_rasterio, 0),
    "sounds_librosa": (sounds_librosa, 0),
    "masked_text_transformers": (masked_text_transformers, 0),
    "clicks_pandas": (clicks_pandas, 0),
    "remote_photographs": (remote_photographs, 2),
}
