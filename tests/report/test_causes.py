"""What the sampler must see of each kind of cause on any machine, and what a report says of its run."""

import functools
import gc
import multiprocessing.process
import sys
import time

import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_dataperf import CachedDataset, DataTimeMonitor, WorkerTuner
from lightning_dataperf.measure.accumulation import Accumulation
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.report import origin
from lightning_dataperf.report.render import text
from tests import planted, support
from tests.planted import Job, Samples, loader
from tests.report.runs import diagnose

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells computing from queueing")


def sites(report):
    return [site for part in [*report.profiles.values(), *report.startup.details.values()] for site in part.sites]


def names(report):
    return " ".join(f"{each.where} {each.call} {each.inside}" for each in [*sites(report), *report.findings])


def test_our_memory_probe_is_never_named(monkeypatch):
    def slowly(process):
        probes.append(time.sleep(0.2))
        return probe(process)

    probes, probe = [], psutil._psplatform.Process.memory_full_info
    monkeypatch.setattr(psutil._psplatform.Process, "memory_full_info", slowly)
    support.retune(monkeypatch, [(1, 2), (2, 2)], every=4)
    report = diagnose(Job(loader(Samples(64)), callbacks=(WorkerTuner(),)))
    assert probes and "psutil" not in names(report) and "slowly" not in names(report)
    assert "decode" not in {site.stage for site in report.profiles["train"].sites}


def test_our_wrapper_around_the_start_of_a_worker_is_never_named(monkeypatch):
    monkeypatch.setattr(multiprocessing.process, "_cleanup", functools.partial(time.sleep, 0.15))
    report = diagnose(Job(loader(Samples(8), 1), epochs=2))
    assert "multiprocessing.process" in names(report) and "lightning_dataperf" not in names(report)


def test_with_too_few_stacks_nothing_is_named(clock, monkeypatch):
    monkeypatch.setattr("lightning_dataperf.report.diagnosis.findings.MIN_STACKS", 10**6)
    first = diagnose(Job(loader(Samples(16, lambda index: clock.sleep(1) or time.sleep(0.005))))).findings[0]
    assert (first.code, first.where, first.call, first.speedup) == ("data_bound", None, None, None)
    assert "too few stacks" in first.message


def import_a_slow_module(index):
    if index == 2:
        import slow_to_import  # noqa: F401


@pytest.mark.forks
def test_a_workers_first_import_is_no_slow_sample(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.3)\n")
    monkeypatch.syspath_prepend(tmp_path)
    profile = diagnose(Job(loader(Samples(16, import_a_slow_module), 1))).profiles["train"]
    assert {site.stage for site in profile.sites if "slow_to_import" in str(site.where)} == {"import"}
    assert 2 not in [sample.index for sample in profile.slow_samples]


def collect_and_read(index):
    if index % 4 == 1:
        gc.collect()
        time.sleep(0.05)


def test_the_collectors_pauses_are_its_own_stage_and_its_callback_is_removed():
    objects, before = [[] for _ in range(500_000)], list(gc.callbacks)
    profile = diagnose(Job(loader(Samples(24, collect_and_read)))).profiles["train"]
    assert objects and any(site.stage == "gc" and site.cpu_s for site in profile.sites)
    assert gc.callbacks == before


class Compose:
    def __init__(self, *steps):
        self.transforms = list(steps)

    def __call__(self, sample):
        for step in self.transforms:
            step(sample)


class Resize:
    def __call__(self, sample):
        planted.busy(0.01)


class Jitter:
    def __call__(self, sample):
        planted.busy(0.01 + 0 * torch.rand(1).item())


class Normalise(Resize):
    def __call__(self, sample):
        super().__call__(sample)


def test_a_step_is_cacheable_until_a_random_one_has_run():
    report = diagnose(Job(loader(Samples(24, Compose(Resize(), Compose(Jitter()), Normalise())))))
    found = {each.name: (each.random, each.cacheable) for each in report.profiles["train"].transforms}
    assert found == {"Resize": (False, True), "Jitter": (True, False), "Normalise": (False, False)}
    assert "What each train transform costs" in text.whole(report, "dataperf.json")
    assert any("Compose" in path or "__call__;" in path for path in report.profiles["train"].flame)


class Lambda:
    def __init__(self, function):
        self.function = function

    def __call__(me, sample):
        return me.function(sample)


