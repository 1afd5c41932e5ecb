import json
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from nvidia.dali import fn

from lightning_dataperf import AutoPinMemory, DALIVideoDataModule, DataTimeMonitor, WorkerTuner
from lightning_dataperf.report.diagnosis import advice
from tests import support
from tests.video.support import Watcher, clips, file_list, fit, module, videos

pytestmark = pytest.mark.filterwarnings(
    "error:.*not resumable", "ignore:.*(batch indices|Checkpoint directory|when using `ckpt_path`|dirpath has changed)"
)
VAL = [f"v2.mp4:{first}" for first in range(0, 36, 4)]


@pytest.fixture
def data():
    """25 clips to train on, in 7 batches, and 9 to score."""
    first, second, third = videos(60, 40, 36)
    train, val = file_list([(first, 0), (second, 1)], "train.txt"), file_list([(third, 0)], "val.txt")
    return lambda **options: module(train, val, val, val, **options)


def epochs(data, number, **options):
    loader = data(**options).train_dataloader()
    return [clips(loader) for _ in range(number)]


def test_the_sanity_check_and_frequent_validation_lose_no_batch(data):
    model = fit(data(), max_epochs=2, num_sanity_val_steps=2, val_check_interval=3)
    assert model.seen == sum(epochs(data, 2), []) and sum(model.evaluated, []) == VAL[:8] + VAL * 4
    assert all(len(set(sum(epoch, []))) == 25 for epoch in epochs(data, 2))


def test_limits_start_each_pass_afresh(data):
    model = fit(data(), max_epochs=3, limit_train_batches=2, limit_val_batches=1)
    assert (
        model.seen == [batch for epoch in epochs(data, 3) for batch in epoch[:2]] and model.evaluated == [VAL[:4]] * 3
    )
    seen = fit(data(), max_epochs=2, overfit_batches=2).seen
    assert seen[:2] == seen[2:]


def test_test_and_predict(data):
    model = Watcher()
    support.trainer().test(model, data(), verbose=False)
    assert sum(model.evaluated, []) == sum(support.trainer().predict(model, data()), []) == VAL


SAVED = {
    "each step": ({"every_n_train_steps": 1}, {}),
    "each step of a few": ({"every_n_train_steps": 1}, {"limit_train_batches": 4}),
    "epoch's end": ({"save_on_train_epoch_end": True}, {}),
    "a short epoch's end": ({"save_on_train_epoch_end": True}, {"limit_train_batches": 4}),
    "validation": ({"save_on_train_epoch_end": False}, {"val_check_interval": 3}),
    "validation at the end": ({"save_on_train_epoch_end": False}, {"limit_train_batches": 4}),
}


@pytest.mark.parametrize("moment", SAVED)
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 16}], ids=["epochs", "steps"])
def test_every_checkpoint_resumes_with_exactly_the_next_batch(data, moment, limit):
    when, options = SAVED[moment]
    options = options | limit | {"enable_checkpointing": True, "limit_val_batches": 1}
    whole = fit(data(), ModelCheckpoint("saved", "{step:02}", save_top_k=-1, **when), **options).seen
    for path in sorted(Path("saved").iterdir())[:8]:
        done = torch.load(path, weights_only=True)["global_step"]
        assert fit(data(), resume=path, **options).seen == whole[done:], path


class Crashing(Watcher):
    def training_step(self, batch, batch_index):
        if self.global_step == self.at:
            raise MemoryError
        return super().training_step(batch, batch_index)


@pytest.mark.parametrize("at", [7, 9])
def test_a_crash_leaves_no_thread_and_its_step_is_taken_again(data, at):
    fit(data(transform=fn.flip))  # Whatever the libraries start once for a process.
    threads, model = (psutil.Process().num_threads(), threading.active_count()), Crashing()
    model.at = at
    trainer = support.trainer(OnExceptionCheckpoint("."), max_epochs=2, enable_checkpointing=True)
    with pytest.raises(MemoryError) as raised:
        trainer.fit(model, data(transform=fn.flip))
    assert raised.traceback and threading.active_count() <= threads[1]
    for _ in range(200):  # `join` returns a moment before the system has ended the thread.
        time.sleep(0.01 * (psutil.Process().num_threads() > threads[0]))
    assert psutil.Process().num_threads() <= threads[0]
    assert fit(data(), resume="on_exception.ckpt", max_epochs=2).seen == sum(epochs(data, 2), [])[at:]


def test_no_thread_outlives_a_run_that_stops_early_or_a_loop_that_breaks(data):
    one = data()
    trainer = support.trainer(max_steps=2, num_sanity_val_steps=1)
    trainer.fit(Watcher(), one)
    for _ in one.val_dataloader():
        break
    assert not [thread for thread in threading.enumerate() if "dataperf" in thread.name]


def test_a_resume_with_other_data_says_so(data):
    fit(data(), ModelCheckpoint(".", "one"), enable_checkpointing=True)
    with pytest.warns(UserWarning, match="Since the checkpoint was saved, the clip settings changed"):
        assert fit(data(step=8), resume="one.ckpt", max_epochs=2).seen == epochs(data, 2, step=8)[1]


