"""The same datasets through SPDL, `torchdata.nodes` and Grain. All keep the sampler's order, as the other sides do."""

import multiprocessing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import grain
import numpy as np
import torch
from grain._src.python.dataset.transformations import process_prefetch
from grain._src.python.dataset.transformations.batch import make_batch
from spdl.dataloader import get_pytorch_dataloader
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess
from torch.utils.data import BatchSampler, Dataset, RandomSampler, SequentialSampler, default_collate
from torchdata import nodes

ARENA_BUFFER = 3
GRAIN_SHARED_BYTES = 2**20
"""Grain makes a shared-memory file for each array, so smaller ones go through its pipe."""

# Grain always spawns, so each of its workers would import torch and Lightning again. Let it fork, as the others do.
process_prefetch.mp = SimpleNamespace(get_context=lambda method: multiprocessing.get_context("fork"))


@dataclass
class Fetch:
    dataset: Dataset

    def __call__(self, indices):
        return default_collate([self.dataset[index] for index in indices])


def batches(dataset, batch_size, shuffle):
    return BatchSampler((RandomSampler if shuffle else SequentialSampler)(dataset), batch_size, drop_last=False)


class Epochs:
    """Cuts an endless stream into epochs, so that its workers stay and load across each epoch's end."""

    def __init__(self, stream, length):
        self.stream, self.length, self.taken = stream, length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        while self.taken % self.length:  # The rest of an epoch that was cut short, as the sanity check's is.
            self.take()
        for _ in range(self.length):
            yield self.take()

    def take(self):
        self.taken += 1
        return next(self.stream)


def spdl_builder(sampler, fetch, threads):
    builder = PipelineBuilder().add_source(sampler, continuous=True)
    return builder.pipe(fetch, concurrency=threads, output_order="input").add_sink(2 * threads)


def spdl_threads(sampler, fetch, threads):
    pipeline = spdl_builder(sampler, fetch, threads).build(num_threads=threads, use_thread_output_queue=True)
    with pipeline.auto_stop():
        while True:
            yield from pipeline.get_iterator()


def spdl_arena(sampler, fetch, threads, batch_bytes):
    """Threads in one subprocess, whose batches arrive as views of a pool of shared memory."""
    source = run_pipeline_in_subprocess(
        spdl_builder(sampler, fetch, threads).get_config(),
        num_threads=threads,
        use_thread_output_queue=True,
        mp_context="fork",
        initializer=partial(torch.set_num_threads, 1),
        buffer_size=ARENA_BUFFER,
        arena=SharedMemorySegmentPool(batch_bytes + 4096, ARENA_BUFFER + 4),  # And those being written or held.
    )
    while True:
        yield from source


def spdl(dataset, batch_size, shuffle, workers, kind):
    sampler, fetch = batches(dataset, batch_size, shuffle), Fetch(dataset)
    if kind == "threads":
        return Epochs(spdl_threads(sampler, fetch, workers), len(sampler))
    if kind == "arena threads":
        batch_bytes = batch_size * sum(field.nbytes for field in fetch([0]))
        return Epochs(spdl_arena(sampler, fetch, workers, batch_bytes), len(sampler))
    settings = {"num_workers": workers, "multiprocessing_context": "fork", "in_order": True}
    return get_pytorch_dataloader(dataset, batch_size, shuffle, **settings)


class Nodes:
    """With a length, which Lightning needs to validate at each epoch's end, and with no state for it to save."""

    def __init__(self, dataset, batch_size, shuffle, workers, kind):
        self.batches, method = batches(dataset, batch_size, shuffle), {"threads": "thread", "processes": "process"}
        settings = {"method": method[kind], "multiprocessing_context": "fork", "snapshot_frequency": 0}
        mapped = nodes.ParallelMapper(nodes.SamplerWrapper(self.batches), Fetch(dataset), workers, **settings)
        self.loader = nodes.Loader(mapped)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.loader)


@dataclass
class GrainFetch:
    """Stacks straight into shared memory, as Grain's `batch` does before `mp_prefetch`, but keeps the batches whole."""

    dataset: Dataset
    shared: bool

    def __call__(self, indices):
        samples = [[np.asarray(field) for field in self.dataset[index]] for index in indices]
        return [self.stack(column) for column in zip(*samples, strict=True)]

    def stack(self, column):
        if self.shared and len(column) * column[0].nbytes >= GRAIN_SHARED_BYTES:
            return make_batch(column, output_to_shared_memory=True)
        return np.stack(column)


def grain_stream(dataset, batch_size, shuffle, workers, kind):
    indices = grain.MapDataset.range(len(dataset))
    indices = indices.shuffle(seed=0) if shuffle else indices
    loaded = indices.batch(batch_size, batch_fn=list).repeat().map(GrainFetch(dataset, kind == "processes"))
    if kind == "threads":
        stream = loaded.to_iter_dataset(grain.ReadOptions(workers, 2 * workers))
    else:
        stream = grain.experimental.WithOptionsIterDataset(
            loaded.to_iter_dataset(grain.ReadOptions(0, 0)),
            grain.experimental.DatasetOptions(min_shm_size=GRAIN_SHARED_BYTES),
        ).mp_prefetch(grain.MultiprocessingOptions(workers, 2), lambda index, count: torch.set_num_threads(1))
    for batch in stream:
        yield [torch.from_numpy(field) for field in batch]


def grain_loader(dataset, batch_size, shuffle, workers, kind):
    return Epochs(grain_stream(dataset, batch_size, shuffle, workers, kind), len(batches(dataset, batch_size, shuffle)))


LOADERS = {"SPDL": spdl, "torchdata.nodes": Nodes, "Grain": grain_loader}
THREADS, PROCESSES = (1, 2, 4, 8, 16), (2, 4, 8)
SETTINGS = {
    "SPDL": {"threads": THREADS, "processes": PROCESSES, "arena threads": THREADS},
    "torchdata.nodes": {"threads": THREADS, "processes": PROCESSES},
    "Grain": {"threads": (0, *THREADS), "processes": PROCESSES},
}
