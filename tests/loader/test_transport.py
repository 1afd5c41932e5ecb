"""Promise 3, and batches of any structure."""

import collections
import dataclasses
import gc
import os

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader.transport import arena
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.process import host
from tests.support import Numbers, children, column, retune

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Boxed:
    images: torch.Tensor
    extras: dict


class Marked(torch.Tensor):
    pass


class Large(Numbers):
    def sample(self, index):
        return torch.full((3, 200, 200), float(index)), index


def awkward(samples):
    images, labels = default_collate(samples)
    extras = {
        "pair": Pair(labels, [images[0, :, ::7], images.permute(0, 2, 3, 1)]),
        "same": images,
        "half": images.bfloat16(),
        "mask": images > 3,
        "scalar": labels[0],
        "empty": torch.empty(0, 3),
        "expanded": labels[:, None].expand(-1, 5),
        "sparse": torch.eye(3).to_sparse(),
        "marked": labels.as_subclass(Marked),
        "arrays": [images.numpy() + 1, np.asfortranarray(images[0, 0].numpy()), images.numpy()[:, :, ::2]],
        "words": np.array(["a", "bc"]),
        "picture": Image.new("L", (4, 4), int(labels[0])),
        "nothing": None,
    }
    return Boxed(images, extras)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, (Boxed, dict)):
        assert_same(*(list((part if isinstance(part, dict) else vars(part)).items()) for part in (ours, theirs)))
    elif isinstance(ours, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("workers", [0, 2])
def test_any_structure_arrives_as_it_was_made(said, workers):
    stock = DataLoader(Large(24), 4, collate_fn=awkward)
    with TunedLoader(stock, workers, workers) as loader:
        for ours, theirs in zip(loader, stock, strict=True):
            assert_same(ours, theirs)
            assert ours.extras["same"] is ours.images
            assert ours.extras["pair"].right[1].stride() == theirs.extras["pair"].right[1].stride()
    assert not said("not tuned")


@pytest.mark.parametrize("users_workers", [0, 1])
@pytest.mark.forks
def test_layout_and_type_are_those_of_the_users_loader(monkeypatch, users_workers):
    class Clips(Numbers):
        def sample(self, index):
            clip = torch.full((4, 32, 32, 3), float(index)).permute(0, 3, 1, 2)
            return clip, clip[0], torch.ones(5000, dtype=torch.float64 if index % 2 else torch.float32)

    retune(monkeypatch)
    stock = DataLoader(Clips(), 2, num_workers=users_workers)
    with TunedLoader(stock) as loader:
        for ours, theirs in zip(loader, list(stock), strict=True):
            assert [(part.stride(), part.dtype) for part in ours] == [(part.stride(), part.dtype) for part in theirs]


KEEP = {
    "batch": lambda batch: batch[0],
    "slice": lambda batch: batch[0][0, 1, 5:],
    "numpy": lambda batch: batch[0].numpy()[0],
    "detached": lambda batch: batch[0].detach().view(-1)[:10],
    "storage": lambda batch: torch.empty(0).set_(batch[0].untyped_storage())[:10],
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", KEEP)
def test_a_view_keeps_its_batch_even_after_close(keep, workers):
    with TunedLoader(DataLoader(Large(160), 4), workers, workers) as loader:
        kept = [KEEP[keep](batch) for batch in loader]
        list(loader)
    assert [float(view.reshape(-1)[3]) for view in kept] == list(range(0, 160, 4))


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_is_reused_once_a_batch_is_dropped(workers, monkeypatch):
    retune(monkeypatch, every=1000)  # On a busy machine the real policy deepens the prefetch, which takes more slots.
    labels, addresses = [], set()
    with TunedLoader(DataLoader(Large(400), 4), workers, workers) as loader:
        for images, label in loader:
            labels.append(label)
            addresses.add(images.data_ptr())
            assert any(start <= images.data_ptr() < end for start, end in arena_ranges())
    assert len(addresses) <= 8
    assert torch.cat(labels).tolist() == list(range(400))


def arena_ranges():
    with open("/proc/self/maps") as maps:
        return [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:dataperf" in line]


@pytest.mark.forks
def test_a_collate_fn_may_keep_what_it_made():
    class Delaying:
        previous = None

        def __call__(self, samples):
            previous, self.previous = self.previous, default_collate(samples)[0]
            return self.previous if previous is None else previous

    stock = [batch[0, 0, 0, 0].item() for batch in DataLoader(Large(80), 4, collate_fn=Delaying(), num_workers=1)]
    with TunedLoader(DataLoader(Large(80), 4, collate_fn=Delaying(), num_workers=1)) as loader:
        assert [batch[0, 0, 0, 0].item() for batch in loader] == stock


def test_batches_that_outgrow_their_slots_still_arrive(monkeypatch):
    class Growing(Numbers):
        def sample(self, index):
            return torch.full((50_000 * (index + 1),), index)

    monkeypatch.setattr(arena, "_WIDE_SLOT_BYTES", 1 << 20)
    with TunedLoader(DataLoader(Growing(20)), 2, 2) as loader:
        assert [(batch.numel(), batch[0, -1].item()) for batch in loader] == [(50_000 * (n + 1), n) for n in range(20)]


@pytest.mark.parametrize("free_bytes", [0, 16 << 20])
def test_little_memory_means_fewer_slots_and_the_same_batches(monkeypatch, free_bytes):
    monkeypatch.setattr(host.Host, "free_memory_bytes", lambda self: free_bytes)
    with TunedLoader(DataLoader(Large(), 4), min_workers=2) as loader:
        assert [batch[0][0, 0, 0, 0].item() for batch in list(loader)] == list(range(0, 48, 4))


def test_nothing_goes_to_dev_shm_and_close_frees_everything():
    def shm_files(process):
        folder = f"/proc/{process.pid}/fd"
        paths = (os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder))
        return {path for path in paths if "/dev/shm" in path and "__KMP_" not in path}  # LLVM's OpenMP keeps one.

    gc.collect()
    descriptors, mappings = psutil.Process().num_fds(), len(arena_ranges())
    inherited = shm_files(psutil.Process())
    with TunedLoader(DataLoader(Large(), 4), 2, 2) as loader:
        for batch in loader:
            assert not set().union(*map(shm_files, (psutil.Process(), *children()))) - inherited
            assert not batch[0].is_shared()
    del batch
    gc.collect()
    assert (psutil.Process().num_fds(), children()) == (descriptors, [])
    assert len(arena_ranges()) <= mappings


@pytest.mark.forks
def test_batches_that_do_not_pickle_are_loaded_in_the_main_process(said):
    with TunedLoader(DataLoader(Numbers(), 4, collate_fn=lambda samples: lambda: samples), min_workers=2) as loader:
        assert [value for batch in loader for value in batch()] == list(range(48))
    assert len(said("cannot leave a worker")) == 1


@given(
    st.lists(st.integers(0, 30), max_size=4),
    st.sampled_from([torch.uint8, torch.bool, torch.bfloat16, torch.int64, torch.complex64]),
    st.randoms(use_true_random=False),
    st.booleans(),
)
def test_packing_keeps_values_whatever_the_strides(shape, dtype, choose, copy):
    tensor = torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)
    tensor = tensor.permute(choose.sample(range(len(shape)), len(shape)))
    tensor = tensor[tuple(slice(choose.randrange(2), None, choose.randint(1, 3)) for _ in shape)]
    room = np.zeros(1 << 20, np.uint8)
    arrived = unpack(pack([tensor, tensor.conj()], arena.SlotWriter(room)), room, copy)
    if copy:
        room[:] = 0
    assert_same(arrived, [tensor, tensor.conj()])


class Filled(Numbers):
    def sample(self, index):
        return torch.full((10_000,), index)


@pytest.mark.forks
def test_a_batch_that_another_loaders_workers_inherited_is_not_overwritten():
    class Holding(Numbers):
        def sample(self, index):
            return int(self.batch[0, 0])

    holder = Holding(8)
    with TunedLoader(DataLoader(Filled(), 2, num_workers=1)) as loader:
        batches = iter(loader)
        holder.batch = next(batches)
        later = iter(TunedLoader(DataLoader(holder, num_workers=1)))
        holder.batch = None
        assert sum(1 for _ in batches) == 23
        assert column(later) == [0] * 8


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_no_view_to_autograd(workers):
    with TunedLoader(DataLoader(torch.zeros(8, 100_000), 4, num_workers=workers)) as loader, torch.no_grad():
        batches = list(loader)
    for batch in batches:
        batch.detach_().add_(torch.ones((), requires_grad=True))
    assert all(batch.requires_grad for batch in batches)
