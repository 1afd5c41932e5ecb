"""Pinned memory, device memory and events must be freed at once, and never by a forked worker's garbage collector."""

import dataclasses
import gc
import multiprocessing
from types import MappingProxyType

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, TunedLoader, WorkerTuner
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader.pinning import Mode, Pinner
from tests.simulated_cuda import SimulatedCuda
from tests.support import Numbers, Recorder, trainer


@pytest.fixture
def no_collections():
    """So that whatever is in a reference cycle stays, for the test to count and for a worker to trip over."""
    gc.disable()
    yield
    gc.enable()


class Collecting(Numbers):
    def sample(self, index):
        if index == 0 and get_worker_info():
            gc.collect()
        return {"images": [torch.full((2,), float(index))], "label": index}


class Forgetful(Recorder):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.most_alive = cuda, 0

    def training_step(self, batch, batch_index):
        self.batches.append(batch["label"].item())
        self.most_alive = max(self.most_alive, self.cuda.alive())
        self.cuda.launch(0.1)
        return self.weight.sum()


@pytest.mark.parametrize("tuned", [False, True])
def test_a_run_holds_a_few_batches_and_leaves_none_for_workers_to_free(cuda, no_collections, tuned):
    model, callbacks = Forgetful(cuda), [DataTimeMonitor(), AutoPinMemory(), *[WorkerTuner(1, 1)] * tuned]
    trainer(*callbacks, max_epochs=2).fit(model, DataLoader(Collecting(30), num_workers=1))
    assert model.batches == 2 * list(range(30)) and cuda.claims > 10
    assert 0 < model.most_alive <= 2 * 4, "two tensors each: the last batch, this one, the next, and its pinned copy"
    assert len(list(DataLoader(Collecting(1), num_workers=1))) == 1
    assert cuda.alive() == 0 and not cuda.faults()


def test_a_tuned_loader_that_is_dropped_leaves_nothing_for_workers_to_free(cuda, no_collections, monkeypatch):
    monkeypatch.setattr(cuda_api, "in_use", lambda: cuda)
    assert sum(1 for _ in TunedLoader(DataLoader(Collecting(4), pin_memory=True), max_workers=0)) == 4
    assert len(list(DataLoader(Collecting(1), num_workers=1))) == 1
    assert cuda.pins == 8 and cuda.alive() == 0 and not cuda.faults()


@dataclasses.dataclass
class Graph:
    """Knows which of its tensors belong on the device."""

    edges: torch.Tensor
    stays_on_host: torch.Tensor
    returns_itself: bool = True

    def pin_memory(self):
        self.edges = self.edges.pin_memory()
        return self if self.returns_itself else None


@pytest.mark.parametrize("returns_itself", [True, False])
@pytest.mark.parametrize("nested", [False, True])
def test_a_batchs_own_pin_memory_is_called_and_trusted(cuda, nested, returns_itself):
    graph = Graph(torch.ones(2), torch.ones(2), returns_itself)
    staged = next(Pinner(cuda, lambda starts_pass: Mode.PINNED).over(iter([{"graphs": [graph]} if nested else graph])))
    assert (staged["graphs"][0] if nested else staged) is graph
    assert (cuda.memory_of(graph.edges), cuda.memory_of(graph.stays_on_host)) == ("pinned", "pageable")


def test_the_simulated_device_runs_behind_the_host(cuda):
    moved, copied = cuda.copy_aside(lambda: torch.ones(2).to(cuda.device))
    assert moved.isnan().all() and not copied.query()
    with pytest.raises(RuntimeError, match="must be completed"):
        copied.elapsed_time(cuda.mark())
    cuda.claim(moved, copied)
    assert moved.tolist() == [1, 1] and cuda.alive() == 1
    del moved
    assert cuda.alive() == 0


def test_the_simulated_device_notices_a_forked_child(clock, tmp_path, monkeypatch):
    cuda = SimulatedCuda(clock, tmp_path / "faults")
    cuda.install(monkeypatch)
    held = [torch.ones(2).pin_memory(), cuda.mark()]
    child = multiprocessing.get_context("fork").Process(target=lambda: (cuda.launch(1), held.clear()))
    child.start()
    child.join()
    assert sorted(fault.removesuffix(" in a forked child") for fault in cuda.faults()) == [
        "a kernel was launched",
        "an event was freed",
        "pinned memory was freed",
    ]


