"""A resumed run is the run that never stopped."""

import os
import shutil
import signal
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_dataperf import ExactResume, TunedLoader, WorkerTuner
from tests import support
from tests.resume.support import (
    Augmented,
    DrawingAsItGoes,
    Model,
    Reshuffling,
    Saved,
    Stream,
    assert_exact,
    assert_goes_on,
    fit,
)

A_FEW = ["step-2", "step-4", "epoch-4", "step-6"]
"""Within each of two epochs of four steps, and on both sides of the first one's end."""


@pytest.fixture(autouse=True)
def nothing_is_in_doubt(said):
    yield
    assert not said("not exact")


def tuned():
    return [WorkerTuner(min_workers=1)]


def shuffled(**options):
    return DataLoader(Augmented(), 3, shuffle=True, **options)


def with_validation(**options):
    return shuffled(**options), DataLoader(Augmented(4), 2, **options)


def test_from_every_step_validation_and_epoch_end():
    assert_exact(with_validation, val_check_interval=2, num_sanity_val_steps=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_run_that_is_not_interrupted_is_the_stock_one(workers):
    def loaders():
        return tuple(DataLoader(Augmented(seed=1), 3, shuffle=True, num_workers=workers) for _ in range(2))

    ours, stock = fit(loaders), fit(loaders, exact=False)
    assert (ours.seen, ours.weights) == (stock.seen, stock.weights)


LOADERS = {
    "workers": lambda: shuffled(num_workers=2),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(torch.initial_seed())),
    "weighted": lambda: DataLoader(Augmented(), 3, sampler=WeightedRandomSampler(torch.arange(1.0, 13), 12)),
    "set_epoch": lambda: DataLoader(Augmented(), 3, sampler=DistributedSampler(range(12), 1, 0), num_workers=1),
    "cumulative": lambda: DataLoader(Augmented(), 3, sampler=Reshuffling()),
    "as it goes": lambda: DataLoader(Augmented(), batch_sampler=DrawingAsItGoes()),
    "as it goes, ahead": lambda: DataLoader(Augmented(), batch_sampler=DrawingAsItGoes(), num_workers=1),
    "stream": lambda: DataLoader(Stream(), 3),
    "stream with workers": lambda: DataLoader(Stream(), 3, num_workers=2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_any_seeded_loader_alone(name):
    assert_exact(LOADERS[name], only=A_FEW)


@pytest.mark.parametrize("name", ["workers", "cumulative", "as it goes, ahead", "stream with workers"])
def test_any_seeded_loader_with_the_tuner(name):
    assert_exact(LOADERS[name], tuned, only=["epoch-4", "step-6"])


def test_the_tuner_with_validation_and_persistent_workers():
    def loaders():
        return with_validation(num_workers=1, persistent_workers=True)

    assert_exact(loaders, tuned, only=["step-2", "validation-6"], val_check_interval=2)


def test_a_tuned_loader_under_the_trainer():
    assert_exact(lambda: TunedLoader(shuffled(), max_workers=0), only=A_FEW)


def test_gradient_accumulation():
    assert_exact(shuffled, accumulate_grad_batches=3)


def test_a_schedule_that_follows_validation():
    whole = assert_exact(
        with_validation, only=["step-8", "validation-8", "epoch-8"], model=lambda: Model(plateau=True), max_epochs=3
    )
    assert whole.trainer.optimizers[0].param_groups[0]["lr"] < 0.01


def test_a_limit_on_steps_and_batches():
    assert_exact(shuffled, max_epochs=-1, max_steps=7, limit_train_batches=3, only=["step-3", "epoch-3", "step-5"])


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
@pytest.mark.parametrize("callbacks", [list, lambda: [WorkerTuner(max_workers=0)]], ids=["alone", "tuned"])
def test_combined_loaders(mode, callbacks):
    def loaders():
        return CombinedLoader(
            {"long": DataLoader(Augmented(), 2, True), "short": DataLoader(Augmented(4), 2, True)}, mode
        )

    assert_exact(loaders, callbacks, only=["step-1", "step-3"] if mode == "min_size" else ["step-3", "step-10"])


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize(("name", "callbacks"), [("cumulative", list), ("workers", list), ("workers", tuned)])
def test_a_schedule_that_asks_for_the_number_of_steps(name, callbacks):
    assert_exact(LOADERS[name], callbacks, only=A_FEW, model=OneCycle)


class Logging(Model):
    def __init__(self):
        super().__init__(plateau=True)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch, batch_index):
        loss = super().training_step(batch, batch_index)
        self.log("val_loss", loss, on_step=True, on_epoch=True, batch_size=batch_index + 1)
        self.log("largest", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.total.update(loss.detach())
        self.log("total", self.total, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        self.seen.append([logged[name].item() for name in ("val_loss", "val_loss_epoch", "largest", "total")])


def test_what_an_epoch_has_logged_so_far_counts_at_its_end():
    assert_exact(shuffled, lambda: [pl.callbacks.EarlyStopping("largest")], only=A_FEW, model=Logging, max_epochs=3)


class Reloading(Model):
    """Each call of `train_dataloader` takes another part of the data, at random."""

    def train_dataloader(self):
        chosen = torch.randperm(12)[: 6 + self.current_epoch].tolist()
        return DataLoader(torch.utils.data.Subset(Augmented(seed=0), chosen), 3, shuffle=True)


@pytest.mark.parametrize("every", [1, 2])
def test_loaders_that_are_built_anew(every):
    options = {"model": Reloading, "reload_dataloaders_every_n_epochs": every, "max_epochs": 3}
    assert_exact(tuple, only=["epoch-2", "step-3", "step-6"], **options)


class Curriculum(Model):
    """Gives the dataset a generator for each epoch: a new one, or the old one in the state that it first had."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def on_train_epoch_start(self):
        dataset = self.trainer.train_dataloader.dataset
        if self.in_place:
            dataset.own.bit_generator.state = np.random.default_rng(0).bit_generator.state
        else:
            dataset.own = np.random.default_rng(self.current_epoch)
        self.lr_schedulers().step()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("callbacks", [list, lambda: [WorkerTuner(max_workers=0)]], ids=["alone", "tuned"])
def test_the_epochs_first_hooks_run_again_and_change_the_learning_rate_once(callbacks, in_place):
    assert_exact(shuffled, callbacks, only=A_FEW, model=lambda: Curriculum(in_place), max_epochs=3)


def test_a_late_first_validation_of_a_dataset_that_training_draws_from_too():
    def loaders():
        return DataLoader(dataset := Augmented(), 3, shuffle=True), DataLoader(dataset, 6)

    assert_exact(loaders, lambda: [WorkerTuner(max_workers=0)], only=A_FEW, check_val_every_n_epoch=2)


@pytest.mark.parametrize("name", ["cumulative", "as it goes", "stream"])
def test_repeated_resumes(name):
    def loaders():
        return LOADERS[name](), DataLoader(Augmented(2), 2)

    options = {"val_check_interval": 2}
    run = whole = fit(loaders, **options)
    before = 0
    for number, moment in enumerate(["step-1", "step-2", "validation-2", "step-4", "epoch-4", "step-5", "step-7"]):
        start = Saved(run.at(moment).path, before := before + run.at(moment).seen)
        run = fit(loaders, start=start, folder=str(number), **options)
        assert_goes_on(run, whole, start)


class Interrupt(pl.Callback):
    def __init__(self, hook, action, step=6):
        def interrupt(trainer, *arguments):
            if trainer.global_step == step:
                action(trainer)

        setattr(self, hook, interrupt)


def crash(trainer):
    raise KeyError("pre-empted")


def stop(trainer):
    trainer.should_stop = True


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("hook", "action", "done", "options"),
    [
        ("on_train_batch_end", lambda trainer: None, 6, {"max_steps": 6}),
        ("on_train_batch_end", stop, 6, {}),
        ("on_train_batch_end", terminate, 6, {}),
        ("on_before_backward", crash, 6, {}),
        ("on_validation_batch_end", crash, 6, {"val_check_interval": 2}),
    ],
    ids=["max_steps", "should_stop", "SIGTERM", "within a step", "within validation"],
)
@pytest.mark.parametrize(
    "train", [lambda: DataLoader(Augmented(seed=0), 3, True), LOADERS["stream"]], ids=["", "stream"]
)
def test_a_checkpoint_that_is_saved_after_the_run_has_ended(hook, action, done, options, train):
    def loaders():
        return train(), DataLoader(support.Features(4), 2)

    settings = {"val_check_interval": options.get("val_check_interval", 1.0)}
    whole = fit(loaders, **settings)
    support.seed()
    model, callbacks = Model(), [ExactResume(), Interrupt(hook, action)]
    trainer = support.trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0, **options)
    try:
        trainer.fit(model, *loaders())
    except (KeyError, SystemExit):
        assert action in (crash, terminate)
    trainer.save_checkpoint("last.ckpt")
    start = Saved(whole.saved[0].path.parent.with_name("last.ckpt"), whole.at(f"step-{done}").seen)
    assert_goes_on(fit(loaders, start=start, **settings), whole, start)


class Logged(Augmented):
    def sample(self, index):
        os.makedirs(f"loaded/{index}", exist_ok=True)  # Unlike a file, that leaves the loader elastic.
        return super().sample(index)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, 3)])
def test_an_elastic_loader_takes_another_worker_count_and_loads_no_skipped_sample(before, after):
    def run(workers, **options):
        tuner = WorkerTuner(min_workers=workers, max_workers=workers)
        return fit(lambda: DataLoader(Logged(24), 3, shuffle=True, num_workers=workers), tuner, **options)

    whole = run(before, max_epochs=1)
    shutil.rmtree("loaded")
    resumed = run(after, start=whole.at("step-5"), max_epochs=1)
    assert_goes_on(resumed, whole, whole.at("step-5"))
    wanted = {index for _, _, parts in resumed.seen for index in parts[0][1]}
    assert len(wanted) == 9 and set(map(int, os.listdir("loaded"))) == wanted


def test_reading_up_to_the_place_shows_a_progress_bar(capsys):
    assert_exact(LOADERS["workers"], only=["step-2"])
    assert "Reading train up to the checkpoint" in capsys.readouterr().err


class Counting:
    """A loader with its own state, which must not be read up to its place."""

    def __init__(self):
        self.position, self.loaded = 0, []

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            self.loaded.append(self.position)
            yield torch.rand(3, 4), torch.tensor([self.position])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_loader_with_its_own_state_loses_no_batch_that_lightning_took_early():
    whole, loader = assert_exact(Counting, only=A_FEW), Counting()
    fit(lambda: loader, start=whole.at("step-6"))
    assert loader.loaded == [3, 4]


class TakesUpItsStateLate(Counting):
    """Its state is where its last pass stopped, and a loaded one counts from the next pass's first batch."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 4:
            self.position += 1
            yield torch.ones(3, 4), torch.tensor([self.position])

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


def test_a_stream_that_was_saved_at_its_end_has_its_next_epoch():
    assert_exact(TakesUpItsStateLate, only=A_FEW, max_epochs=3)


def test_a_sized_loader_with_its_own_state_loses_no_batch_to_an_exception():
    class Sized(Counting):
        def __len__(self):
            return 4

    whole = fit(Sized, max_epochs=1)
    trainer = support.trainer(ExactResume(), Interrupt("on_before_backward", crash, step=2))
    support.seed()
    with pytest.raises(KeyError):
        trainer.fit(Model(), Sized())
    trainer.save_checkpoint("last.ckpt")
    start = Saved(Path("last.ckpt"), 2)
    assert_goes_on(fit(Sized, start=start, max_epochs=1), whole, start)


def test_slurms_requeue_saves_a_state_that_resumes(monkeypatch):
    def requeue(trainer):
        os.kill(os.getpid(), signal.SIGUSR1)

    def loader():
        return DataLoader(Augmented(seed=0), 3, shuffle=True)

    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda command: 0)
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    whole = fit(loader, Interrupt("on_before_backward", requeue), plugins=[SLURMEnvironment()])
    assert_goes_on(fit(loader, start=Saved(Path("hpc_ckpt_1.ckpt"), 6)), whole, Saved(Path("requeued"), 6))


def test_lightning_may_delete_a_loaders_iterator():
    class Deleting(pl.Callback):
        def on_train_end(self, trainer, module):
            del trainer.train_dataloader._iterator

    loader = shuffled(num_workers=1, persistent_workers=True)
    support.trainer(ExactResume(), Deleting()).fit(Model(), loader)
    assert loader._iterator is None


@pytest.mark.slow
def test_two_ranks():
    done = support.run_script("resuming_ranks.py")
    assert "exact on both ranks" in done.stdout and "not exact" not in done.stderr
    assert "the number of ranks changed" in done.stdout and "8 steps on one rank" in done.stdout
