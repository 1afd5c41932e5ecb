"""Leaving a loader alone is the last resort: these must all be loaded by workers."""

import http.server
import os
import random
import threading

import lightning.pytorch as pl
import numpy as np
import pytest
import requests
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.introspect.scan import scan_dataset
from tests.support import Numbers, Recorder, column, from_workers, retune, trainer

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Else importing it goes online.


class ImageFolder(Dataset):
    def __init__(self, folder, transform):
        pixels = np.random.default_rng(0).integers(0, 255, (24, 64, 64, 3), dtype=np.uint8)
        self.samples = [(folder / f"{number}.png", number) for number in range(24)]
        for path, number in self.samples:
            Image.fromarray(pixels[number]).save(path)
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        with Image.open(self.samples[index][0]) as image:
            return self.transform(image.convert("RGB"))


def random_transforms(folder):
    return ImageFolder(folder, lambda image: np.array(image.rotate(random.uniform(0, 90))) + np.random.randint(9))


def albumentations(folder):
    import albumentations as A

    steps = A.Compose([A.RandomCrop(32, 32), A.HorizontalFlip(), A.OneOf([A.GaussNoise(), A.ColorJitter()], p=1)])
    return ImageFolder(folder, lambda image: steps(image=np.array(image))["image"])


def pandas_table(folder):
    import pandas as pd

    class Table(Numbers):
        def sample(self, index):
            row = self.frame.iloc[index]
            return torch.tensor([row["x"], len(row["name"]), self.frame["x"][index], self.frame.loc[index, "x"]])

    table = Table(24)
    table.frame = pd.DataFrame({"x": np.arange(24.0), "name": [f"row {number}" for number in range(24)]})
    return table


def memory_map(folder, lazily=False):
    np.save(folder / "rows.npy", np.arange(24 * 5000, dtype=np.float32).reshape(24, -1))

    class Mapped(Numbers):
        rows = None

        def sample(self, index):
            if self.rows is None:
                self.rows = np.load(folder / "rows.npy", mmap_mode="r")
            return np.array(self.rows[index])

    dataset = Mapped(24)
    if not lazily:
        dataset.sample(0)
    return dataset


def npz_archive(folder):
    class Archived(Numbers):
        def sample(self, index):
            return self.archive["rows"][index]

    np.savez(folder / "rows.npz", rows=np.arange(24.0))
    dataset = Archived(24)
    dataset.archive = np.load(folder / "rows.npz")
    return dataset


def hugging_face(folder):
    import datasets

    datasets.Dataset.from_dict({"x": [[number, 1.0] for number in range(24)]}).save_to_disk(str(folder / "table"))
    return datasets.load_from_disk(str(folder / "table")).shuffle(seed=0, keep_in_memory=True).with_format("torch")


def hugging_face_with_transform(folder):
    return hugging_face(folder).with_transform(lambda rows: {"x": torch.tensor(rows["x"]) + torch.rand(())})


def with_pid(samples):
    return default_collate(samples), os.getpid()


@pytest.mark.parametrize(
    "make",
    [
        random_transforms,
        albumentations,
        pandas_table,
        memory_map,
        lambda folder: memory_map(folder, lazily=True),
        npz_archive,
        hugging_face,
        hugging_face_with_transform,
        lambda folder: Subset(TensorDataset(torch.arange(48.0)), range(24)),
        lambda folder: [{"number": number} for number in range(24)],
    ],
)
@pytest.mark.forks
def test_workers_load_it_and_give_what_the_main_process_does(tmp_path, said, make):
    def epochs(dataset, workers):
        with TunedLoader(DataLoader(dataset, 2, collate_fn=with_pid), workers, workers, seed=0) as loader:
            return zip(*loader, *loader, strict=True)

    expected, _ = epochs(make(tmp_path), 0)
    (tmp_path / "again").mkdir()
    batches, pids = epochs(make(tmp_path / "again"), 2)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert pids.count(os.getpid()) <= 6  # It loads each pass's first batch that draws from each of three generators.
    assert not said("not tuned")


@pytest.mark.forks
def test_an_http_session_gets_its_own_connection_in_each_worker(monkeypatch):
    class Echo(http.server.BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self):
            body = f"{self.path[1:]} {self.client_address[1]}".encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Remote(Numbers):
        def sample(self, index):
            return [*map(int, self.session.get(f"{self.url}/{index}", timeout=20).text.split()), os.getpid()]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server, requests.Session() as session:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session.trust_env = False
        dataset = Remote(120, 0.002)
        dataset.session, dataset.url = session, f"http://127.0.0.1:{server.server_port}"
        retune(monkeypatch, schedule=[(3, 2)])
        with TunedLoader(DataLoader(dataset, 2)) as loader:
            batches = list(loader)
        server.shutdown()
    ports, pids = column(batches, 1), column(batches, 2)
    assert column(batches, 0) == list(range(120))
    assert len(set(pids)) == len(set(ports)) == len(set(zip(ports, pids, strict=True))) == 4


def test_a_long_list_of_records_is_sampled_and_generators_beside_it_are_still_found():
    dataset = Numbers()
    dataset.records = [{"boxes": [{"corner": [number, 0]}] * 3} for number in range(15_000)]
    dataset.transform = [np.random.default_rng()]
    found = scan_dataset(dataset, None)
    assert found.generators == dataset.transform
    assert len(found.cells) < 500


def test_every_generator_of_very_many_parts_is_found(monkeypatch):
    monkeypatch.setattr("lightning_dataperf.introspect.scan.MAX_OBJECTS", 50)
    parts = [{"generator": random.Random()} for _ in range(300)]
    assert len(scan_dataset(parts, None).generators) == 300


def test_albumentations_repeats_no_draw_across_workers_or_epochs(tmp_path):
    with TunedLoader(DataLoader(Subset(albumentations(tmp_path), [0] * 24)), 3, 3) as loader:
        images = [batch.numpy().tobytes() for batch in (*loader, *loader)]
    assert len(set(images)) == 48


@pytest.mark.forks
def test_a_collate_method_of_the_datamodule_is_tuned_and_sees_the_epoch():
    class Data(pl.LightningDataModule):
        def collate(self, samples):
            return torch.tensor([self.trainer.current_epoch]), torch.tensor([os.getpid()])

        def train_dataloader(self):
            return DataLoader(Numbers(), 4, collate_fn=self.collate)

    model = Recorder()
    trainer(WorkerTuner(2, 2), max_epochs=3).fit(model, Data())
    assert column(model.batches, 0) == [0] * 12 + [1] * 12 + [2] * 12
    assert from_workers(model.batches)


def test_a_collate_method_that_reads_the_step_is_never_stale():
    class Model(Recorder):
        def collate(self, samples):
            return torch.tensor([self.global_step])

        def train_dataloader(self):
            return DataLoader(Numbers(), 2, collate_fn=self.collate)

    model = Model()
    trainer(WorkerTuner(2, 2), max_epochs=2).fit(model)
    assert column(model.batches) == list(range(48))
