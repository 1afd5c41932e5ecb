"""Writes the small data files that the cases read, each in its library's real format."""

import io
import json
import shutil

import datasets
import h5py
import lmdb
import nibabel
import numpy as np
import polars
import rasterio
import soundfile
import webdataset
from lhotse import CutSet, Recording, SupervisionSegment
from litdata.streaming import Cache
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_geometric.datasets import TUDataset

SAMPLES = 24
WORDS = [f"word{number}" for number in range(50)]


def write_all(folder):
    for write in (pictures, pairs, volumes, rasters, graphs, texts, shards, chunks, stores, speech, detection):
        (folder / write.__name__).mkdir(parents=True)
        write(folder / write.__name__)


def pixels(number, side=96):
    return np.random.default_rng(number).integers(0, 256, (side, side, 3), np.uint8)


def jpeg(number):
    encoded = io.BytesIO()
    Image.fromarray(pixels(number)).save(encoded, "JPEG")
    return encoded.getvalue()


def _put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def pictures(folder):
    """Each picture is a class of its own, so its label identifies it.

    `copies` holds one picture many times, as it does in the other folders. There, random numbers that repeat give
    batches that repeat.
    """
    for number in range(SAMPLES):
        _put(folder / f"distinct/{number:02}/picture.jpg", jpeg(number))
        _put(folder / f"copies/{number:02}/picture.jpg", jpeg(0))
    rows = {"image": [{"bytes": jpeg(number)} for number in range(SAMPLES)], "label": range(SAMPLES)}
    table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    table.save_to_disk(folder / "arrow")


def pairs(folder):
    for name, numbers in ("distinct", range(SAMPLES)), ("copies", [0] * SAMPLES):
        for quality, side in ("gt", 96), ("lq", 48):
            (folder / name / quality).mkdir(parents=True)
            for place, number in enumerate(numbers):
                Image.fromarray(pixels(number)).resize((side, side)).save(folder / name / quality / f"{place:02}.png")


def detection(folder):
    for number in range(SAMPLES):
        _put(folder / f"images/{number:02}.jpg", jpeg(number))
        _put(folder / f"labels/{number:02}.txt", f"{number % 2} 0.5 0.5 {0.3 + number / 50} 0.4\n".encode())
    description = {"path": str(folder), "train": "images", "val": "images", "names": ["cat", "dog"]}
    (folder / "data.yaml").write_text(json.dumps(description))
    _put(folder / "Ultralytics/Arial.ttf", b"")  # In its settings folder. It downloads this font unless it finds one.
    from ultralytics.data import YOLODataset

    # It writes its settings and its index of labels on first use, which must not be in two tests at once.
    YOLODataset(str(folder / "images"), data={"names": dict(enumerate(description["names"]))})


def volumes(folder):
    for name in "distinct", "copies":
        (folder / name).mkdir()
    for number in range(SAMPLES):
        volume = np.random.default_rng(number).random((20, 20, 20), np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([1, 1, 2 + number, 1])), folder / f"distinct/{number}.nii.gz")
        shutil.copy(folder / "distinct/0.nii.gz", folder / f"copies/{number}.nii.gz")


def rasters(folder):
    for number in range(4):
        layout = {"width": 256, "height": 256, "count": 3, "dtype": "uint8", "compress": "deflate"}
        with rasterio.open(
            folder / f"{number}.tif", "w", "GTiff", transform=rasterio.Affine.scale(2), **layout
        ) as file:
            file.write(pixels(number, 256).transpose(2, 0, 1))


def graphs(folder):
    """Rings of growing size, in the text format of the TU datasets."""
    edges, owners = [], []
    for number in range(SAMPLES):
        first, size = len(owners) + 1, 5 + number
        edges += [(first + node, first + (node + 1) % size) for node in range(size)]
        owners += [number + 1] * size
    tables = {"A": edges, "graph_indicator": owners, "graph_labels": range(SAMPLES), "node_labels": np.mod(owners, 3)}
    (folder / "RINGS/raw").mkdir(parents=True)
    for name, table in tables.items():
        np.savetxt(folder / f"RINGS/raw/RINGS_{name}.txt", table, "%d", ", ")
    TUDataset(str(folder), "RINGS")  # Processes them.


def texts(folder):
    rng = np.random.default_rng(0)
    rows = {"text": [" ".join(rng.choice(WORDS, 20 + number)) for number in range(SAMPLES)]}
    datasets.Dataset.from_dict({**rows, "label": np.arange(SAMPLES) % 2}).save_to_disk(folder / "arrow")
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def shards(folder):
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=SAMPLES // 4, verbose=0) as writer:
        for number in range(SAMPLES):
            writer.write({"__key__": f"{number:02}", "jpg": jpeg(number), "cls": number})


def chunks(folder):
    writer = Cache(str(folder), chunk_size=4)  # What `litdata.optimize` writes with, less its spawned processes.
    for number in range(SAMPLES):
        writer[number] = {"jpeg": jpeg(number), "label": number}
    writer.done()
    writer.merge()


def stores(folder):
    with h5py.File(folder / "pictures.h5", "w") as file:
        stack = np.stack([pixels(number) for number in range(SAMPLES)])
        file.create_dataset("pictures", data=stack, chunks=(1, *stack.shape[1:]), compression="gzip")
    with lmdb.open(str(folder / "lmdb")) as environment, environment.begin(write=True) as transaction:
        for number in range(SAMPLES):
            transaction.put(str(number).encode(), jpeg(number))
    rows = np.arange(100 * SAMPLES)
    polars.DataFrame({"user": rows % SAMPLES, "amount": np.sin(rows)}).write_parquet(folder / "events.parquet")


def speech(folder):
    cuts = []
    for number in range(SAMPLES):
        soundfile.write(folder / f"{number}.wav", np.random.default_rng(number).uniform(-0.5, 0.5, 8000), 16000)
        cut = Recording.from_file(folder / f"{number}.wav").to_cut()
        language = "de" if number % 4 == 0 else "en"
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=WORDS[number], language=language)]
        cuts.append(cut)
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
