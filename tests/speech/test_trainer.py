import csv
import itertools
import json
import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, TunedLoader, WeightedLangDataModule, WorkerTuner
from lightning_dataperf.process import host
from lightning_dataperf.speech.planning.index_plan import IndexPlan
from tests import support
from tests.speech.support import Listener, corpus, cut, fit, ids, module, saved

pytestmark = pytest.mark.filterwarnings(
    "error:.*(not resumable|no `validation_step`)",
    "ignore:.*(batch indices|Checkpoint directory|when using `ckpt_path`|dirpath has changed)",
)


@pytest.fixture
def data():
    train, val = saved(corpus({"en": 300, "de": 40})), saved(corpus({"fr": 21}), "val.jsonl")
    return lambda **options: module(train, val, val, val, **{"batches_per_epoch": 8, **options})


def stream(data, length, **options):
    return ids(data(batches_per_epoch=length, **options).train_dataloader())


def test_epochs_end_and_each_evaluation_scores_each_cut_once(data):
    one, every = data(dataset=None, num_workers=None), sorted(f"fr-{k}" for k in range(21))
    model = fit(one, max_epochs=2)
    assert model.seen == stream(data, 16) and sorted(sum(model.evaluated, [])) == sorted(every * 2)
    model = Listener()
    support.trainer().test(model, one, verbose=False)
    assert sorted(sum(model.evaluated, [])) == sorted(sum(support.trainer().predict(model, one), [])) == every


def test_a_split_that_was_not_given():
    one = module(corpus({"en": 100}))
    assert not fit(one).evaluated
    with pytest.raises(ValueError, match="needs `test_cuts`"):
        support.trainer().test(Listener(), one)


def test_duration_filters_leave_evaluation_whole_unless_a_cut_fits_no_batch():
    cuts = [cut("short", 0.5), cut("fine", 2.0), cut("long", 9.0), cut("huge", 20.0)]
    one = module(cuts, cuts, min_cut_duration=1, max_cut_duration=5, max_duration=10)
    with pytest.warns(UserWarning, match="`val_cuts` loses 1 cut.*'huge'"):
        assert sorted(sum(ids(one.val_dataloader()), [])) == ["fine", "long", "short"]


@pytest.mark.parametrize("options", [{"limit_train_batches": 3}, {"reload_dataloaders_every_n_epochs": 1}])
def test_batches_that_were_loaded_ahead_are_not_lost(data, options):
    seen = fit(data(num_workers=2), max_epochs=3, **options).seen
    assert seen == stream(data, len(seen)) and len(seen) >= 9


def test_a_new_trainer_starts_afresh_and_overfitting_repeats(data):
    one = data()
    next(iter(one.train_dataloader()))
    assert fit(one).seen == fit(one).seen == stream(data, 8)
    assert fit(data(), overfit_batches=2, max_epochs=2).seen == stream(data, 2) * 2


SAVED = {
    "each step": ({"every_n_train_steps": 1}, {}),
    "epoch's end": ({"save_on_train_epoch_end": True}, {}),
    "validation": ({"save_on_train_epoch_end": False}, {"val_check_interval": 4}),
    "accumulating": ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}),
}


@pytest.mark.parametrize("moment", SAVED)
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 12}], ids=["epochs", "steps"])
def test_every_checkpoint_resumes_with_exactly_the_next_batch(data, moment, limit):
    when, options = SAVED[moment]
    options |= limit | {"enable_checkpointing": True}
    saving = ModelCheckpoint("saved", "{step:02}", save_top_k=-1, **when)
    whole = fit(data(num_workers=1), saving, **options).seen
    for path in sorted(Path("saved").iterdir())[:10]:
        done = torch.load(path, weights_only=True)["global_step"] * options.get("accumulate_grad_batches", 1)
        assert fit(data(), resume=path, **options).seen == whole[done:], path


class Crashing(Listener):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # Sets the loader up before the loop's state is restored.
        return super().configure_optimizers()

    def training_step(self, batch, batch_index):
        if self.global_step == 11 and not self.trainer.ckpt_path:
            raise MemoryError
        return super().training_step(batch, batch_index)


