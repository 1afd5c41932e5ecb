"""Hooks that run again change nothing twice, and Lightning's finders and fine-tuning work beside a resume."""

import copy
import time

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, BatchSizeFinder, LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split

from lightning_dataperf import ExactResume, WorkerTuner
from lightning_dataperf.callbacks.resume import attributes
from tests import support
from tests.resume.support import Augmented, Model, Saved, SaveEverywhere, assert_exact, assert_goes_on, fit

MOMENTS = ["step-2", "epoch-4", "step-6", "step-8", "step-10"]


class Scaled(Augmented):
    scale = 1.0

    def sample(self, index):
        return super().sample(index)[0] * self.scale, index


def shuffled():
    return DataLoader(Scaled(seed=0), 3, shuffle=True)


class Annealing(Model):
    """Its hook changes each kind of thing that a checkpoint holds, and hands one of them to the dataset."""

    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("table", torch.ones(1000))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.level = self.steps_this_epoch = 0

    def on_train_epoch_start(self):
        self.temperature.mul_(0.5)
        self.table = self.table * 0.9
        self.unsaved.fill_(self.current_epoch + 1)
        self.layers[0].weight.data.mul_(0.9)
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"].zero_()
        self.trainer.optimizers[0].param_groups[0]["eps"] *= 10
        self.level, self.steps_this_epoch = self.level + 1, 0
        self.trainer.train_dataloader.dataset.scale = self.temperature.item() + self.level

    def training_step(self, batch, batch_index):
        self.steps_this_epoch += 1
        return super().training_step(batch, batch_index) * self.table.mean() * self.unsaved * self.steps_this_epoch

    def on_save_checkpoint(self, checkpoint):
        checkpoint["counts"] = self.level, self.steps_this_epoch

    def on_load_checkpoint(self, checkpoint):
        self.level, self.steps_this_epoch = checkpoint.pop("counts")


def test_weights_buffers_optimisers_and_saved_attributes_change_once(said):
    assert_exact(shuffled, only=MOMENTS, model=Annealing, max_epochs=3)
    assert not said("not exact")


class Curriculum(pl.Callback):
    def __init__(self):
        self.level, self.history = 0, torch.zeros(100)

    def on_train_epoch_start(self, trainer, module):
        self.level += 1
        self.history += 1
        trainer.train_dataloader.dataset.scale = self.level

    def on_train_batch_start(self, trainer, module, batch, index):
        batch[0].mul_(self.history.mean())

    def state_dict(self):
        return {"level": self.level, "history": self.history}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_callbacks_state_changes_once_and_reaches_the_dataset():
    assert_exact(shuffled, lambda: [Curriculum()], only=MOMENTS, max_epochs=3)


class SelfTaught(Model):
    """Its hook makes a layer, a tensor, the sampler's weights and a setting of the dataset's from the weights."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)

    def on_train_epoch_start(self):
        loader, weight = self.trainer.train_dataloader, self.layers[0].weight.detach()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)
        self.anchors, self.own = [weight.clone(), weight.repeat(50, 1)], list(self.parameters())
        loader.dataset.scale = weight.sum().item()
        loader.sampler.weights = (weight.flatten().repeat(500)[:12] * 1e4).sin().abs().double()

    def training_step(self, batch, batch_index):
        pull = sum((self.layers[0].weight.mean() - each.mean()).square() for each in self.anchors)
        return super().training_step(batch, batch_index) * self.teacher(batch[0]).mean() + pull


def weighted():
    return DataLoader(Scaled(seed=0), 3, sampler=WeightedRandomSampler(torch.ones(12), 12))


def test_what_a_hook_makes_from_the_weights_is_that_of_the_epochs_start(said):
    whole = assert_exact(weighted, only=MOMENTS, model=SelfTaught, max_epochs=3)
    again = fit(weighted, start=whole.at("step-5"), model=SelfTaught, max_epochs=3).at("step-7")
    twice = fit(weighted, start=again, model=SelfTaught, max_epochs=3, folder="twice")
    assert_goes_on(twice, whole, whole.at("step-7"))
    assert not said("not exact")


def test_a_value_that_is_too_large_is_named_if_it_comes_out_differently(said, monkeypatch):
    monkeypatch.setattr(attributes, "MAX_BYTES", 620)
    whole = fit(weighted, model=SelfTaught)
    fit(weighted, start=whole.at("step-6"), model=SelfTaught)
    assert len(said("not exact")) == len(said("train.sampler.weights")) == 1


class Scheduled(Model):
    """Its hook builds on the last epoch's values, which nothing saves."""

    def __init__(self):
        super().__init__()
        self.weight, self.drop, self.settings, self.size = 1.0, torch.nn.Dropout(0.1), {"gain": 1.0}, 12
        self.drop.settings, self.hparams.shift = self.settings, 0.0
        self.register_buffer("table", torch.ones(100), persistent=False)
        self.data = Scaled(seed=0)

    def train_dataloader(self):
        return DataLoader(torch.utils.data.Subset(self.data, range(self.size)), 3, shuffle=True)

    def on_train_epoch_start(self):
        self.weight *= 0.5
        self.drop.p += 0.1
        self.settings["gain"] *= 1.5
        self.hparams.shift += 1
        self.table.mul_(0.9)
        self.size -= 3
        self.began = time.monotonic()
        if self.current_epoch == 0:
            self.data.scale = 3.0

    def training_step(self, batch, batch_index):
        inputs = self.drop(batch[0]) * self.drop.settings["gain"] * self.table.mean() + self.hparams.shift
        return super().training_step([inputs, batch[1]], batch_index) * self.weight


