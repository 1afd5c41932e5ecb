"""The monitor in a real Trainer, on a scripted clock, so that every figure has one right value."""

import csv
import json
import pickle
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, IterableDataset, Sampler, default_collate

from lightning_dataperf import DataTimeMonitor
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.util.log import FallbackWarning
from tests.simulated_cuda import QUEUE_DEPTH
from tests.support import RETAKEN, Numbers, Recorder, trainer

LOAD_S, STEP_S = 3.0, 1.0


@pytest.fixture
def loader(clock):
    class Slow(Numbers):
        def sample(self, index):
            clock.sleep(LOAD_S / 2)
            return index

    return lambda steps=10, **options: DataLoader(Slow(2 * steps), 2, **options)


@pytest.fixture
def model(clock):
    return Recorder(lambda: clock.sleep(STEP_S))


def totals(monitor, name="train"):
    loop = monitor.report().to_dict()["loops"][name]
    return loop["steps"], loop["data_s"], loop["wall_s"]


def test_all_four_loops_are_timed_and_saved_in_one_report(model, loader, capsys):
    monitor = DataTimeMonitor()
    run = trainer(monitor, max_epochs=2)
    run.fit(model, loader(), loader(3))
    run.test(model, [loader(2), loader(2)], verbose=False)
    run.predict(model, loader(5))
    report = monitor.report().to_dict()
    assert [totals(monitor, name) for name in ("train", "val", "test", "predict")] == [
        (steps, steps * 3, steps * 4) for steps in (20, 6, 4, 5)
    ]
    train = report["loops"]["train"]
    assert train["data_time"] == {"mean_s": 3, "p50_s": 3, "p95_s": 3, "max_s": 3}
    assert (train["data_fraction"], train["samples_per_sec"], train["step_time"]["mean_s"]) == (0.75, 0.5, 4)
    assert (report["format"], report["status"], train["first_batch_s"]) == (1, "finished", 3)
    assert 0 <= report["startup"]["phases"]["first_batch"] <= report["startup"]["total_s"]
    assert [path.name for path in Path().iterdir()] == ["dataperf.json"]
    assert json.loads(Path("dataperf.json").read_text()) == report
    assert "train waited for data 75% of the time, 60 s of 80 s" in capsys.readouterr().out


def test_a_slow_sampler_start_is_data_time(clock, model, loader):
    class SlowStart(Sampler):
        def __len__(self):
            return 4

        def __iter__(self):
            clock.sleep(50)
            return iter(range(4))

    monitor = DataTimeMonitor()
    data = DataLoader(range(4), batch_size=None, sampler=SlowStart())
    trainer(monitor, max_epochs=3).fit(model, data, data)
    assert totals(monitor) == totals(monitor, "val") == (12, 150, 162)
    assert monitor.report().findings[0].code == "epoch_start"


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"])
def test_a_slow_transfer_hook_is_data_time(clock, loader, hook):
    slow = type("Slow", (Recorder,), {hook: lambda self, batch, *args, **kwargs: clock.sleep(5) or batch})
    monitor = DataTimeMonitor()
    run = trainer(monitor)
    run.fit(slow(), loader(), loader())
    run.predict(slow(), loader())
    assert totals(monitor) == totals(monitor, "val") == totals(monitor, "predict") == (10, 80, 80)


@pytest.mark.parametrize("monitor_first", [True, False])
def test_validation_checkpoints_loggers_and_callbacks_are_not_data_time(clock, model, loader, monitor_first):
    def slow(*args, **kwargs):
        clock.sleep(100)

    hooks = [name for name in dir(pl.Callback) if name.startswith("on_")]
    others = [type("Slow", (pl.Callback,), dict.fromkeys(hooks, slow))(), ModelCheckpoint(every_n_train_steps=2)]
    logger = type("SlowLogger", (CSVLogger,), {"log_metrics": slow})(".")
    monitor = DataTimeMonitor()
    callbacks = [monitor, *others] if monitor_first else [*others, monitor]
    options = {"logger": logger, "log_every_n_steps": 1, "enable_checkpointing": True, "val_check_interval": 3}
    trainer(*callbacks, max_epochs=2, **options).fit(model, loader(), loader(2))
    assert totals(monitor)[:2] == (20, 60)
    assert totals(monitor, "val")[:2] == (12, 36)


def test_validation_within_an_epoch_is_in_no_training_step(model, loader):
    monitor = DataTimeMonitor()
    trainer(monitor, val_check_interval=2).fit(model, loader(), loader())
    assert totals(monitor) == (10, 30, 40)


def test_an_iteration_based_run_on_an_endless_stream(clock, model):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                clock.sleep(LOAD_S)
                yield 0

    monitor = DataTimeMonitor()
    trainer(monitor, max_epochs=-1, max_steps=6, accumulate_grad_batches=2).fit(model, DataLoader(Endless()))
    assert totals(monitor) == (12, 39, 51)  # Lightning fetches one batch ahead from a loader with no length.


