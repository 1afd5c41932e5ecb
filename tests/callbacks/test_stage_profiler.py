import copy
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_dataperf import DataTimeMonitor, StageProfiler, StageReport, compare_stages
from lightning_dataperf.cli.main import main
from lightning_dataperf.stages import events, recorder, samples
from lightning_dataperf.util.log import FallbackWarning
from tests import support
from tests.stages.support import STAGES, Detector, calls, frames

NAMES = [f"net.{stage}" for stage in STAGES[:-1]] + STAGES[-1:]


class Steps:
    fail_at = None

    def __init__(self):
        super().__init__()
        self.net, self.profiled = Detector(), []

    def training_step(self, batch, index):
        self.profiled.append(torch.autograd._profiler_enabled())
        if index == self.fail_at:
            raise KeyError("the user's")
        return self.net(batch).square().mean()

    validation_step = test_step = predict_step = training_step

    def on_train_batch_end(self, *args):
        assert not any("_call_impl" in vars(module) for module in self.modules())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Task(Steps, pl.LightningModule):
    pass


class OldTask(Steps, pytorch_lightning.LightningModule):
    pass


class ByHand(Task):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def fit(*callbacks, task=None, batches=8, **options):
    task = Task() if task is None else task
    support.seed()
    support.trainer(*callbacks, **options).fit(task, DataLoader(frames(batch=2 * batches), 2))
    return task


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Task, {}), (Task, {"accumulate_grad_batches": 2}), (ByHand, {}), (OldTask, {"namespace": pytorch_lightning})],
)
def test_forward_and_backward_apart_with_the_same_weights(kind, options, capsys):
    profiler = StageProfiler(warmup=2, steps=3)
    task = fit(profiler, DataTimeMonitor(), task=kind(), **options)
    assert task.profiled == [False] * 2 + [True] * 3 + [False] * 3
    torch.testing.assert_close(task.state_dict(), fit(task=kind(), **options).state_dict(), rtol=0, atol=0)
    report = profiler.report()
    forward, backward = calls(report.rows), calls(report.backward)
    assert list(forward) == list(backward) == NAMES and report.rows[0].batch_size == 2
    assert forward["net.blocks.0"] == {"conv2d": 1} and "addcdiv_" not in forward["(outside)"]
    for op, stages in {
        "convolution_backward": NAMES[:2],
        "tanh_backward": NAMES[2:3],
        "mm": NAMES[3:4],
        "cos": NAMES[4:],
    }.items():
        assert [stage for stage, ops in backward.items() if op in ops] == stages
    assert (
        StageReport.load("stages").backward == report.backward and "backward, batches of 2" in capsys.readouterr().out
    )


def test_two_runs_are_kept_apart_and_compare():
    for _ in range(2):
        fit(StageProfiler(steps=2))
    compared = compare_stages("stages", "stages-1")
    assert [row.pcc for row in compared] == [1] * 5 and len(compared.backward) == 5
    assert main(["compare", "stages", "stages-1", "--min-pcc", "1"]) == 0 == main(["report", "--html", "."])
    assert Path("stages-1/stages.html").exists()


def test_a_recomputed_forward_counts_as_backward():
    task, profiler = Task(), StageProfiler(steps=1)
    task.training_step = lambda batch: checkpoint(task.net, batch, use_reentrant=False).sum()
    fit(profiler, task=task)
    assert calls(profiler.report().backward)["net.stem"]["conv2d"] == 1


@pytest.mark.parametrize("function", ["validate", "test", "predict"])
def test_evaluation(function):
    profiler = StageProfiler(["net.stem"], "here", warmup=1)
    getattr(support.trainer(profiler), function)(Task(), DataLoader(frames(batch=6), 2))
    assert len(profiler.report().rows[0].passes_s) == 2 and not StageReport.load("here/stages").backward


def test_validation_inside_fit_is_not_counted():
    profiler, loader = StageProfiler(warmup=1, steps=4), DataLoader(frames(batch=4), 2)
    support.trainer(profiler, max_epochs=3).fit(Task(), loader, loader)
    assert calls(profiler.report().rows)["net.blocks.0"] == {"conv2d": 1}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.slow
