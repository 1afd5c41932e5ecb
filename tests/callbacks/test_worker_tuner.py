import os
import warnings

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner
from lightning_dataperf.loader import fetch
from lightning_dataperf.util.log import FallbackWarning
from tests.support import (
    RETAKEN,
    Draws,
    Features,
    Located,
    Net,
    Numbers,
    Recorder,
    children,
    column,
    from_workers,
    retune,
    script_times,
    seed,
    trainer,
    weights,
)


def shuffled(length=48, **options):
    return DataLoader(Features(length), 4, shuffle=True, **options)


class Reloading(pl.LightningDataModule):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def train_dataloader(self):
        return shuffled(32 + 8 * self.trainer.current_epoch, **self.options)

    def val_dataloader(self):
        return DataLoader(Features(12), 4, **self.options)


SETUPS = {
    "plain": lambda **o: ({}, (shuffled(**o), DataLoader(Features(20), 4, **o))),
    "limits": lambda **o: (
        {"limit_train_batches": 7, "limit_val_batches": 2, "val_check_interval": 3, "accumulate_grad_batches": 2},
        (shuffled(**o), [DataLoader(Features(20), 4, **o), DataLoader(Features(9), 2, **o)]),
    ),
    "steps": lambda **o: ({"max_steps": 17}, (shuffled(generator=torch.Generator().manual_seed(1), **o),)),
    "cycling": lambda **o: ({}, (CombinedLoader({"a": shuffled(**o), "b": shuffled(12, **o)}, "max_size_cycle"),)),
    "combined, reloaded": lambda **o: (
        {"reload_dataloaders_every_n_epochs": 1},
        (CombinedLoader({"a": shuffled(**o)}),),
    ),
    "reloaded": lambda **o: ({"reload_dataloaders_every_n_epochs": 1}, (Reloading(**o),)),
}


@pytest.mark.parametrize("users", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("setup", SETUPS)
def test_final_weights_are_bit_identical(monkeypatch, setup, users):
    def fit(*callbacks):
        seed()
        model, (options, data) = Net(), SETUPS[setup](**users)
        trainer(*callbacks, max_epochs=3, **options).fit(model, *data)
        return model.seen, model.evaluated, weights(model)

    retune(monkeypatch)
    tuner = WorkerTuner()
    assert fit(DataTimeMonitor(), tuner, AutoPinMemory()) == fit()
    assert len({decision.workers for decision in tuner.decisions}) > 2


def test_a_waiting_run_gets_workers_by_itself(said, monkeypatch):
    script_times(monkeypatch, asleep_s=0.04, step_s=0.005)
    model, monitor, tuner = Recorder(), DataTimeMonitor(), WorkerTuner(max_workers=6)
    trainer(monitor, tuner).fit(model, DataLoader(Located(400), 4))
    assert column(model.batches, 0) == list(range(400))
    assert tuner.decisions[0].workers >= 4 and 0 < tuner.decisions[0].step < 20
    assert max(decision.workers for decision in tuner.decisions) <= 6
    assert monitor.report().decisions == tuner.decisions
    assert said("train: to start here next time, use DataLoader(..., num_workers=")
    assert said("Keep tuning on if the dataset holds an open file or a random generator")
    assert not children()


def test_persistent_workers_last_through_epochs_and_validation_runs():
    class Validating(Recorder):
        def validation_step(self, batch, batch_index):
            self.batches.append(batch)

    model = Validating()
    loaders = [DataLoader(Located(), 4, num_workers=1, persistent_workers=True) for _ in range(2)]
    trainer(WorkerTuner(1, 1), max_epochs=4).fit(model, *loaders)
    assert len(set(column(model.batches, 1))) == 2


def test_a_change_in_on_train_epoch_start_reaches_the_first_batch():
    class Shifted(Numbers):
        def sample(self, index):
            return self.shift

    class Curriculum(Recorder):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.shift = self.current_epoch

    model = Curriculum()
    trainer(WorkerTuner(2, 2), max_epochs=3).fit(model, DataLoader(Shifted(8), 2))
    assert column(model.batches) == [0] * 8 + [1] * 8 + [2] * 8


def test_nothing_is_loaded_past_the_batch_limit(tmp_path):
    class Logging(Numbers):
        def sample(self, index):
            (tmp_path / f"loaded-{index}").touch()
            return index

    trainer(WorkerTuner(2, 2), limit_train_batches=5).fit(Recorder(), DataLoader(Logging()))
    assert len(list(tmp_path.glob("loaded-*"))) == 5


class Collecting(Recorder):
    def training_step(self, batch, batch_index):
        self.batches += torch.cat(batch).flatten().tolist()
        return self.weight.sum()

    def validation_step(self, batch, batch_index):
        self.batches += batch.flatten().tolist()


def augmented(*callbacks, ckpt_path=None, torch_seed=0, **options):
    seed(torch_seed)
    model = Collecting()
    run = trainer(*callbacks, max_epochs=3, val_check_interval=4, **options)
    run.fit(model, [DataLoader(Draws(32), 4), DataLoader(Draws(12), 4)], DataLoader(Draws(8), 4), ckpt_path=ckpt_path)
    return model.batches


def test_no_draw_repeats_in_a_run_and_decisions_change_none(monkeypatch):
    expected = augmented(WorkerTuner(max_workers=0))
    assert len(set(expected)) == len(expected)
    assert augmented(WorkerTuner(max_workers=0, seed=1)) != expected
    retune(monkeypatch)
    assert augmented(WorkerTuner()) == expected


def test_predicting_again_draws_afresh():
    class Echo(Recorder):
        def predict_step(self, batch, batch_index):
            return batch

    def thrice():
        seed()
        run = trainer(WorkerTuner())
        return torch.cat([torch.cat(run.predict(Echo(), DataLoader(Draws(8), 4))) for _ in range(3)]).flatten().tolist()

    assert len(set(thrice())) == 72
    assert thrice() == thrice()


def test_a_resumed_run_draws_what_the_whole_run_did():
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    whole = augmented(WorkerTuner(), saver, enable_checkpointing=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        rest = augmented(WorkerTuner(2), ckpt_path="saved/epoch=0.ckpt", num_sanity_val_steps=0, torch_seed=1)
    assert len(rest) > 400 and rest == whole[-len(rest) :]


def test_a_run_resumed_within_an_epoch_repeats_no_draw():
    saver, model = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1), Recorder()
    trainer(WorkerTuner(), saver, enable_checkpointing=True).fit(model, DataLoader(Draws(), 4))
    resumed = Recorder()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        trainer(WorkerTuner()).fit(resumed, DataLoader(Draws(), 4), ckpt_path="saved/step=5.ckpt")
    assert column(resumed.batches) == column(model.batches[5 - RETAKEN :])


def fit_and_save(*callbacks):
    run = trainer(*callbacks)
    run.fit(Recorder(), DataLoader(Numbers(), 4))
    run.save_checkpoint("saved.ckpt")


def resume(*callbacks):
    model = Recorder()
    trainer(*callbacks, max_epochs=2).fit(model, DataLoader(Located(), 4), ckpt_path="saved.ckpt")
    assert column(model.batches, 0) == list(range(48))
    return model


@pytest.mark.forks
def test_a_resumed_run_starts_from_what_it_learned(monkeypatch):
    retune(monkeypatch, schedule=[(3, 4)])
    fit_and_save(WorkerTuner())
    stored = torch.load("saved.ckpt", weights_only=True)["callbacks"]["WorkerTuner"]
    assert stored == {"format": 1, "loaders": {"train": {"workers": 3, "prefetch": 4}}}
    retune(monkeypatch, every=1000)
    for tuner, expected in ((WorkerTuner(), 3), (WorkerTuner(max_workers=2), 2)):
        assert resume(tuner).batches[-1][1][0] != os.getpid()
        assert [(d.step, d.workers, d.prefetch_factor) for d in tuner.decisions] == [(12, expected, 4)]


def test_checkpoints_resume_with_and_without_our_callbacks():
    fit_and_save(DataTimeMonitor(), WorkerTuner(2), AutoPinMemory())
    with pytest.warns(UserWarning, match="WorkerTuner"):
        resume()
    fit_and_save()
    resume(DataTimeMonitor(), WorkerTuner(2), AutoPinMemory())


@pytest.mark.parametrize("state", [{"format": 2}, {"format": 1, "loaders": {"train": {"workers": -1}}}, {"x": 1}])
def test_state_that_cannot_be_read_is_set_aside(said, state):
    tuner = WorkerTuner()
    tuner.load_state_dict(state)
    assert tuner.state_dict()["loaders"] == {}
    assert said("tunes afresh")


def test_predict_keeps_its_batch_indices(monkeypatch):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *args):
            written.append((prediction.tolist(), batch_indices))

    written = []
    retune(monkeypatch)
    predictions = trainer(WorkerTuner(), Writer()).predict(Net(), DataLoader(Features(), 4))
    assert column(predictions) == list(range(48))
    assert len(written) == 12 and all(values == indices for values, indices in written)


