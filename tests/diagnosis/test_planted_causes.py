"""Each planted cause through a real Trainer, with real sampling. The first finding must be the right one."""

import contextlib
import functools
import random
import sys
import threading
import time
from multiprocessing.process import BaseProcess

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_dataperf import DataTimeMonitor, WorkerTuner
from lightning_dataperf.core.log import FallbackWarning
from lightning_dataperf.diagnosis import recording
from lightning_dataperf.timing.sampling import activity, phases, watch
from tests import planted, support

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells computing from queueing")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    planted.write_pictures(folder := tmp_path_factory.mktemp("pictures"))
    return folder


def diagnose(job):
    monitor = DataTimeMonitor()
    job.fit(monitor)
    return monitor.report()


@pytest.mark.parametrize("name", planted.CAUSES)
def test_the_first_finding_is_the_planted_cause(name, pictures, capsys):
    case = planted.CAUSES[name]
    if case.code == "one_core" and planted.CORES < 2:
        pytest.skip("needs two cores")
    report = diagnose(case.job(pictures))
    first = report.findings[0]
    assert (first.code, first.stage, first.call) == (case.code, case.stage or first.stage, case.call or first.call)
    assert case.advice in first.advice and first.evidence
    assert first.message in capsys.readouterr().out
    if case.culprit:
        assert first.where == case.where
        assert 0 < first.max_gain_s <= report.data_s + report.startup.total_s
    if case.code == "slow_samples":
        assert sorted(first.evidence["indices"][:4]) == list(planted.SLOW_INDICES)
    assert [finding.lost_s for finding in report.findings] == sorted(
        (finding.lost_s for finding in report.findings), reverse=True
    )