def test_compiled_training_is_not_compiled_again(whole):
    torch.compiler.reset()
    graphs, task, profiler = [], Task(), StageProfiler(steps=2)
    task.training_step = lambda batch: task.net(batch).sum()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if whole:
        task = torch.compile(task, backend=backend)
    else:
        task.net.stem = torch.compile(task.net.stem, backend=backend)
    fit(profiler, task=task)
    first = profiler.report().backward[0]
    assert len(graphs) == 1 and first.stage == ("(outside)" if whole else "net.stem") and first.matmul_conv_s


@pytest.mark.slow
def test_two_ranks():
    profiler = StageProfiler(warmup=1, steps=2)
    fit(profiler, strategy="ddp_spawn", devices=2)
    assert list(calls(profiler.report().backward)) == NAMES and [each.name for each in Path().glob("stages*")] == [
        "stages"
    ]


def test_the_users_errors_pass_and_stop_the_profiler():
    task = Task()
    task.fail_at = 4
    with pytest.raises(KeyError, match="the user's"):
        fit(StageProfiler(), task=task)
    assert not torch.autograd._profiler_enabled() and copy.deepcopy(task.net)
    with pytest.raises(ValueError, match=r"Did you mean 'net\.head'"):
        fit(StageProfiler("head"))


def test_a_run_that_is_too_short_says_so(said):
    fit(profiler := StageProfiler(), batches=3)
    with pytest.raises(RuntimeError, match="over 3 steps"):
        profiler.report()
    assert said("ended within its 3 steps")


@pytest.mark.parametrize("fault", ["sample", "start", "events", "report", "folder", "lightning's profiler"])
def test_our_failure_is_one_warning(fault, monkeypatch):
    targets = {"sample": (samples, "_sample"), "start": (events, "ProfilerSession"), "events": (events, "plain")}
    if target := (targets | {"report": (recorder, "StageReport")}).get(fault):
        monkeypatch.setattr(*target, lambda *args: 1 / 0)
    Path("file").touch()
    profiler = StageProfiler(dirpath="file/below" if fault == "folder" else None, steps=2)
    with pytest.warns(FallbackWarning) as caught:
        task = fit(profiler, profiler="pytorch" if fault == "lightning's profiler" else None)
    assert [each.category for each in caught].count(FallbackWarning) == 1 and not torch.autograd._profiler_enabled()
    assert support.weights(task) == support.weights(fit())


def test_communication_gets_a_row_that_is_saved_and_compared(monkeypatch):
    def with_an_all_reduce(session, inner=events.ProfilerSession.events):
        return [each._replace(communication_ns=1000 * (each.name == "aten::mm")) for each in inner(session)]

    monkeypatch.setattr(events.ProfilerSession, "events", with_an_all_reduce)
    profiler = StageProfiler(warmup=1, steps=2)
    support.trainer(profiler, max_steps=3).fit(support.Net(), DataLoader(support.Features(), 4))
    report = StageReport.load("stages")
    assert [row.stage for row in report.backward[-2:]] == ["(communication)", "(outside)"]
    assert report.backward[-2].time_s == pytest.approx(3e-6) and not report.notes
    assert "(communication)" in str(compare_stages(report, profiler.report()))


@pytest.mark.parametrize(("version", "users", "last"), [("12.8", None, "1"), ("12.4", None, None), ("13.0", "0", "0")])
def test_cupti_is_detached_after_the_last_pass_where_that_is_safe(cuda, monkeypatch, version, users, last):
    def stop(session, inner=events.ProfilerSession.stop):
        seen.append(os.environ.get("TEARDOWN_CUPTI"))
        inner(session)

    seen = []
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(events.ProfilerSession, "stop", stop)
    if users:
        monkeypatch.setenv("TEARDOWN_CUPTI", users)
    support.trainer(StageProfiler(warmup=1, steps=3)).fit(support.Net(), DataLoader(support.Features(), 4))
    assert seen == [users, users, last] and os.environ.get("TEARDOWN_CUPTI") == users