def test_a_step_that_fetches_for_itself():
    class Fetching(Recorder):
        def training_step(self, dataloader_iter):
            self.batches.append(next(dataloader_iter)[0])

    model = Fetching()
    trainer(WorkerTuner(2), max_epochs=2).fit(model, DataLoader(Numbers(), 4))
    assert column(model.batches) == 2 * list(range(48))


def test_the_users_combined_loader_gets_its_loaders_back():
    stock = shuffled()
    combined = CombinedLoader({"a": stock})
    trainer(WorkerTuner(1)).fit(Net(), combined)
    assert combined.iterables == {"a": stock}


def test_other_loaders_are_left_alone_with_one_line(said):
    class Stateful(DataLoader):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    run = trainer(WorkerTuner(2), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    run.fit(Recorder(), {"stateful": Stateful(Numbers()), "range": range(48)})
    assert len(said()) == 2 and said("saves its own state") and said("it is a range")


def test_the_users_exception_passes_and_the_workers_stop():
    error = KeyError("mine")

    def work():
        raise error

    with pytest.raises(KeyError) as caught:
        trainer(DataTimeMonitor(), WorkerTuner(2)).fit(Recorder(work), DataLoader(Numbers(), 4))
    assert caught.value is error
    assert not children()


def test_our_own_failure_at_set_up_costs_one_warning(monkeypatch):
    monkeypatch.setattr(fetch, "scan_dataset", lambda *args: 1 / 0)
    model = Recorder()
    with pytest.warns(FallbackWarning) as warned:
        trainer(WorkerTuner(2), max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model, DataLoader(Numbers(), 4))
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert column(model.batches) == 2 * list(range(48))


def test_it_works_under_pytorch_lightning():
    class Legacy(pytorch_lightning.LightningModule):
        def train_dataloader(self):
            return DataLoader(Located(), 4)

        def training_step(self, batch, batch_index):
            batches.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    batches = []
    options = {"namespace": pytorch_lightning, "enable_checkpointing": True}
    trainer(DataTimeMonitor(), WorkerTuner(2), AutoPinMemory(), **options).fit(Legacy())
    assert column(batches, 0) == list(range(48))
    assert from_workers(batches)
