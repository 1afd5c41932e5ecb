"""Real sampling in a real Trainer. How the causes rank depends on the machine, and is left to test_verdicts.py."""

import contextlib
import gc
import random
import sys
import threading
import time
from multiprocessing.process import BaseProcess

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import DataTimeMonitor
from lightning_dataperf.measure.sampling import observer, run_sampler, startup
from lightning_dataperf.measure.sampling.totals import StackTotals
from lightning_dataperf.measure.sampling.worker_usage import WorkerUsage
from lightning_dataperf.measure.sampling.workers import WorkerSamples, WorkerStats
from lightning_dataperf.report import recording
from lightning_dataperf.util.log import FallbackWarning
from tests import planted, support
from tests.report.runs import JOBS, PHASES, diagnose

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells computing from queueing")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    planted.write_pictures(folder := tmp_path_factory.mktemp("pictures"))
    return folder


def seen(report):
    """The stage and call of each line that the sampler saw, in the loops or in start-up."""
    parts = [*report.profiles.values(), *report.startup.details.values()]
    return {(site.where, site.stage, site.call) for part in parts for site in part.sites}


@pytest.mark.slow
@pytest.mark.parametrize("name", planted.CAUSES)
def test_the_planted_line_is_seen_with_its_stage_and_call(name, pictures, capsys):
    case = planted.CAUSES[name]
    if case.code == "one_core" and planted.CORES < 2:
        pytest.skip("needs two cores")
    report = diagnose(case.job(pictures))
    profile, sites = report.profiles["train"], seen(report)
    assert report.findings[0].verdict in " ".join(capsys.readouterr().out.split())
    assert any(
        (not case.culprit or where == case.where) and case.stage in (stage, None) and case.call in (call, None)
        for where, stage, call in sites
    ), sites
    assert profile.workers.on_one_core == (case.code == "one_core") or planted.CORES < 2
    if case.code == "slow_samples":
        assert {sample.index for sample in profile.slow_samples} >= set(planted.SLOW_INDICES)
    if case.code == "thread_oversubscription":
        assert profile.workers.threads > 1
    if case.code == "worker_memory":
        assert profile.workers.memory_growth_bytes > 2 * profile.workers.copied_bytes


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_are_sampled_under_every_start_method(method):
    data = planted.loader(planted.Samples(80, planted.read_slowly), 1, multiprocessing_context=method)
    where = planted.CAUSES["slow storage in the main process"].where
    assert (where, "read", "time.sleep") in seen(diagnose(planted.Job(data)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a subset, in stock workers", "a subset, in our workers"])
def test_slow_samples_have_the_index_that_the_loaders_dataset_takes(name):
    slow = diagnose(JOBS[name](None)).profiles["train"].slow_samples
    assert {sample.index for sample in slow} >= {index - 30 for index in planted.SLOW_INDICES}


@pytest.mark.slow
def test_the_pages_that_a_worker_copies_are_counted():
    workers = diagnose(JOBS["a list that workers copy"](None)).profiles["train"].workers
    assert workers.copied_bytes > workers.memory_growth_bytes / 2 > 0


@pytest.mark.forks
def test_a_sampled_worker_never_collects_its_parents_objects():
    inherited = []

    class Looking(support.Numbers):
        def sample(self, index):
            return any(each is inherited for each in gc.get_objects())

    model, loader = support.Recorder(), DataLoader(Looking(4), 4, num_workers=1)
    support.trainer(DataTimeMonitor(), max_epochs=1).fit(model, loader)
    assert next(iter(loader)).all() and not model.batches[0].any()


def test_later_workers_that_read_no_memory_do_not_hide_the_growth_of_the_first():
    stats, growing = WorkerStats(), WorkerUsage(growth_bytes=1 << 30, growth_is_known=True)
    for pid, usage in enumerate([growing] * 2 + [WorkerUsage()] * 8):
        stats.add(WorkerSamples("train", pid, StackTotals(), usage, None))
    assert stats.summary().memory_growth_bytes == 1 << 30


@pytest.mark.slow
def test_a_decoded_picture_is_weighed_and_a_cache_is_noticed(pictures):
    plain, cached = (diagnose(JOBS[name](pictures)).profiles["train"] for name in ("40 PNGs", "40 PNGs in a cache"))
    assert (plain.decoded_bytes, plain.length, plain.cached, cached.cached) == (1280 * 720 * 3, 40, False, True)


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


@pytest.mark.parametrize("workers", [0, 1])
def test_with_sampling_off_there_is_no_thread_no_patch_and_no_line(workers):
    def state():
        return BaseProcess.start, sys.getswitchinterval(), [t for t in threading.enumerate() if "sampler" in t.name]

    class Module(support.Recorder):
        def setup(self, stage):
            during.append(state())

    before, during, monitor = state(), [], DataTimeMonitor(sample_stacks=False)
    data = DataLoader(support.Numbers(8, 0.02), num_workers=workers)
    support.trainer(monitor).fit(Module(lambda: during.append(state())), data)
    report = monitor.report()
    assert during == [before] * 9
    assert (report.status, report.loops["train"].steps, report.profiles, seen(report)) == ("finished", 8, {}, set())
    assert report.startup.phases["trainer"] > 0 and not any(finding.where for finding in report.findings)


def test_with_sampling_off_a_wait_is_not_blamed_on_a_short_run(clock):
    monitor = DataTimeMonitor(sample_stacks=False)
    data = DataLoader(planted.Samples(8, lambda index: clock.sleep(1)))
    support.trainer(monitor).fit(support.Recorder(), data)
    (finding,) = monitor.report().findings
    assert finding.code == "data_bound" and "sample_stacks=True" in finding.advice


def test_sample_stacks_must_be_a_bool():
    with pytest.raises(TypeError, match="`sample_stacks` must be True or False; got 'no'"):
        DataTimeMonitor(sample_stacks="no")


@pytest.mark.slow
def test_an_error_in_a_sampled_worker_reaches_the_user_as_it_was():
    with pytest.raises(ZeroDivisionError, match="Caught ZeroDivisionError in DataLoader worker"):
        diagnose(planted.Job(planted.loader(planted.Samples(8, lambda index: 1 / (index - 5)), 1)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "broken",
    [(observer, "sample_in"), (startup, "phase_and_activity"), (recording, "findings"), (run_sampler, "SampleChannel")],
    ids=lambda pair: pair[1],
)
@pytest.mark.forks  # So that the fault reaches the worker.
def test_a_fault_in_diagnosis_costs_one_warning_and_no_timing(monkeypatch, broken, workers):
    monkeypatch.setattr(*broken, lambda *args, **kwargs: 1 / 0)
    job = planted.Job(planted.loader(planted.Samples(24, planted.read_slowly), workers))
    with pytest.warns(FallbackWarning, match="ZeroDivisionError") as warned:
        report = diagnose(job)
    assert [warning.category for warning in warned].count(FallbackWarning) == 1
    assert (report.status, report.loops["train"].steps) == ("finished", 6)


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
def test_a_slow_function_of_start_up_is_seen_in_its_phase(phase):
    startup = diagnose(JOBS[f"slow {phase}"](None)).startup
    dawdling = [site for site in startup.details[phase].sites if str(site.where).endswith(" dawdle")]
    assert any(site.call == "time.sleep" and site.blocked_s > site.cpu_s for site in dawdling)
    assert sum(startup.phases.values()) == pytest.approx(startup.total_s)


@pytest.mark.slow
def test_a_phase_counts_the_bytes_that_it_reads(tmp_path):
    (tmp_path / "blob").write_bytes(bytes(30 << 20))

    class Module(planted.Model):
        def setup(self, stage):
            time.sleep(0.2)
            (tmp_path / "blob").read_bytes()
            time.sleep(0.2)

    report = diagnose(planted.Job(planted.loader(planted.Samples(8)), Module()))
    assert 30 << 20 <= report.startup.details["setup"].read_bytes < 40 << 20


@pytest.mark.slow
def test_reading_stacks_while_garbage_is_collected_leaves_no_deadlock_crash_or_cycle():
    assert support.run(support.script_command("collecting.py")).stdout.split() == ["True", "True", "False", "0"]