@pytest.mark.parametrize("reload", [0, 1])
def test_attributes_that_a_hook_builds_on_come_back_from_any_checkpoint(said, reload):
    options = {"model": Scheduled, "max_epochs": 3, "reload_dataloaders_every_n_epochs": reload}
    whole = assert_exact(tuple, only=["step-2", "epoch-4", "step-6", "step-8"], **options)
    now = time.monotonic()
    assert fit(tuple, start=whole.saved[-3], **options).trainer.lightning_module.began > now
    assert not said("not exact")


def test_an_object_that_an_earlier_epoch_made_is_named(said):
    class Switching(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 0:
                self.trainer.train_dataloader.dataset.transform = torch.nn.Tanh()

    whole = fit(shuffled, model=Switching)
    assert_goes_on(fit(shuffled, start=whole.at("step-2"), model=Switching), whole, whole.at("step-2"))
    assert not said("not exact")
    fit(shuffled, start=whole.at("epoch-4"), model=Switching)
    assert len(said("not exact")) == len(said("train.dataset.transform")) == 1


class TwoParts(Model):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2))

    def training_step(self, batch, batch_index):
        return super().training_step([self.backbone(batch[0]), batch[1]], batch_index)

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore:The provided params to be frozen")
def test_a_backbone_stays_unfrozen(said):
    def loaders():
        return shuffled(), DataLoader(Augmented(2, seed=0), 2)

    moments = ["step-2", "step-6", "validation-8", "epoch-8", "step-10"]
    assert_exact(loaders, lambda: [BackboneFinetuning(1)], only=moments, model=TwoParts, max_epochs=3)
    assert not said("not exact")


def test_weight_averaging_counts_each_epoch_once():
    def averaging():
        return [pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2, device=None)]

    assert_exact(shuffled, averaging, only=["step-6", "step-10", "epoch-12"], max_epochs=4)


