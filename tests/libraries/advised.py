"""Slow training jobs on real libraries, for the tests of advice and for `benchmarks/advice.py`.

A job takes the data folder and a `Setup`, which holds whatever the advice may change. Most jobs sleep through their
steps, which leaves the cores free as an accelerator does. Ultralytics and Hugging Face train real models on the CPU.
"""

import atexit
import gc
import io
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field

import albumentations
import basicsr.data
import cv2
import datasets
import h5py
import litdata
import lmdb
import monai
import nibabel
import numpy as np
import timm.data
import torch
import torch_geometric
import transformers
from albumentations.pytorch import ToTensorV2
from basicsr.data.paired_image_dataset import PairedImageDataset
from lightly.data import LightlyDataset
from lightly.transforms import SimCLRTransform
from litdata.streaming import Cache
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_dataperf import CachedDataset
from lightning_dataperf.cli.run import boot, settings
from lightning_dataperf.report import files as report_files

PICTURES, LARGE, SMALL, BATCH = 16, (1280, 720), (320, 240), 8


@dataclass
class Setup:
    """How a job is run. `length` scales its epochs."""

    workers: int = 0
    tune: bool = False
    fast: bool = False
    decode_cache: bool = False
    cached_dataset: bool = False
    persistent: bool = False
    epochs: int = 1
    length: float = 1.0
    step_s: float = 0.002
    epoch_ends: list[float] = field(default_factory=list)

    def samples(self, usual):
        return max(round(usual * self.length / BATCH), 2) * BATCH

    def loader(self, dataset, batch_size=BATCH, kind=DataLoader, **options):
        """With the advice that concerns the dataset and the loader."""
        dataset = CachedDataset(dataset) if self.cached_dataset else dataset
        options |= {"batch_size": batch_size, "num_workers": self.workers, "persistent_workers": self.persistent}
        return kind(dataset, **options)

    def train(self, loader):
        for _ in range(self.epochs):
            for _ in loader:
                time.sleep(self.step_s)
            self.epoch_ends.append(time.perf_counter())