def test_a_step_that_fetches_for_itself(clock, loader):
    class Fetching(Recorder):
        def training_step(self, dataloader_iter):
            clock.sleep(STEP_S)
            next(dataloader_iter), next(dataloader_iter)
            clock.sleep(STEP_S)
            return self.weight.sum()

    monitor = DataTimeMonitor()
    trainer(monitor).fit(Fetching(), loader())
    assert totals(monitor) == (5, 30, 40)


def test_one_stall_shows_in_the_total_and_the_logs_though_not_in_the_median(clock, model):
    class Stalling(Numbers):
        def sample(self, index):
            clock.sleep(100 * (index == 13))
            return index

    monitor = DataTimeMonitor(log_every_n_steps=50)
    run = trainer(monitor)
    run.fit(model, DataLoader(Stalling(50)))
    loop = monitor.report().loops["train"]
    assert (loop.data_time.p50_s, loop.data_time.max_s, loop.data_fraction) == (0, 100, pytest.approx(2 / 3))
    assert run.callback_metrics["train/data_time"] == 2


def test_loggers_get_means_at_the_trainers_interval(model, loader):
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    run = trainer(DataTimeMonitor(), logger=loggers, log_every_n_steps=4)
    run.fit(model, loader(), loader(2))
    run.predict(model, loader(2))
    with open(Path(loggers[0].log_dir, "metrics.csv")) as file:
        rows = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
    means = {"data_time": 3, "step_time": 4, "data_fraction": 0.75, "samples_per_sec": 0.5}
    expected = [("train", 3), ("train", 7), ("val", 1), ("train", 9), ("predict", 1)]
    assert rows == [{"step": step} | {f"{name}/{key}": means[key] for key in means} for name, step in expected]
    assert b"train/data_time" in b"".join(path.read_bytes() for path in Path(loggers[1].log_dir).glob("events*"))
    assert Path(loggers[0].log_dir, "dataperf.json").exists()


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_progress_bar_shows_the_times(model, loader, bar):
    shown = []
    bar = type(
        "Spy", (bar,), {"get_metrics": lambda *args: shown.append(pl.callbacks.ProgressBar.get_metrics(*args)) or {}}
    )
    trainer(DataTimeMonitor(print_every_n_steps=5), bar(), enable_progress_bar=True).fit(model, loader())
    assert shown[-1] == {"train/data_time": 3, "train/step_time": 4}


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 20}])
def test_the_line_gives_iteration_rate_eta_times_and_memory(model, loader, capsys, limit):
    trainer(DataTimeMonitor(print_every_n_steps=5), **limit).fit(model, loader())
    lines = [line for line in capsys.readouterr().out.splitlines() if " iter " in line]
    assert len(lines) == 4
    assert lines[0].startswith(
        "[dataperf] train iter 5/20  lr: 1.250e-01  eta: 0:01:00  time: 4.0000  data_time: 3.0000"
    )
    assert int(lines[0].split("memory: ")[1].removesuffix(" MB")) > 50


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), "interrupted"), (KeyError("mine"), "failed")])
def test_the_report_is_saved_after_ctrl_c_or_an_exception(clock, loader, capsys, error, status):
    def work():
        if len(model.batches) == 4:
            raise error

    model = Recorder(work)
    with pytest.raises((SystemExit, KeyError)) as caught:
        trainer(DataTimeMonitor("reports/deep")).fit(model, loader())
    saved = json.loads(Path("reports/deep/dataperf.json").read_text())
    assert (saved["status"], saved["loops"]["train"]["steps"]) == (status, 3)
    assert caught.value is error or status == "interrupted"
    assert f"({status})" in capsys.readouterr().out


def test_no_run_overwrites_anothers_report(model, loader):
    monitor = DataTimeMonitor()
    for steps in (1, 2, 3):
        trainer(monitor).fit(model, loader(steps))
    names = ("dataperf.json", "dataperf-1.json", "dataperf-2.json")
    assert [json.loads(Path(name).read_text())["loops"]["train"]["steps"] for name in names] == [1, 2, 3]


def test_a_report_can_go_to_a_url(model, loader):
    import fsspec

    trainer(DataTimeMonitor("memory://bucket/run")).fit(model, loader())
    with fsspec.open("memory://bucket/run/dataperf.json") as file:
        assert json.load(file)["loops"]["train"]["steps"] == 10


def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_figures(model, loader):
    Path("file").touch()
    monitor = DataTimeMonitor("file/folder")
    with pytest.warns(FallbackWarning, match="pass another `dirpath`") as warned:
        trainer(monitor).fit(model, loader())
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert totals(monitor) == (10, 30, 40)


