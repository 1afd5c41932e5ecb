"""WebDataset, litdata, torchdata, h5py, LMDB and Polars."""

import io

import h5py
import litdata
import lmdb
import polars
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

from tests.libraries.files import SAMPLES
from tests.libraries.loaders.vision import image_folder_v1


def _decode(encoded):
    return to_tensor(Image.open(io.BytesIO(encoded)).convert("RGB"))


def _tar_samples(data):
    transform = transforms.Compose([transforms.RandomCrop(64), transforms.ToTensor()])
    shards = webdataset.WebDataset(str(data / "shards/{0..3}.tar"), shardshuffle=4, detshuffle=True, seed=0)
    return shards.decode("pil").to_tuple("jpg", "cls").map_tuple(transform, None)


def webdataset_loader(data, workers):
    return DataLoader(_tar_samples(data), 4, num_workers=workers)


def web_loader(data):
    return webdataset.WebLoader(_tar_samples(data).batched(3), batch_size=None, num_workers=2)


class Chunks(litdata.StreamingDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return _decode(sample["jpeg"]), sample["label"]


def litdata_loader(data, workers):
    return litdata.StreamingDataLoader(Chunks(str(data / "chunks"), shuffle=True), batch_size=4, num_workers=workers)


def stateful_loader(data, workers):
    return StatefulDataLoader(image_folder_v1(data, augment=True), 4, shuffle=True, num_workers=workers)


def epoch_then_resume(loader):
    """One epoch, and then the rest of it again from the state after its first batch."""
    for number, batch in enumerate(loader):
        if number == 0:
            state = loader.state_dict()
        yield batch
    loader.load_state_dict(state)
    yield from loader


class Hdf5Pictures(Dataset):
    """Opens its file on first use, so that each worker has its own handle."""

    def __init__(self, data):
        self.path, self.file = data / "stores/pictures.h5", None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.file["pictures"][index], index


class LmdbPictures(Dataset):
    """Opens its database as it is made, as torchvision's LSUN does."""

    def __init__(self, data):
        self.environment = lmdb.open(str(data / "stores/lmdb"), readonly=True, lock=False)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with self.environment.begin() as transaction:
            return _decode(transaction.get(str(index).encode())), index


class Events(Dataset):
    """Polars' thread pool does not survive a fork, so a forked worker hangs at its first query."""

    def __init__(self, data):
        self.table = polars.read_parquet(data / "stores/events.parquet")

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.table.filter(polars.col("user") == index).sort("amount")["amount"].to_numpy(writable=True), index