def diagnose(job, data, setup):
    """The report of `dataperf run` on a job. Call it in a forked process, which saves each job the imports."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        cache_dir = f"{folder}/cache" if setup.decode_cache else None
        os.environ["LIGHTNING_DATAPERF_CACHE_DIR"] = f"{folder}/cache"
        options = [setup.tune, folder, folder, os.getpid(), sys.prefix, cache_dir, setup.fast]
        os.environ[settings.VARIABLE] = json.dumps(options)
        atexit._clear()
        boot.boot()
        job(data, setup)
        atexit._run_exitfuncs()
        return report_files.load("dataperf.json")


def _picture(number, size):
    coarse = np.random.default_rng(number).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


def _jpeg(number, size=SMALL):
    _picture(number, size).save(encoded := io.BytesIO(), "JPEG", quality=92)
    return encoded.getvalue()


def write(folder):
    for name in ("large/images", "large/labels", "small/images", "gt", "lq", "volumes", "chunks", "Ultralytics"):
        (folder / name).mkdir(parents=True)
    photographs = [_jpeg(number, LARGE) for number in range(4 * PICTURES)]
    for number in range(16 * PICTURES):  # Ultralytics keeps the last 64 in memory for its mosaics.
        (folder / f"large/labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
        (folder / f"large/images/{number}.jpg").write_bytes(photographs[number % len(photographs)])
    for number in range(PICTURES):
        (folder / f"small/images/{number}.jpg").write_bytes(_jpeg(number))
        for name, size in ("gt", LARGE), ("lq", (LARGE[0] // 2, LARGE[1] // 2)):
            _picture(number, size).save(folder / f"{name}/{number}.png", compress_level=1)
    description = {"path": str(folder / "large"), "train": "images", "val": "few.txt", "names": ["thing"]}
    (folder / "large/few.txt").write_text("./images/0.jpg\n./images/1.jpg\n")
    (folder / "data.yaml").write_text(json.dumps(description))
    (folder / "Ultralytics/Arial.ttf").touch()  # It downloads this font unless it finds one.
    volume = np.random.default_rng(0).integers(0, 900, (96, 96, 64), np.int16)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / "volumes/0.nii.gz")
    with h5py.File(folder / "pictures.h5", "w") as file:
        stack = np.stack([_picture(number, (512, 512)) for number in range(PICTURES)])
        file.create_dataset("pictures", data=stack, chunks=(1, *stack.shape[1:]), compression="gzip")
    with lmdb.open(str(folder / "lmdb")) as environment, environment.begin(write=True) as transaction:
        for number in range(PICTURES):
            _picture(number, SMALL).save(encoded := io.BytesIO(), "WEBP")  # Pillow imports all its plugins for this.
            transaction.put(str(number).encode(), encoded.getvalue())
    writer, encoded = Cache(str(folder / "chunks"), chunk_size=16), [_jpeg(number) for number in range(PICTURES)]
    for number in range(256):
        writer[number] = {"jpeg": encoded[number % PICTURES]}
    writer.done()
    writer.merge()


def _repeated(dataset, samples):
    """An `ImageFolder` of this many samples."""
    dataset.samples = dataset.imgs = [dataset.samples[number % len(dataset.samples)] for number in range(samples)]
    return dataset


def _folder(data, size, transform, samples):
    is_picture = lambda path: path.endswith(".jpg")  # noqa: E731
    return _repeated(ImageFolder(data / size, transform, is_valid_file=is_picture, allow_empty=True), samples)


def _loader(dataset, setup, batch_size=BATCH):
    return setup.loader(dataset, batch_size, shuffle=True)


def torchvision_photographs(data, setup):
    steps = [transforms.Resize(256), transforms.RandomCrop(224), transforms.ToTensor()]
    setup.train(_loader(_folder(data, "large", transforms.Compose(steps), setup.samples(128)), setup))


def torchvision_augmentation(data, setup):
    steps = [v2.RandomResizedCrop(224), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.ToImage(), v2.ToDtype(torch.float32)]
    setup.train(_loader(_folder(data, "small", v2.Compose(steps), setup.samples(256)), setup))


def tv_tensor_samples(data, setup):
    transform = v2.Compose([v2.CenterCrop(64), v2.ToImage()])
    dataset = _folder(data, "large", transform, setup.samples(128))
    assert isinstance(dataset[0][0], tv_tensors.Image)
    setup.train(_loader(dataset, setup))


def simclr(data, setup):
    dataset = LightlyDataset(str(data / "small"), transform=SimCLRTransform(input_size=128))
    _repeated(dataset.dataset, setup.samples(192))
    setup.train(_loader(dataset, setup))


def timm_randaugment(data, setup):
    dataset = _folder(data, "small", None, setup.samples(384))
    options = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "device": torch.device("cpu")}
    options |= {"num_workers": setup.workers, "persistent_workers": setup.workers > 0, "use_prefetcher": False}
    setup.train(timm.data.create_loader(dataset, (3, 224, 224), BATCH, **options))


class Albumented(Dataset):
    def __init__(self, paths):
        steps = [albumentations.CenterCrop(224, 224), albumentations.ElasticTransform(p=1), albumentations.Normalize()]
        self.paths, self.transform = paths, albumentations.Compose([*steps, ToTensorV2()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        picture = cv2.imread(self.paths[index])
        return self.transform(image=picture)["image"]


def albumentations_elastic(data, setup):
    paths = [str(data / f"small/images/{number % PICTURES}.jpg") for number in range(setup.samples(256))]
    setup.train(_loader(Albumented(paths), setup))


def basicsr_pairs(data, setup):
    options = {"phase": "train", "dataroot_gt": str(data / "gt"), "dataroot_lq": str(data / "lq"), "scale": 2}
    options |= {"io_backend": {"type": "disk"}, "gt_size": 128, "use_hflip": True, "use_rot": True}
    options |= {"batch_size_per_gpu": 4, "num_worker_per_gpu": setup.workers, "persistent_workers": setup.persistent}
    dataset = PairedImageDataset(options)
    dataset.paths *= max(setup.samples(64) // PICTURES, 1)
    setup.train(basicsr.data.build_dataloader(dataset, options, num_gpu=0, seed=0))


def yolo_trainer(data, setup):
    os.environ["YOLO_CONFIG_DIR"] = str(data)
    from ultralytics import YOLO  # It replaces functions of Pillow, OpenCV and torch, so only this job imports it.

    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_epoch_end", lambda trainer: setup.epoch_ends.append(time.perf_counter()))
    options = {"pretrained": False, "amp": False, "plots": False, "val": False, "save": False, "device": "cpu"}
    options |= {"workers": setup.workers, "fraction": min(setup.length, 1.0)}
    model.train(data=data / "data.yaml", project=os.getcwd(), epochs=setup.epochs, batch=8, imgsz=64, **options)


def yolo_preload(data, setup):
    os.environ["YOLO_CONFIG_DIR"] = str(data)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    paths = str(data / "large/images")
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 64, "cache": "ram"}), paths, 4, {"names": {0: "a"}}, "val")
    next(iter(DataLoader(dataset, 4, collate_fn=dataset.collate_fn)))


def monai_volumes(data, setup):
    steps = [monai.transforms.LoadImage(ensure_channel_first=True), monai.transforms.ScaleIntensity()]
    steps = monai.transforms.Compose(
        [*steps, monai.transforms.RandSpatialCrop(32), monai.transforms.NormalizeIntensity()]
    )
    paths = [str(data / "volumes/0.nii.gz")] * setup.samples(64)
    dataset = monai.data.Dataset(paths, steps)
    setup.train(setup.loader(dataset, 4, monai.data.DataLoader, shuffle=True))


class Hdf5Pictures(Dataset):
    def __init__(self, path, samples):
        self.path, self.samples, self.file = path, samples, None

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.file["pictures"][index % PICTURES][:64, :64].copy()


def gzipped_hdf5(data, setup):
    dataset = Hdf5Pictures(data / "pictures.h5", setup.samples(256))
    setup.train(_loader(dataset, setup))


class LmdbPictures(Dataset):
    def __init__(self, path, samples):
        self.environment, self.samples = lmdb.open(str(path), readonly=True, lock=False), samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        with self.environment.begin() as transaction:
            encoded = transaction.get(str(index % PICTURES).encode())
        return np.array(Image.open(io.BytesIO(encoded)).convert("RGB"))[:32, :32].copy()


def lmdb_pictures(data, setup):
    for name in [name for name in sys.modules if name.startswith("PIL.") and name.endswith("ImagePlugin")]:
        del sys.modules[name]  # As in a script that has opened no picture yet.
    Image.ID.clear()
    Image._initialized = 0
    setup.train(_loader(LmdbPictures(data / "lmdb", setup.samples(64)), setup))


def tensor_dataset(data, setup):
    rows = 512 * setup.samples(256)
    setup.train(_loader(TensorDataset(torch.rand(rows, 32), torch.rand(rows)), setup, 4096))


def pyg_graphs(data, setup):
    edges = torch.randint(20, (2, 40))
    graphs = [torch_geometric.data.Data(torch.rand(20, 8), edges, y=torch.ones(1)) for _ in range(1024)]
    graphs *= setup.samples(64) // 2
    setup.train(setup.loader(graphs, 512, torch_geometric.loader.DataLoader, shuffle=True))


def _augmented(picture):
    return v2.functional.pil_to_tensor(v2.ColorJitter(0.4, 0.4, 0.4, 0.1)(picture.convert("RGB")))


def _picture_table(samples):
    encoded = [{"bytes": _jpeg(number)} for number in range(PICTURES)]
    rows = {"image": [encoded[number % PICTURES] for number in range(samples)]}
    return datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())


def hugging_face_stream(data, setup):
    stream = _picture_table(setup.samples(192)).to_iterable_dataset(num_shards=4)
    stream = stream.map(lambda row: {"pixels": _augmented(row["image"])}, remove_columns="image")
    setup.train(setup.loader(stream))


class Chunks(litdata.StreamingDataset):
    def __getitem__(self, index):
        return _augmented(Image.open(io.BytesIO(super().__getitem__(index)["jpeg"])))


def litdata_stream(data, setup):
    dataset = Chunks(str(data / "chunks"), subsample=min(setup.length, 1.0))
    options = {"num_workers": setup.workers, "persistent_workers": setup.persistent}
    setup.train(litdata.StreamingDataLoader(dataset, batch_size=BATCH, **options))


class Texts(Dataset):
    """It tokenizes each text as it is asked for."""

    def __init__(self, samples):
        rng, words = np.random.default_rng(0), Tokenizer(models.BPE())
        self.text = " ".join(f"w{number:x}" for number in rng.integers(0, 50_000, 4000))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        words.train_from_iterator([self.text], trainers.BpeTrainer(vocab_size=60, show_progress=False))
        self.samples, self.tokenizer = samples, transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return {"input_ids": self.tokenizer(self.text)["input_ids"][:16], "labels": index % 2}


def hugging_face_trainer(data, setup, accumulation=1, evaluates=False):
    class EpochEnds(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            setup.epoch_ends.append(time.perf_counter())

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    options = {"save_strategy": "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    options |= {"dataloader_num_workers": setup.workers, "gradient_accumulation_steps": accumulation}
    options |= {"dataloader_persistent_workers": setup.persistent}
    options |= {"num_train_epochs": setup.epochs, "eval_strategy": "epoch" if evaluates else "no"}
    transformers.Trainer(
        transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes)),
        transformers.TrainingArguments("output", per_device_train_batch_size=BATCH, **options),
        train_dataset=Texts(setup.samples(192)),
        eval_dataset=datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 8, "labels": [0] * 8, "text": ["a"] * 8}),
        callbacks=[EpochEnds()],
    ).train()


class Annotations(Dataset):
    """Each sample is a row of a Hugging Face table, with many small lists, as a detector's polygons are."""

    def __init__(self, samples):
        self.samples, self.table = samples, datasets.Dataset.from_dict({"points": [[[1, 2]] * 4000]})

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return self.table[0]["points"]


def python_objects(data, setup):
    gc.unfreeze()  # As in any script, the collector sees all that was imported.
    dataset = Annotations(setup.samples(1024))
    setup.train(setup.loader(dataset, 64, collate_fn=len))