def test_a_checkpoint_from_release_0_3_0(data, recwarn):
    stored, one = json.loads((support.ROOT / "tests/stored/video-state-0.3.0.json").read_text()), data()
    one.load_state_dict(stored["state"])
    assert clips(one.train_dataloader()) == stored["next"] and not [each for each in recwarn if "changed" in str(each)]


def test_our_callbacks_work_on_it(data, cuda):
    monitor = DataTimeMonitor()
    assert fit(data(), monitor, WorkerTuner(), AutoPinMemory(), max_epochs=2).seen == sum(epochs(data, 2), [])
    assert [monitor.report().to_dict()["loops"][name]["steps"] for name in ("train", "val")] == [14, 6]
    assert [profile.datamodule for profile in monitor.report().profiles.values()] == ["video"] * 2
    sites = monitor.report().profiles["train"].sites
    assert {site.stage for site in sites if site.call == "DALIVideoDataModule"} - {"read"} == {"decode"}
    assert advice.best(advice.LoopCase("train", monitor.report())) == advice.Action()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.slow
def test_two_ranks(data, strategy):
    support.run_script("video_ranks.py", strategy, "{}")
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert len(first["seen"]) == len(second["seen"]) == 8 and all(first["seen"] + second["seen"])
    together = [name for one, other in zip(first["seen"], second["seen"], strict=True) for name in one + other]
    assert together == sum(sum(epochs(data, 2), []), [])
    assert sum(first["evaluated"], []) == VAL[:4] * 2 and sum(second["evaluated"], []) == VAL[4:] * 2
    assert (second["meta"]["shard_id"], second["meta"]["number_of_shards"]) == (1, 2)
    assert sum(fit(data(), resume="one.ckpt", max_epochs=2).seen, []) == together[33:]


@pytest.mark.slow
def test_two_ranks_share_random_clips_and_the_views_of_one_video(data):
    options = {"sampling": "random", "fps": 12.5, "clips_per_video": 13}
    support.run_script("video_ranks.py", "ddp_spawn", json.dumps(options))
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    together = [name for one, other in zip(first["seen"], second["seen"], strict=True) for name in one + other]
    assert together == sum(sum(epochs(data, 2, **options), []), []) and len(together) == 52
    views = sum(first["evaluated"][:2] + second["evaluated"][:2], [])
    assert views == [f"v2.mp4:{view * 29 // 12}" for view in range(13)]
    assert sum(fit(data(**options), resume="one.ckpt", max_epochs=2).seen, []) == together[34:]


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_gpu_that_is_not_there(data):
    with pytest.raises(ValueError, match="finds no CUDA device"):
        data(device="gpu").train_dataloader()


@pytest.mark.parametrize(
    ("dali", "why"), [(None, "DALI is not installed"), (SimpleNamespace(__version__="1.50.0"), "DALI 1.50.0 is older")]
)
def test_without_dali_pyav_trains_on_the_same_frames_and_a_transform_gives_the_command(
    data, monkeypatch, said, dali, why
):
    expected = next(iter(data(size=(8, 12)).train_dataloader()))["frames"]
    for name in [name for name in sys.modules if name.startswith("nvidia.dali")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "nvidia.dali", dali)
    model = fit(data(size=(8, 12), device="auto"))
    assert len(said(why)) == 1 and model.seen == epochs(data, 1)[0] and sum(model.evaluated, []) == VAL
    assert torch.equal(next(iter(data(size=(8, 12)).train_dataloader()))["frames"], expected)
    for needs in ({"transform": fn.flip}, {"eval_transform": fn.flip}, {"device": "gpu"}):
        with pytest.raises(ImportError, match=rf"^`{next(iter(needs))}.*{why}.*pip install '.\[video-cuda12\]' or"):
            DALIVideoDataModule("train.txt", **needs)


def test_an_epoch_that_lightning_leaves_after_max_steps_is_not_left_silently(data):
    trainer = support.trainer(max_steps=3, limit_val_batches=0)
    trainer.fit(Watcher(), data())
    trainer.save_checkpoint("end.ckpt")
    with pytest.warns(UserWarning, match="stopped 3 steps into an epoch"):
        assert fit(data(), resume="end.ckpt", max_epochs=2).seen == epochs(data, 2)[1]


def test_lightning_can_scale_the_batch_size():
    scaled, model = module(paths := videos(80, 80), paths[:1], batch_size=1), Watcher()
    trainer = support.trainer(num_sanity_val_steps=0)
    assert Tuner(trainer).scale_batch_size(model, datamodule=scaled, init_val=2, max_trials=2) == scaled.batch_size >= 4
    model.seen.clear()
    trainer.fit(model, datamodule=scaled)
    assert len(model.seen[0]) == scaled.batch_size and len(set(sum(model.seen, []))) == 40
    with pytest.raises(ValueError, match="`batch_size`"):
        scaled.batch_size = 0