class Boxes(torch.Tensor):
    """Loses its class when it is pinned, as torchvision 0.20's `BoundingBoxes` does."""

    def pin_memory(self):
        return self.as_subclass(torch.Tensor).pin_memory()


def test_a_tensor_whose_class_pinning_would_change_is_left_as_it_is(cuda):
    batch = [torch.ones(4).as_subclass(Boxes), torch.ones(4)]
    boxes, image = next(Pinner(cuda, lambda starts_pass: Mode.PINNED).over(iter([batch])))
    assert boxes is batch[0] and cuda.memory_of(image) == "pinned"


def test_the_pinning_thread_uses_one_of_torchs_threads_and_the_loop_keeps_its_own(cuda):
    class Counting:
        def pin_memory(self):
            self.threads = torch.get_num_threads()

    before, pinner = torch.get_num_threads(), Pinner(cuda, lambda starts_pass: Mode.PINNED)
    torch.set_num_threads(2)
    try:
        assert (pinner.begin(Counting(), Mode.PINNED).result().batch.threads, torch.get_num_threads()) == (1, 2)
    finally:
        pinner.close()
        torch.set_num_threads(before)


@pytest.mark.parametrize(("current", "reserved", "expected"), [(0, {3}, 3), (2, {0, 2}, 2), (1, set(), 1)])
def test_a_plain_loop_is_timed_on_the_device_that_holds_its_tensors(monkeypatch, current, reserved, expected):
    described = {"is_initialized": True, "current_device": current, "device_count": 4}
    for name, value in described.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "memory_reserved", reserved.__contains__)
    assert cuda_api.in_use().device.index == expected


def sparse_batches():
    dense = torch.eye(4)
    layouts = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))]
    return [*layouts, torch.nested.nested_tensor([dense[:1], dense], layout=torch.jagged)]


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_each_part_of_a_sparse_or_jagged_tensor_is_kept_for_the_steps_stream():
    coo, csr, csc, bsr, jagged = batch = sparse_batches()
    wanted = [coo._indices(), coo._values(), csr.crow_indices(), csr.col_indices(), csr.values(), csc.ccol_indices()]
    wanted += [csc.row_indices(), csc.values(), bsr.crow_indices(), bsr.col_indices(), bsr.values()]
    parts = cuda_api.recordable_parts({"graphs": batch})
    assert {part.data_ptr() for part in parts} >= {
        part.data_ptr() for part in (*wanted, jagged.values(), jagged.offsets())
    }
    assert all(type(part) is torch.Tensor and part.layout == torch.strided for part in parts)


class Opaque:
    def __init__(self, values):
        self.values = lambda: values

    def to(self, device, **options):
        return type(self)(self.values().to(device))


class Recordable(Opaque):
    def record_stream(self, stream):
        pass


@pytest.mark.parametrize(("kind", "memory"), [(Opaque, "pageable"), (Recordable, "device")])
def test_an_object_that_moves_itself_is_overlapped_only_if_it_can_record_a_stream(cuda, kind, memory):
    staged = next(Pinner(cuda, lambda starts_pass: Mode.OVERLAPPED).over(iter([[kind(torch.ones(2))]])))
    assert cuda.memory_of(staged[0].values()) == memory and staged[0].values().tolist() == [1, 1]
    assert cuda_api.recordable_parts(staged) == (staged if kind is Recordable else None)


def test_in_place_of_the_loaders_own_pinning_a_batch_has_the_types_that_torch_gives_it(cuda):
    def collate(rows):
        return torch.tensor(rows), range(2), MappingProxyType({"rows": torch.tensor(rows)})

    with TunedLoader(DataLoader(Numbers(2), 2, collate_fn=collate, pin_memory=True), max_workers=0) as loader:
        [batch] = loader
    stock = cuda.pin_as_stock(collate([0, 1]))
    assert [type(batch), *map(type, batch)] == [type(stock), *map(type, stock)] and batch[1] == [0, 1]
    assert cuda.memory_of(batch[2]["rows"]) == "pinned"
