"""The real seam. These skip without a device."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, TunedLoader, WorkerTuner
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader.pinning import Mode, Pinner
from lightning_dataperf.loader.tuning.policy import Policy
from tests.callbacks.test_auto_pin_memory import Custom
from tests.support import Numbers, Recorder, trainer, use_policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Images(Numbers):
    def sample(self, index):
        return torch.full((3, 224, 224), float(index))


def keep_the_device_busy():
    torch.cuda._sleep(40_000_000)  # Cycles: about 25 ms.


def test_a_wait_that_the_device_does_not_feel_is_not_counted():
    monitor = DataTimeMonitor()
    trainer(monitor, accelerator="cuda", devices=1).fit(Recorder(keep_the_device_busy), DataLoader(Numbers(100, 0.005)))
    assert monitor.report().clock == "cuda"
    assert monitor.report().loops["train"].data_time.p50_s < 0.0025


def test_a_wait_that_idles_the_device_is_counted():
    monitor = DataTimeMonitor()
    trainer(monitor, accelerator="cuda", devices=1).fit(Recorder(), DataLoader(Numbers(30, 0.02)))
    assert monitor.report().loops["train"].data_time.p50_s > 0.019


def test_the_monitor_never_synchronises_within_an_epoch(monkeypatch):
    """torch's own debug mode misses a wait for an event."""

    def synchronize(event, inner=torch.cuda.Event.synchronize):
        waited_at.append(len(model.batches))
        inner(event)

    class Strict(Recorder):
        def on_train_batch_start(self, batch, batch_index):
            torch.cuda.set_sync_debug_mode("error" if batch_index < 19 else "default")

    model, waited_at = Strict(keep_the_device_busy), []
    monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)
    try:
        trainer(DataTimeMonitor(), accelerator="cuda", devices=1).fit(model, DataLoader(Numbers(20), pin_memory=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(model.batches) == 20 and set(waited_at) <= {20}


def test_the_tuner_sees_the_step_and_not_its_launch(monkeypatch):
    class Listening(Policy):
        def observe(self, seen):
            steps_s.extend(filter(None, [seen.step_s]))

    steps_s = []
    use_policy(Listening, monkeypatch.setattr)
    trainer(WorkerTuner(), accelerator="cuda", devices=1).fit(
        Recorder(keep_the_device_busy), DataLoader(Numbers(30, 0.1))
    )
    assert steps_s and min(steps_s) > 0.01


def test_custom_objects_are_pinned():
    pinner = Pinner(cuda_api.cuda(), lambda starts_pass: Mode.PINNED)
    assert next(pinner.over(iter([Custom(torch.ones(4))]))).values_.is_pinned()


def test_a_tuned_loader_honours_pin_memory():
    with TunedLoader(DataLoader(Images(), 4, pin_memory=True), 2) as loader:
        assert all(batch.is_pinned() for batch in loader)


@pytest.mark.parametrize("tuner", [[], [WorkerTuner(2)]])
def test_every_mode_delivers_the_right_values_while_the_device_is_busy(said, tuner):
    class Summing(Recorder):
        def training_step(self, batch, batch_index):
            keep_the_device_busy()
            self.batches.append(torch.stack([batch.min(), batch.max()]))

    model = Summing()
    trainer(AutoPinMemory(), *tuner, accelerator="cuda", devices=1).fit(
        model, DataLoader(Images(4800), 16, num_workers=2)
    )
    assert torch.stack(model.batches).tolist() == [[first, first + 15] for first in range(0, 4800, 16)]
    assert said("overlapped")


def test_a_dataset_with_a_cuda_tensor_is_left_alone(said):
    dataset = Numbers()
    dataset.table = torch.zeros(1, device="cuda")
    with TunedLoader(DataLoader(dataset, 4), 2) as loader:
        assert len(list(loader)) == 12
    assert said("tensor on cuda")


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("layout", ["coo", "csr", "jagged"])
def test_a_sparse_batch_is_not_overwritten_while_the_device_reads_it(layout):
    def batch(number):
        dense = torch.eye(256) * number
        if layout == "jagged":
            return torch.nested.nested_tensor([dense[:100], dense[100:]], layout=torch.jagged)
        return dense.to_sparse() if layout == "coo" else dense.to_sparse_csr()

    sums = []
    for moved in Pinner(cuda_api.cuda(), lambda starts_pass: Mode.OVERLAPPED).over(map(batch, range(1, 41))):
        keep_the_device_busy()
        sums.append(moved.values().sum())
    assert moved.is_cuda and torch.stack(sums).tolist() == [256 * number for number in range(1, 41)]