def test_a_step_that_crashed_is_taken_again_with_the_saved_seed(data, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    with pytest.raises(MemoryError):
        support.trainer(OnExceptionCheckpoint("."), max_epochs=2, enable_checkpointing=True).fit(Crashing(), data())
    monkeypatch.setenv("PL_GLOBAL_SEED", "6")
    model = Crashing()
    support.trainer(max_epochs=2).fit(model, data(num_workers=1), ckpt_path="on_exception.ckpt")
    assert model.seen == stream(data, 16, seed=5)[11:]


@pytest.mark.parametrize("steps", [5, 8])
def test_the_loader_alone_resumes_too(data, steps):
    saving = ModelCheckpoint(".", "one", **({"every_n_train_steps": 5} if steps == 5 else {}))
    support.trainer(saving, enable_checkpointing=True).fit(Listener(), data().train_dataloader())
    model = Listener()
    support.trainer(max_epochs=2).fit(model, data().train_dataloader(), ckpt_path="one.ckpt")
    assert model.seen == stream(data, 16 + (steps == 5) * support.RETAKEN)[steps:]


def test_a_plain_loop_resumes_by_a_seek(data, monkeypatch):
    one = data(batches_per_epoch=900)
    for _ in itertools.islice(one.train_dataloader(), 700):
        pass
    state, expected = json.loads(json.dumps(one.state_dict())), next(iter(one.train_dataloader()))["cut_ids"]
    other = data()
    other.load_state_dict(state)
    loader, windows, plan = other.train_dataloader(), [], IndexPlan._plan
    monkeypatch.setattr(IndexPlan, "_plan", lambda self, window: (windows.append(window), plan(self, window))[1])
    assert next(iter(loader))["cut_ids"] == expected and len(windows) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"max_cut_duration": 8}, "the training data"),
        ({"alpha": 1}, "the mix changed"),
        ({"max_duration": 30}, "`max_duration`"),
        ({"seed": 1}, "the seed"),
    ],
)
def test_a_resume_says_what_has_changed(data, change, words):
    fit(data(), ModelCheckpoint(".", "one"), enable_checkpointing=True)
    with pytest.warns(UserWarning, match=f"Since the checkpoint was saved, .*{words}"):
        assert len(fit(data(**change), resume="one.ckpt", max_epochs=2).seen) == 8


def test_state_from_a_later_format_is_refused(data):
    with pytest.raises(ValueError, match="format 2"):
        data().load_state_dict({"format": 2})


def test_the_logger_gets_the_realised_shares_of_each_epoch(data):
    logger = CSVLogger(".")
    seen = fit(data(), logger=logger, max_epochs=2, log_every_n_steps=5).seen
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        logged = {int(row["step"]): row for row in csv.DictReader(file) if row["train/share/de"]}
    assert sorted(logged) == [4, 7, 9, 14, 15]
    drawn = sum(seen[8:], [])
    assert float(logged[15]["train/share/de"]) == pytest.approx(sum(name[:2] == "de" for name in drawn) / len(drawn))
    assert sum(float(logged[15][f"train/audio_share/{name}"]) for name in ("en", "de")) == pytest.approx(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_our_callbacks_work_on_its_loaders_and_their_checkpoint_resumes_without_them(
    data, workers, monkeypatch, said, cuda
):
    support.retune(monkeypatch)
    monitor, tuner, saving = DataTimeMonitor(), WorkerTuner(), ModelCheckpoint(".", "one", every_n_train_steps=11)
    one = data(dataset=None, num_workers=workers)
    model = fit(one, monitor, tuner, AutoPinMemory(), saving, max_epochs=2, enable_checkpointing=True)
    assert model.seen == stream(data, 16) and len(sum(model.evaluated, [])) == 42
    assert len({each.workers for each in tuner.decisions if each.loader == "train"}) > 1 and not said("alone")
    assert monitor.report().to_dict()["loops"]["train"]["steps"] == 16
    assert fit(data(), resume="one.ckpt", max_epochs=2).seen == model.seen[11:]


def test_tuned_loader_in_a_plain_loop(data):
    with TunedLoader(data().train_dataloader(), min_workers=1) as loader:
        assert ids(loader) + ids(loader) == stream(data, 16)


class Old(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    training_step, configure_optimizers = Listener.training_step, Listener.configure_optimizers

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"cut_ids": len(batch["cut_ids"])}


def test_under_pytorch_lightning_the_models_own_transfer_hook_still_runs(data):
    model = Old()
    support.trainer(namespace=pytorch_lightning).fit(model, module("cuts.jsonl", batches_per_epoch=8))
    assert model.seen == list(map(len, stream(data, 8)))


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lhotse", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[speech\]'"):
        WeightedLangDataModule("cuts.jsonl")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.slow
def test_two_ranks_share_one_stream_and_one_rank_goes_on_with_it(data, strategy):
    support.run_script("speech_ranks.py", strategy, "cuts.jsonl")
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    whole = stream(data, 60, seed=100)
    assert first["seen"] == whole[:32:2] and second["seen"] == whole[1:32:2]
    assert sorted(sum(first["evaluated"] + second["evaluated"], [])) == sorted([f"fr-{k}" for k in range(21)] * 2)
    assert len(first["evaluated"]) == len(second["evaluated"])
    assert fit(data(), resume="one.ckpt", max_epochs=3).seen == whole[22:35]


@pytest.mark.slow
def test_ranks_with_no_trainer_go_by_rank_0s_seed_and_resume_by_it(data):
    support.run_script("plain_speech_ranks.py")
    by_default, given = stream(data, 8, seed=100), stream(data, 16, seed=200)
    for rank in (0, 1):
        seen = json.loads(Path(f"rank{rank}.json").read_text())
        assert seen == [by_default[rank::2], given[rank:8:2], given[8 + rank :: 2]]


def test_fewer_cuts_than_ranks_is_refused_rather_than_hanging(monkeypatch):
    monkeypatch.setattr(host, "rank_and_world_size", lambda: (0, 2))
    with pytest.raises(ValueError, match="`val_cuts` has 1 cut for 2 ranks"):
        module([cut("a")], [cut("b")]).val_dataloader()
