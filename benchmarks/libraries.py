"""The same datasets through SPDL and `torchdata.nodes`. Both keep the sampler's order, as the other sides do."""

from dataclasses import dataclass

from spdl.dataloader import get_pytorch_dataloader
from spdl.pipeline import PipelineBuilder
from torch.utils.data import BatchSampler, Dataset, RandomSampler, SequentialSampler, default_collate
from torchdata import nodes


@dataclass
class Fetch:
    dataset: Dataset

    def __call__(self, indices):
        return default_collate([self.dataset[index] for index in indices])


def batches(dataset, batch_size, shuffle):
    return BatchSampler((RandomSampler if shuffle else SequentialSampler)(dataset), batch_size, drop_last=False)


class SpdlThreads:
    def __init__(self, sampler, fetch, threads):
        self.batches, self.fetch, self.threads = sampler, fetch, threads

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        builder = PipelineBuilder().add_source(self.batches)
        builder.pipe(self.fetch, concurrency=self.threads, output_order="input").add_sink(2 * self.threads)
        pipeline = builder.build(num_threads=self.threads, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()


def spdl(dataset, batch_size, shuffle, workers, kind):
    if kind == "threads":
        return SpdlThreads(batches(dataset, batch_size, shuffle), Fetch(dataset), workers)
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


LOADERS = {"SPDL": spdl, "torchdata.nodes": Nodes}
SETTINGS = {"threads": (1, 2, 4, 8, 16), "processes": (2, 4, 8)}
