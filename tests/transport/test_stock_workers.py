"""Our transport beneath stock iterators, as `FastLoading` puts it there. None of this needs Numba."""

import collections
import gc
import multiprocessing
import os
import resource
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_dataperf import FastLoading, TunedLoader
from lightning_dataperf.cache.storage import mapping
from lightning_dataperf.compat.workers import COUNTS_REFERENCES
from lightning_dataperf.loader.transport import arena, rows
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.util import memory_files
from lightning_dataperf.util.log import FallbackWarning
from tests import support

SHAPE = (3, 64, 64)
Pair = collections.namedtuple("Pair", "image label")


class Made(support.Numbers):
    def __init__(self, make, length=12):
        super().__init__(length)
        self.make, self.kept = make, []

    def sample(self, index):
        return self.make(self, torch.rand(SHAPE), index)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(SHAPE) for _ in range(7))


class InBatches(support.Numbers):
    def __getitems__(self, indices):
        return [torch.full(SHAPE, float(sum(indices))) for _ in indices]


def labelled(dataset, image, index):
    return image, index


def seen(batch):
    if isinstance(batch, torch.Tensor):
        return type(batch), batch.dtype, batch.shape, batch.stride(), batch.detach().numpy().tobytes()
    if isinstance(batch, (tuple, list, dict)):
        return type(batch), [seen(part) for part in (batch.items() if isinstance(batch, dict) else batch)]
    return repr(batch)


def loaded(dataset, batch_size=4, epochs=1, **options):
    support.seed()
    loader = DataLoader(dataset, batch_size, **{"num_workers": 1, **options})
    return [seen(batch) for _ in range(epochs) for batch in loader], torch.rand(()).item()


def assert_as_stock(dataset, **options):
    with FastLoading():
        ours = loaded(dataset, **options)
    assert ours == loaded(dataset, **options)


def slots():
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:dataperf " in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_in_a_slot(tensor):
    return any(tensor.data_ptr() in slot for slot in slots())


@pytest.mark.parametrize("persistent", [False, True])
def test_batches_and_seeds_are_the_stock_ones(persistent):
    assert_as_stock(Made(labelled, 18), epochs=2, num_workers=2, shuffle=True, persistent_workers=persistent)


@pytest.mark.forks
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Stream(), {"num_workers": 2}),
        (Stream(), {"batch_size": None}),
        (Subset(Made(labelled), [5, 3, 1, 7, 2]), {}),
        (Subset(InBatches(), range(8)), {}),
        (Made(labelled), {"collate_fn": lambda samples: [image.resize_(9, 64, 64)[:3] for image, _ in samples]}),
        (Made(labelled), {"worker_init_fn": torch.manual_seed, "prefetch_factor": 12, "batch_size": 1}),
        (Made(lambda *_: next(iter(DataLoader(Made(labelled), 2)))), {}),
    ],
    ids=["stream", "unbatched", "subset", "getitems", "collate_fn", "deep queue", "loader within"],
)
def test_any_loader_gives_the_stock_batches(dataset, options):
    assert_as_stock(dataset, **options)


SAMPLES = {
    "nested": lambda _, image, index: {"views": [image, image * 2], "pair": Pair(image + 1, index), "name": "a"},
    "twice": lambda _, image, index: (image, image, image[1]),
    "channels last": lambda _, image, index: image.view(64, 64, 3).permute(2, 0, 1)[None],
    "other type later": lambda _, image, index: image.double() if index % 4 == 2 else image,
    "other type first": lambda _, image, index: image if index % 4 else image.double(),
    "array later": lambda _, image, index: image.numpy() if index % 4 == 0 else image,
    "no boxes": lambda _, image, index: (image, torch.empty(0, 4)),
}


@pytest.mark.forks
@pytest.mark.parametrize("kind", SAMPLES)
def test_any_sample_gives_the_stock_batch(kind):
    assert_as_stock(Made(SAMPLES[kind]))


HANDLES = {
    "tensor": lambda sample: lambda image=sample[0]: image,
    "tuple": lambda sample: lambda: sample[0],
    "view": lambda sample: lambda view=sample[0][1:]: view,
    "array": lambda sample: partial(torch.from_numpy, sample[0].numpy()),
    "storage": lambda sample: partial(torch.empty(0).set_, sample[0].untyped_storage()),
    "weak reference": lambda sample: weakref.ref(sample[0]),
}


@pytest.mark.forks
@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("handle", HANDLES)
def test_a_dataset_that_changes_an_earlier_sample_changes_the_batch_as_in_stock(handle, is_view):
    def make(dataset, image, index):
        if index % 4 > 1:
            dataset.kept[-1]().add_(1)
        sample = image[:] if is_view else image, index
        if index % 4:
            dataset.kept.append(HANDLES[handle](sample))
        return sample

    assert_as_stock(Made(make, 4))


@pytest.mark.forks
@pytest.mark.skipif(not COUNTS_REFERENCES, reason="this torch cannot say who holds a tensor")
@pytest.mark.parametrize("is_view", [False, True])
def test_a_sample_is_in_its_batch_before_the_next_is_loaded(monkeypatch, is_view):
    def make(dataset, image, index):
        return {"images": [image[:] if is_view else image], "moved": len(moved)}

    moved, row = [], rows.Rows._row
    monkeypatch.setattr(rows.Rows, "_row", lambda *arguments: moved.append(None) or row(*arguments))
    monkeypatch.setattr(torch, "stack", None)
    with FastLoading():
        (batch,) = DataLoader(Subset(Made(make), range(4)), 4, num_workers=1)
    assert batch["moved"].tolist() == [0, 1, 2, 3] and is_in_a_slot(batch["images"][0])


