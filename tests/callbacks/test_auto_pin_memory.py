"""The logic, on a CPU, through the seam. `tests/gpu` needs a device."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner
from lightning_dataperf.loader.tuning.pin_trial import PinTrial
from lightning_dataperf.util.log import FallbackWarning
from tests.support import Draws, Features, Net, Numbers, Recorder, column, seed, trainer, weights

MODES = {"pageable": "plain", "pinned": "pinned", "device": "overlapped"}


class Simulated(Recorder):
    """Its step takes as long as `costs` says for the way in which the batch came."""

    def __init__(self, cuda, costs):
        super().__init__()
        self.cuda, self.costs, self.modes = cuda, costs, []

    def training_step(self, batch, batch_index):
        values = getattr(batch, "values_", batch)
        self.modes.append(MODES[self.cuda.memory_of(values)])
        self.cuda.launch(self.costs[self.modes[-1]])
        return super().training_step(values, batch_index)


GAINS = {"plain": 0.1, "pinned": 0.08, "overlapped": 0.06}


@pytest.mark.parametrize(
    ("costs", "kept", "message"),
    [
        (GAINS, "overlapped", "pinning, with the copy overlapped, makes a step 40% shorter"),
        ({"plain": 0.1, "pinned": 0.08, "overlapped": 0.09}, "pinned", "pinning makes a step 20% shorter"),
        ({"plain": 0.1, "pinned": 0.1, "overlapped": 0.1}, "plain", "your wait is not in the copy"),
        ({"plain": 0.1, "pinned": 0.12, "overlapped": 0.13}, "plain", "100 ms plain, 120 ms pinned, 130 ms overlapped"),
    ],
)
def test_each_is_kept_only_if_it_measures_faster(cuda, said, costs, kept, message):
    model = Simulated(cuda, costs)
    trainer(AutoPinMemory()).fit(model, DataLoader(Numbers(150)))
    assert set(model.modes[100:]) == {kept}
    assert column(model.batches) == list(range(150))
    assert len(said()) == 1 and message in said()[0]
    assert cuda.syncs == 0


@dataclasses.dataclass(frozen=True, slots=True)
class Custom:
    values_: torch.Tensor


def test_custom_batch_objects_are_pinned(cuda):
    model = Simulated(cuda, {"plain": 0.1, "pinned": 0.05, "overlapped": 0.05})
    model.transfer_batch_to_device = lambda batch, *args: batch
    trainer(AutoPinMemory()).fit(model, DataLoader(Numbers(120), collate_fn=lambda rows: Custom(torch.tensor(rows))))
    assert model.modes[-1] == "pinned"


def test_a_transfer_hook_of_the_users_always_gets_a_host_batch(cuda):
    class Hooked(Simulated):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    model = Hooked(cuda, GAINS)
    trainer(AutoPinMemory()).fit(model, DataLoader(Numbers(120)))
    assert set(model.modes) == {"plain", "pinned"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("tuned", [True, False])
def test_with_workers_the_next_batch_is_staged_during_the_step(cuda, order, tuned):
    class Waiting(Simulated):
        def training_step(self, batch, batch_index):
            pinner = self.trainer.train_dataloader._pinner
            if batch_index > 100 and pinner._helper:
                pinner._helper.submit(int).result()
                ahead.append(last_pinned[0] - batch_index)
            return super().training_step(batch, batch_index)

    def pin(tensor):
        last_pinned[0] = tensor.item()
        return tensor.pin_memory()

    ahead, last_pinned, model, cuda.pin = [], [None], Waiting(cuda, GAINS), pin
    callbacks = [AutoPinMemory(), WorkerTuner(2, 2)][::order] if tuned else [AutoPinMemory()]
    trainer(*callbacks).fit(model, DataLoader(Numbers(200), num_workers=0 if tuned else 2))
    assert column(model.batches) == list(range(200))
    assert set(ahead) <= {0, 1} and 1 in ahead


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.forks
def test_it_changes_no_draw_and_no_weight(cuda, workers):
    class Noisy(Features):
        def sample(self, index):
            return super().sample(index)[0] + Draws().sample(index).sum().float() / 100, index

    def fit(*callbacks):
        seed()
        model = Net()
        trainer(*callbacks, max_epochs=3).fit(model, DataLoader(Noisy(), shuffle=True, num_workers=workers))
        return weights(model)

    assert fit(AutoPinMemory(), DataTimeMonitor()) == fit()
    assert cuda.claims


def test_a_loaders_state_still_reaches_the_checkpoint(cuda):
    class Stateful(DataLoader):
        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state):
            pass

    saved = []
    model = Recorder(lambda: saved.append(run.fit_loop.state_dict()["state_dict"]["combined_loader"]))
    run = trainer(AutoPinMemory())
    run.fit(model, Stateful(Numbers(1)))
    assert saved == [[{"position": 7}]]


def test_a_failure_to_pin_costs_one_warning_and_no_batch(cuda):
    cuda.pin = lambda tensor: 1 / 0
    model = Recorder()
    with pytest.warns(FallbackWarning, match="pinning failed") as warned:
        trainer(AutoPinMemory()).fit(model, DataLoader(Numbers(60), num_workers=1))
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert column(model.batches) == list(range(60))


def test_with_no_accelerator_it_says_so_once_and_touches_nothing(said):
    stock = DataLoader(Numbers(), 4)
    loaders = []
    model, run = Recorder(lambda: loaders.append(run.train_dataloader)), trainer(AutoPinMemory(), max_epochs=2)
    run.fit(model, stock)
    run.test(Recorder(), stock, verbose=False)
    assert set(loaders) == {stock}
    assert len(said()) == 1 and "needs a CUDA accelerator" in said()[0]


def test_the_trial_runs_again_once_a_wait_that_hid_the_copy_is_gone():
    trial, verdicts = PinTrial([0, 1]), []
    for step in range(600):
        mode, timed = trial.next_step()
        if timed and (verdict := trial.record(mode, 1.0 if step < 200 else [0.1, 0.05][mode])):
            verdicts.append(verdict.mode)
    assert verdicts == [0, 1]