@pytest.mark.parametrize("name", planted.HEALTHY)
def test_a_healthy_run_gets_one_finding_that_says_so(name, pictures):
    assert [finding.code for finding in diagnose(planted.HEALTHY[name].job(pictures)).findings] == ["compute_bound"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_are_sampled_under_every_start_method(method):
    data = planted.loader(planted.Samples(160, planted.read_slowly), 1, multiprocessing_context=method)
    found = {finding.code: finding for finding in diagnose(planted.Job(data)).findings}
    assert found["io_bound"].where == planted.CAUSES["slow storage in the main process"].where


@pytest.mark.parametrize("callbacks", [(), (WorkerTuner(2, 2),)], ids=["stock", "ours"])
def test_slow_samples_have_the_index_that_the_loaders_dataset_takes(callbacks):
    data = Subset(planted.Samples(280, planted.stall_rarely), range(30, 280))
    first = diagnose(planted.Job(planted.loader(data, 1), callbacks=callbacks)).findings[0]
    assert sorted(first.evidence["indices"][:4]) == [index - 30 for index in planted.SLOW_INDICES]


def test_two_causes_come_largest_first():
    def load(index):
        planted.read_slowly(index)
        planted.read_slowly(index)
        planted.augment(index)

    report = diagnose(planted.Job(planted.loader(planted.Samples(80, load))))
    lines = {site.stage: site.where.split()[1] for site in report.profiles["train"].sites[::-1] if site.where}
    assert {finding.code for finding in report.findings} == {"io_bound", "cpu_bound"}
    assert (lines["read"], lines["transform"]) == ("read_slowly", "busy")
    assert sum(finding.lost_s for finding in report.findings) <= report.data_s


def test_samples_that_are_slow_only_when_first_read_are_not_special():
    job = planted.Job(planted.loader(planted.Samples(48, functools.cache(lambda index: time.sleep(0.03)))), epochs=8)
    job.model.step_s = 0.015
    first = diagnose(job).findings[0]
    assert first.code == "io_bound" and "Only the first epoch waits" in first.advice


def test_a_heavier_second_part_is_told_from_something_that_grows():
    data = planted.Samples(120, planted.read_quickly) + planted.Samples(120, planted.read_slowly)
    first = diagnose(planted.Job(planted.loader(data))).findings[0]
    assert first.code == "slowing_down" and "The rise is sudden" in first.advice


class Records(planted.Samples):
    def __init__(self):
        super().__init__(160)
        self.rows = [{"path": f"{number}.jpg" + " " * 400} for number in range(480_000)]

    def __getitem__(self, index):
        return sum(len(row["path"]) for row in self.rows[index * 3000 : (index + 1) * 3000])


def test_a_list_that_workers_copy_is_told_from_one_that_grows():
    report = diagnose(planted.Job(planted.loader(Records(), 1), planted.Model(0.06)))
    assert "NumPy or Arrow" in next(each.advice for each in report.findings if each.code == "worker_memory")


@pytest.mark.parametrize("workers", [0, 2])
def test_sampling_changes_no_sample_and_no_draw(workers):
    def run(*callbacks):
        support.seed()
        model = support.Recorder()
        data = DataLoader(support.Draws(48, 0.002), 4, shuffle=True, num_workers=workers)
        support.trainer(*callbacks, max_epochs=2).fit(model, data)
        return torch.cat(model.batches).tolist(), random.random(), torch.rand(1).item(), data.worker_init_fn

    monitor = DataTimeMonitor()
    assert run(monitor) == run()
    assert monitor.report().profiles["train"].stacks > 0


@pytest.mark.parametrize("ending", [None, KeyError("mine")])
def test_nothing_of_the_sampler_outlives_the_run(ending):
    def work():
        if ending and len(model.batches) == 5:
            raise ending

    before, model = (BaseProcess.start, sys.getswitchinterval()), support.Recorder(work)
    with pytest.raises(KeyError, match="mine") if ending else contextlib.nullcontext():
        support.trainer(DataTimeMonitor()).fit(model, DataLoader(support.Numbers(10, 0.01)))
    assert (BaseProcess.start, sys.getswitchinterval()) == (before[0], pytest.approx(before[1]))
    assert not [thread for thread in threading.enumerate() if "sampler" in thread.name]


def test_an_error_in_a_sampled_worker_reaches_the_user_as_it_was():
    with pytest.raises(ZeroDivisionError, match="Caught ZeroDivisionError in DataLoader worker"):
        diagnose(planted.Job(planted.loader(planted.Samples(8, lambda index: 1 / (index - 5)), 1)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "broken",
    [(activity, "sample_in"), (phases, "describe"), (recording, "findings"), (watch, "Post")],
    ids=lambda pair: pair[1],
)
def test_a_fault_in_diagnosis_costs_one_warning_and_no_timing(monkeypatch, broken, workers):
    monkeypatch.setattr(*broken, lambda *args, **kwargs: 1 / 0)
    job = planted.Job(planted.loader(planted.Samples(24, planted.read_slowly), workers))
    with pytest.warns(FallbackWarning, match="ZeroDivisionError") as warned:
        report = diagnose(job)
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert (report.status, report.loops["train"].steps) == ("finished", 6)


@pytest.mark.parametrize("phase", ["prepare_data", "setup", "dataset", "sanity_check", "worker_start", "first_batch"])
def test_a_slow_phase_of_start_up_is_named_with_its_function(phase):
    def dawdle(now):
        if now == phase:
            time.sleep(1.5)

    class Module(planted.Model):
        def prepare_data(self):
            dawdle("prepare_data")

        def setup(self, stage):
            dawdle("setup")

        def on_validation_start(self):
            dawdle("sanity_check" if self.trainer.sanity_checking else None)

        def train_dataloader(self):
            dawdle("dataset")
            data = planted.Samples(40, lambda index: dawdle(None if index else "first_batch"))
            return planted.loader(data, 1, worker_init_fn=lambda worker: dawdle("worker_start"))

        def val_dataloader(self):
            return planted.loader(planted.Samples(8))

    report = diagnose(planted.Job(None, Module()))
    first, phases = report.findings[0], report.startup.phases
    assert (first.code, first.evidence["phase"], first.call) == ("slow_startup", phase, "time.sleep")
    assert first.where.endswith(" dawdle") and first.evidence["cpu_s"] < first.evidence["wall_s"] / 2
    assert sum(phases.values()) == pytest.approx(report.startup.total_s)


def test_a_phase_counts_the_bytes_that_it_reads(tmp_path):
    (tmp_path / "blob").write_bytes(bytes(30 << 20))

    class Module(planted.Model):
        def setup(self, stage):
            time.sleep(0.2)
            (tmp_path / "blob").read_bytes()
            time.sleep(0.2)

    report = diagnose(planted.Job(planted.loader(planted.Samples(8)), Module()))
    assert 30 << 20 <= report.startup.details["setup"].read_bytes < 40 << 20


def test_reading_stacks_while_garbage_is_collected_leaves_no_deadlock_crash_or_cycle():
    assert support.run(support.script_command("collecting.py")).stdout.split() == ["True", "True", "False", "0"]