@pytest.mark.forks
@pytest.mark.parametrize(
    "make",
    [lambda _, image, index: image[: 3 - (index == 2)], lambda _, image, index: (image, 1 // (index - 2))],
    ids=["uneven", "raises"],
)
def test_errors_are_the_stock_ones(make):
    def last_line():
        batches = iter(DataLoader(Made(make, 4), 4, num_workers=1))
        with pytest.raises((RuntimeError, ZeroDivisionError)) as caught:
            next(batches)
        assert not list(batches)
        return caught.type, str(caught.value).strip().splitlines()[-1]

    with FastLoading():
        ours = last_line()
    assert ours == last_line()


@pytest.mark.forks
def test_a_tensor_in_shared_memory_is_still_the_datasets_own():
    table = torch.zeros(2, *SHAPE).share_memory_()
    with FastLoading():
        for row in DataLoader(table, None, num_workers=1):
            row += 1
    assert table.eq(1).all()


def test_slots_are_reused_kept_batches_stay_and_nothing_is_left():
    gc.collect()
    descriptors, mapped = psutil.Process().num_fds(), len(slots())
    loader = DataLoader(Made(labelled, 120), 4, num_workers=1)
    with FastLoading():
        support.seed()
        kept = list(loader)
        addresses = {batch[0].data_ptr() for batch in loader if is_in_a_slot(batch[0])}
    assert 0 < len(addresses) <= 5 and is_in_a_slot(kept[0][0])
    assert list(map(seen, kept)) == loaded(loader.dataset)[0]
    del kept
    gc.collect()
    assert len(slots()) <= mapped
    assert psutil.Process().num_fds() <= descriptors + 3  # torch's own transport starts a server.


@pytest.mark.forks
def test_a_forked_child_keeps_its_batch_and_the_slot_comes_back_after_it():
    def check(image, expected):
        go.wait()
        os._exit(seen(image) != expected)

    go = multiprocessing.Event()
    with FastLoading():
        batches = iter(DataLoader(Made(labelled, 160), 4, num_workers=1))
        address, expected = (image := next(batches)[0]).data_ptr(), seen(image)
        (child := multiprocessing.Process(target=check, args=(image, expected))).start()
        del image
        meanwhile = [next(batches)[0].data_ptr() for _ in range(20)]
        go.set(), child.join()
        assert child.exitcode == 0 and address not in meanwhile and address in [each[0].data_ptr() for each in batches]


def test_workers_that_outlive_the_block_go_back_to_the_stock_transport():
    loader = DataLoader(Made(labelled), 4, num_workers=1, persistent_workers=True)
    with FastLoading():
        assert all(is_in_a_slot(images) for images, _ in loader)
    assert all(images.is_shared() for images, _ in loader)


def test_a_loader_that_has_the_tuners_transport_gives_the_same_batches():
    support.seed()
    with FastLoading(), TunedLoader(DataLoader(Stream(), 2, num_workers=1)) as loader:
        assert list(map(seen, loader)) == loaded(Stream(), 2)[0]


def test_with_no_memory_file_workers_keep_the_stock_transport(monkeypatch):
    with FastLoading(), pytest.warns(FallbackWarning, match="stock transport") as caught:  # noqa: PT031
        monkeypatch.setattr(memory_files, "create", lambda name: os.open("missing", os.O_RDONLY))
        ours = loaded(Made(labelled), num_workers=2)
    assert ours == loaded(Made(labelled), num_workers=2)
    assert [each.category for each in caught].count(FallbackWarning) == 1


@pytest.mark.forks
@pytest.mark.parametrize("failing", ["worker", "main process"])
def test_a_slot_that_cannot_be_mapped_loses_no_batch(monkeypatch, failing):
    view, main = mapping.shared_view, os.getpid()

    def limited(descriptor, offset, size):
        return None if offset and (os.getpid() == main) == (failing != "worker") else view(descriptor, offset, size)

    monkeypatch.setattr(mapping, "shared_view", limited)
    assert_as_stock(Made(labelled, 48))


@pytest.mark.forks
@pytest.mark.parametrize("tuned", [False, True])
def test_under_a_limit_on_address_space_slots_take_little_of_it_and_grow(monkeypatch, tuned):
    def mapped_bytes():
        return sum(map(len, slots()))

    limit = resource.getrlimit
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (1 << 40,) * 2 if kind == resource.RLIMIT_AS else limit(kind)
    )
    loader, before = DataLoader(Made(lambda _, image, index: image * 0 + index, 320), 32, num_workers=1), mapped_bytes()
    with TunedLoader(loader, 1, 1) if tuned else FastLoading() as entered:
        found = [
            (each[-1].mean().item(), is_in_a_slot(each), mapped_bytes()) for each in (entered if tuned else loader)
        ]
    means, in_slots, mapped = zip(*found, strict=True)
    assert means == tuple(range(31, 320, 32)) and in_slots[-1] and max(mapped) - before < 64 << 20


def test_packing_copies_overlapping_and_reversed_views_once_and_leaves_a_tensor_resizable():
    tensor, array = torch.arange(40_000.0), np.arange(40_000).reshape(200, 200)
    views = [tensor[:30_000], tensor[10_000:], tensor[15_000:16_000], array[::-1, 1:], array[5:9], np.array(3)]
    for room in (None, np.zeros(1 << 20, np.uint8)):
        arrived = unpack(packed := pack(views, arena.SlotWriter(room)), room)
        assert len(packed.blocks) == 3 and all(map(torch.equal, arrived[:3], views[:3]))
        assert all(map(np.array_equal, arrived[3:], views[3:])) and tensor.untyped_storage().resizable()