def test_our_own_failure_costs_one_warning_and_not_the_run(model, loader, monkeypatch):
    monkeypatch.setattr(LoopStats, "add", lambda *args: 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError") as warned:
        trainer(DataTimeMonitor(), max_epochs=2).fit(model, loader(), loader())
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert len(model.batches) == 20


def test_a_resumed_run_counts_only_its_own_steps(model, loader):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    trainer(saver, enable_checkpointing=True).fit(model, loader())
    monitor = DataTimeMonitor()
    with pytest.warns(UserWarning, match="not resumable|Be aware"):
        trainer(monitor).fit(model, loader(), loader(1), ckpt_path="step=4.ckpt")
    steps = 6 + RETAKEN
    assert totals(monitor) == (steps, 3 * steps, 4 * steps)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    """The sampler's memory of stacks has a bound of its own, and fills as chance has it."""
    filters = [tracemalloc.Filter(True, "*/lightning_dataperf/*"), tracemalloc.Filter(False, "*/sampling/*")]

    class Measuring(Recorder):
        def training_step(self, batch, batch_index):
            if batch_index in (1000, 3999):
                ours = tracemalloc.take_snapshot().filter_traces(filters)
                self.batches.append(sum(stat.size for stat in ours.statistics("filename")))

    model = Measuring()
    tracemalloc.start()
    try:
        trainer(DataTimeMonitor()).fit(model, range(4000))
    finally:
        tracemalloc.stop()
    assert 0 < model.batches[1] < model.batches[0] + 3000 * 12  # One float a step would be 24 bytes and its pointer.


def test_it_leaves_the_trainer_as_it_was_and_pickles(model, loader):
    monitor = DataTimeMonitor()
    run = trainer(monitor)
    run.fit(model, loader())
    assert not {"batch_to_device", "advance"} & {*vars(run.strategy), *vars(run.fit_loop.epoch_loop)}
    assert pickle.loads(pickle.dumps(monitor)).report() == monitor.report()


def test_a_test_after_a_fit_adds_one_line(model, loader, capsys):
    (run := trainer(DataTimeMonitor())).fit(model, loader())
    assert "train waited for data" in capsys.readouterr().out
    run.test(model, loader(), verbose=False)
    (line,) = capsys.readouterr().out.splitlines()
    assert "test spends 75% of its time waiting for data" in line


@pytest.mark.parametrize(("step_s", "times"), [(STEP_S, 1), (100 * LOAD_S, 0)])
def test_a_job_that_waits_hears_so_once_in_its_first_minute(clock, loader, said, monkeypatch, step_s, times):
    def step():
        clock.sleep(step_s)
        heard.append((clock.now, len(said("waiting for data"))))

    heard = []
    monkeypatch.setattr("lightning_dataperf.report.recording.time", SimpleNamespace(monotonic=clock.perf_counter))
    trainer(DataTimeMonitor()).fit(Recorder(step), loader(60))
    assert {count for now, count in heard if now > 30} == {times}


def test_samples_are_counted_by_the_loaders_batch_size():
    class Detector(Recorder):
        def training_step(self, batch, index):
            return super().training_step(batch[1], index)

    monitor = DataTimeMonitor()
    boxes = DataLoader(Numbers(10), 4, collate_fn=lambda samples: (torch.zeros(200, 4), default_collate(samples)))
    trainer(monitor).fit(Detector(), boxes)
    assert monitor.report().loops["train"].samples == 10


def test_a_healthy_run_is_told_so(clock, model, capsys):
    monitor = DataTimeMonitor()
    trainer(monitor).fit(model, DataLoader(range(10)))
    assert [finding.code for finding in monitor.report().findings] == ["compute_bound"]
    assert "WorkerTuner" not in capsys.readouterr().out


@pytest.mark.parametrize(("load_s", "idle_s"), [(0.6, 0.0), (1.25, 0.25)])
def test_on_a_device_only_the_wait_that_leaves_it_idle_counts(clock, cuda, load_s, idle_s):
    class Slow(Numbers):
        def sample(self, index):
            clock.sleep(load_s)
            return index

    monitor = DataTimeMonitor()
    trainer(monitor).fit(Recorder(lambda: cuda.launch(1.0)), DataLoader(Slow(50)))
    assert totals(monitor) == (50, pytest.approx(load_s + 49 * idle_s), pytest.approx(load_s + 49 * idle_s + 50))
    assert monitor.report().clock == "cuda"
    assert cuda.syncs <= QUEUE_DEPTH + 1, "only the steps still queued at the end"


def test_it_works_under_pytorch_lightning(clock, loader):
    class Legacy(pytorch_lightning.LightningModule):
        def training_step(self, batch, batch_index):
            clock.sleep(STEP_S)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    monitor = DataTimeMonitor()
    trainer(monitor, namespace=pytorch_lightning).fit(Legacy(), loader())
    assert totals(monitor) == (10, 30, 40)


@pytest.mark.parametrize(
    "arguments", [{"dirpath": 3}, {"dirpath": __file__}, {"log_every_n_steps": 0}, {"print_every_n_steps": "5"}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(arguments))}` must be"):
        DataTimeMonitor(**arguments)