def pause():
    return 0.01 + 0 * torch.rand(1).item()


def tilt(sample):
    planted.busy(pause())


def flatten(sample):
    planted.busy(0.01)


def test_plain_and_wrapped_functions_are_steps_and_are_random_if_their_helpers_are():
    report = diagnose(Job(loader(Samples(24, Compose(flatten, Lambda(tilt), lambda sample: Jitter()(sample))))))
    found = {each.name: (each.random, each.cacheable) for each in report.profiles["train"].transforms}
    assert found.items() >= {"flatten": (False, True), "Lambda": (True, False), "<lambda>": (True, False)}.items()


@pytest.mark.parametrize(
    ("side", "before", "kept"),
    [(1400, (), True), (1400, (flatten,), False)],
    ids=["comes first", "comes second"],
)
def test_only_a_first_resize_is_one_that_the_decode_cache_keeps(side, before, kept):
    class Resize:
        def __call__(self, sample):
            Image.new("RGB", (1500, 1500)).resize((side, side))

    sites = diagnose(Job(loader(Samples(12, Compose(*before, Resize()))))).profiles["train"].sites
    resizing = max((each for each in sites if each.transform == "Resize"), key=lambda each: each.cpu_s)
    assert resizing.late_or_enlarging != kept


@pytest.mark.parametrize(
    ("computes", "optimises", "expected"),
    [
        ([0, 0, 0, 4], [False, False, False, True], [2, 2, 2, 2]),
        ([1, 1, 1, 3], [False, False, False, True], [2, 2, 2, 4]),
        ([0, 0, 0, 0], [False] * 4, [1, 1, 1, 1]),
    ],
    ids=["fetched together", "computed one by one", "no optimiser"],
)
def test_batches_that_are_fetched_for_one_optimiser_step_share_its_compute(computes, optimises, expected):
    steps = Accumulation(LoopStats())
    for compute_s, optimised in zip(computes, optimises, strict=True):
        steps.add(1.0, 1.0 + compute_s, 8, False, optimised)
    steps.flush()
    timeline = steps.stats.report().timeline
    assert (timeline.data_s, timeline.step_s) == ([1] * 4, expected)


def test_the_report_has_what_each_cached_dataset_saved_in_this_run():
    cached = CachedDataset(Samples(8, planted.read_quickly))
    assert len([cached[0], cached[0]]) == 2
    report = diagnose(Job(loader(ConcatDataset([Subset(cached, range(8)), Samples(4)])), epochs=3))
    ((name, hits, misses, saved_s),) = (vars(each).values() for each in report.sample_caches)
    assert (name, hits, misses) == ("Samples", 17, 7) and saved_s >= 17 * 0.002
    assert "Each CachedDataset" in text.whole(report, "dataperf.json")


def test_the_report_has_what_ran_and_how_many_steps_are_planned():
    class Stop(planted.SlowCallback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = True

    report = diagnose(Job(loader(Samples(40)), epochs=100, callbacks=(Stop(),)))
    assert (report.loops["train"].steps, report.planned_steps) == (1, 1000)
    assert report.origin.started and report.origin.host and report.origin.versions["torch"] == torch.__version__


def test_the_command_line_is_kept_without_its_secrets():
    words = [
        "train.py",
        "--hf-token",
        "abc",
        "--api_key=abc",
        "--data",
        "s3://me:abc@bucket/a b",
        "--tokenizer",
        "bert",
    ]
    shown = "train.py --hf-token ... --api_key=... --data 's3://...@bucket/a b' --tokenizer bert"
    assert origin.command(words) == shown


class NotInWorkers(support.Numbers):
    def sample(self, index):
        return (each for each in ())


def test_workers_that_never_deliver_are_not_announced(monkeypatch, said):
    support.retune(monkeypatch, [(2, 2)])
    data = DataLoader(NotInWorkers(48), 4, collate_fn=list)

    class Module(planted.Model):
        def transfer_batch_to_device(self, batch, *args):
            return batch

    Job(data, Module(0), callbacks=(WorkerTuner(),)).fit(DataTimeMonitor())
    assert said("not tuned") and not said("-> 2 workers")


def test_workers_that_deliver_are_announced(monkeypatch, said):
    support.retune(monkeypatch, [(1, 2)])
    Job(loader(Samples(48)), callbacks=(WorkerTuner(min_workers=1),)).fit()
    assert said("0 -> 1 worker")