class Searched(Model):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.01, 3

    def train_dataloader(self):
        return DataLoader(Augmented(24, seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Augmented(2, seed=0), 2)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # It sets up the loaders before any finder does.
        return torch.optim.SGD(self.parameters(), lr=self.lr)

    def on_train_start(self):
        if any(isinstance(each, SaveEverywhere) for each in self.trainer.callbacks):
            self.seen.clear()


FINDERS = {
    "learning rate": lambda: [LearningRateFinder(num_training_steps=14, early_stop_threshold=None)],
    "batch size": lambda: [BatchSizeFinder(max_trials=2, steps_per_trial=2)],
}


@pytest.mark.parametrize("finder", FINDERS)
def test_a_run_with_a_finder_is_the_stock_one_and_resumes_exactly(said, finder):
    stock, whole = (fit(tuple, *FINDERS[finder](), model=Searched, exact=exact) for exact in (False, True))
    assert (whole.seen, whole.weights) == (stock.seen, stock.weights) and len(whole.seen) >= 6
    for start in (whole.saved[1], whole.saved[-3]):
        assert_goes_on(fit(tuple, *FINDERS[finder](), model=Searched, start=start), whole, start)
    assert not said("not exact")


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_lightnings_tuner_may_come_before_both_runs(said, search):
    def run(start=None):
        support.seed()
        model, saver = Searched(), SaveEverywhere("again" if start else "whole")
        trainer = support.trainer(
            ExactResume(), WorkerTuner(max_workers=0), saver, max_epochs=2, enable_checkpointing=True
        )
        getattr(Tuner(trainer), search)(model, **({"num_training": 14} if search == "lr_find" else {"max_trials": 2}))
        trainer.fit(model, ckpt_path=start and start.path)
        return model, saver.saved

    whole, saved = run()
    resumed, _ = run(saved[1])
    assert resumed.seen == whole.seen[2:] and support.weights(resumed) == support.weights(whole)
    assert not said("not exact")


def test_a_finder_within_the_run_leaves_it_all_its_batches():
    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def run(exact):
        return fit(tuple, EachEpoch(num_training_steps=3, update_attr=False), model=Searched, exact=exact, max_epochs=3)

    assert run(True).seen == run(False).seen


@pytest.mark.parametrize(("finder", "epoch"), [("learning rate", 0), ("learning rate", 1), ("batch size", 0)])
def test_a_finder_in_the_interrupted_epochs_hook_keeps_its_first_result(said, finder, epoch):
    class InHook(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == epoch:
                seen, module.seen = module.seen, []
                FINDERS[finder]()[0].on_fit_start(trainer, module)
                module.seen = seen

    options = {"model": Searched, "max_epochs": 3}
    whole = fit(tuple, InHook(), **options)
    ends = [number + 1 for number, each in enumerate(whole.saved) if each.path.stem.startswith("epoch")]
    first, end = [0, *ends][epoch : epoch + 2]
    step = next(each for each in whole.saved[first:] if each.path.stem.startswith("step"))
    for start in (step, whole.saved[end - 2], whole.saved[end]):
        assert_goes_on(fit(tuple, InHook(), start=start, **options), whole, start)
    assert not said("not exact")


def test_a_metric_whose_state_is_a_list_covers_the_whole_epoch():
    class Ranking(Model):
        def __init__(self):
            super().__init__()
            self.area = torchmetrics.classification.BinaryAUROC()

        def training_step(self, batch, batch_index):
            self.area.update(batch[0][:, 0].float(), batch[1] % 2)
            self.log("area", self.area, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_index)

        def on_train_epoch_end(self):
            self.seen.append(self.trainer.callback_metrics["area"].item())

    assert_exact(shuffled, only=["step-2", "step-4"], model=Ranking)


def test_a_step_that_has_moved_batch_norms_statistics_is_said_to_run_again(said):
    class Crashing(TwoParts):
        def on_before_backward(self, loss):
            if self.global_step == 2:
                raise KeyError("pre-empted")

    trainer = support.trainer(ExactResume())
    with pytest.raises(KeyError):
        trainer.fit(Crashing(), shuffled())
    trainer.save_checkpoint("last.ckpt")
    assert len(fit(shuffled, start=Saved("last.ckpt", 2), model=TwoParts).seen) == 6
    assert len(said("not exact")) == len(said("batch norm")) == 1


@pytest.mark.parametrize(("layers", "lines"), [(2, 1), (1, 0)])
@pytest.mark.filterwarnings("ignore:dropout option")
def test_dropout_in_a_recurrent_layer_on_cuda_is_said_to_differ(cuda, said, layers, lines):
    def model():
        made = Model()
        made.recurrent = torch.nn.GRU(2, 2, layers, dropout=0.1)
        return made

    fit(shuffled, start=fit(shuffled, model=model).at("step-2"), model=model)
    assert len(said("not exact")) == len(said("cuDNN")) == lines


def test_an_unseeded_split_is_said_to_differ(said):
    def loader():
        return DataLoader(random_split(Augmented(24, seed=0), [12, 12])[0], 3)

    fit(loader, start=fit(loader).at("epoch-4"))
    assert len(said("not exact")) == len(said("random_split")) == 1
