"""Jobs on which release 0.4.0 gave wrong advice. Verdicts come from scripted or recorded times."""

import contextlib
import functools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import choice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler

from lightning_dataperf import CachedDataset, DataTimeMonitor
from lightning_dataperf.loader.safety.check import Check
from lightning_dataperf.measure import subjects
from lightning_dataperf.measure.records import (
    BatchFacts,
    Competition,
    DecodeCacheStats,
    LoaderFacts,
    Phase,
    Profile,
    SampleCacheStats,
    Site,
    Startup,
    TransformCost,
    Workers,
)
from lightning_dataperf.measure.sampling import activity, competition, publishing, source, thread_clock, worker_usage
from lightning_dataperf.measure.sampling.repeatable import is_repeatable
from lightning_dataperf.measure.sampling.thread_clock import ThreadClock, Waiter
from lightning_dataperf.measure.sampling.totals import StackTotals
from lightning_dataperf.measure.sampling.worker_usage import MemoryReading, WorkerUsage, steady_growth
from lightning_dataperf.measure.sampling.workers import WorkerSamples, WorkerStats
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.report.diagnosis import comparison
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.schema import Decision, LoaderPlacement, Report
from tests import reports, support
from tests.planted import Samples
from tests.report.test_advice import changed, library, words

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
TUNED = {"tuned": True, "placements": [LoaderPlacement("train", "elastic", "")]}


def scripted(*sites, profile=None, **changes):
    """A run of 100 steps and 800 samples on two cores, which waits for all the time in these sites."""
    loop = reports.loop(sum(site.wall_s for site in sites) / 100, 0.01, steps=100, jitter=0)
    profiles = {"train": Profile(1000, list(sites), batch_size=8, length=800, **profile or {})}
    report = Report(**{"loops": {"train": loop}, "profiles": profiles, "cores": 2.0, "by_command": True, **changes})
    return replace(report, findings=findings(report))


def loop_of(waits):
    stats = LoopStats()
    for number, wait_s in enumerate(waits):
        stats.add(wait_s, wait_s + 0.01, 8, not number)
    return stats.report()


def cost_while_asleep(wait, release, expected):
    """What a thread is charged once it is asleep in `wait`. It tries until the kernel shows what is `expected`."""
    clocks, deadline = [], time.monotonic() + 60
    thread = threading.Thread(target=lambda: (clocks.append(ThreadClock()), wait()))
    thread.start()
    try:
        while time.monotonic() < deadline:
            time.sleep(0.01)
            for clock in clocks:
                clock.read()
                if not clock.running and expected(cost := clock.cost(Waiter(loads=True))):
                    return cost
    finally:
        release()
        thread.join()
        clocks[0].close()
    return None


@on_linux
@pytest.mark.parametrize("computes", [True, False])
def test_a_wait_for_a_child_process_is_cpu_work_only_if_the_child_computes(computes):
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        pytest.skip("this kernel does not list a thread's children")
    code = "import select, sys\nprint(flush=True)\nwhile not select.select([sys.stdin], [], [], {})[0]: pass"
    read, write = os.pipe()
    started = threading.Event()

    def wait():
        command = [sys.executable, "-I", "-S", "-c", code.format(0 if computes else None)]
        with subprocess.Popen(command, stdin=read, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            started.set()
            child.stdout.read()

    def expected(cost):
        return started.is_set() and (cost.cpu_s > 0.002 and not cost.blocked_s if computes else cost.blocked_s > 0.005)

    assert cost_while_asleep(wait, functools.partial(os.close, write), expected)
    os.close(read)


@on_linux
@pytest.mark.parametrize(("threads", "cpu", "queued", "parallel"), [(1, 0.25, 0.75, 0), (6, 1, 0, 0.5), (0, 0, 0, 0)])
def test_native_threads_that_get_a_quarter_of_a_core_each_are_cpu_work(monkeypatch, threads, cpu, queued, parallel):
    files = {"wchan": b"futex_wait", "stat": b"1 (decoder) R", "schedstat": b"100 300 1", "children": b""}
    with contextlib.closing(ThreadClock()) as clock:
        monkeypatch.setattr(thread_clock, "_read_once", lambda thread, name, most=0: files[name])
        monkeypatch.setattr(thread_clock, "_threads", lambda pid: range(-threads, 0))
        clock.running, clock._uncharged = False, [0.0, 1.0, 0.0]
        assert clock.cost(Waiter(loads=True)) == (cpu, 1 - cpu - queued, queued)
        assert clock.parallel_cpu_s == parallel


def test_a_decoder_that_fills_the_cores_by_itself_gets_no_workers():
    decoding = Site("decode", "data.py:1 read", "subprocess.run", cpu_s=10.0)
    assert scripted(decoding).findings[0].advice.endswith("about 2 workers.")
    first = scripted(decoding, profile={"parallel_cpu_s": 9.0}).findings[0]
    assert (first.code, first.advice) == ("cpu_bound", "") and "190 ms of CPU" in first.detail


def test_competing_programs_are_named_and_their_cores_are_not_offered_to_workers():
    decoding = Site("decode", "data.py:1 read", cpu_s=5.0, queued_s=5.0)
    first = scripted(decoding, profile={"competition": Competition(1.3, ["ffmpeg (pid 7)"])}).findings[0]
    assert "Other programs took 1.3 of the job's 2 cores, such as ffmpeg (pid 7)." in first.detail and not first.advice


@pytest.mark.parametrize(("allowed", "ours_s", "expected"), [(2, 5, 1.5), (2, 20, 0), (8, 5, 0)])
def test_competition_is_busy_time_that_is_not_ours_on_cores_that_we_need(monkeypatch, allowed, ours_s, expected):
    def advance(busy_s, ours_s, now):
        cores = [SimpleNamespace(user=busy_s / allowed, nice=0, system=0)] * allowed
        family = [SimpleNamespace(pid=0, cpu_times=lambda: (ours_s / 2, 0, ours_s / 2, 0))]
        monkeypatch.setattr(competition, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(competition.psutil, "cpu_times", lambda percpu: cores)
        monkeypatch.setattr(competition, "_family", lambda: family)

    monkeypatch.setattr(competition, "affinity", SimpleNamespace(own=lambda: range(allowed)))
    advance(0, 0, 0)
    meter = competition.CompetitionMeter(2.0)
    advance(20, ours_s, 10)
    assert meter.read().cores == expected


@pytest.mark.parametrize(
    ("megabytes", "free", "growth"),
    [
        ([0, 100, 200, 300, 400, 500, 600, 700], 0, 700),
        ([0, 100, 200, 300, 300, 300, 300, 300], 0, 0),
        ([0, 100, 200, 300, 400, 500, 600, 700], 1, 0),
    ],
    ids=["a list that grows", "a slow warm-up", "freed, and kept by the allocator"],
)
def test_memory_that_the_dataset_does_not_keep_is_no_growth(megabytes, free, growth):
    readings = [MemoryReading(size << 20, size << 20, at, free * size << 20) for at, size in enumerate(megabytes)]
    assert steady_growth(readings) == (growth << 20, 0)


@on_linux
def test_memory_that_malloc_keeps_is_read():
    if worker_usage._mallinfo() is None:
        pytest.skip("needs glibc 2.33")
    blocks = [bytearray(1 << 14) for _ in range(4096)]
    before = worker_usage._memory(0).free_bytes
    del blocks[::2]
    assert worker_usage._memory(0).free_bytes - before > 16 << 20


@pytest.mark.parametrize(
    ("messages", "expected"), [([(1, 300), (1, 0)], 0), ([(1, 300), (2, 0)], 0), ([(1, 300), (2, 200)], 200)]
)
def test_growth_that_goes_away_or_shows_in_one_worker_of_two_is_a_swing(messages, expected):
    stats = WorkerStats()
    for pid, growth in messages:
        stats.add(WorkerSamples("train", pid, StackTotals(), WorkerUsage(2, growth_bytes=growth), None))
    assert stats.summary().memory_growth_bytes == expected


@pytest.mark.parametrize(("step", "expected"), [(0, True), (50, False)])
def test_a_wait_that_rises_as_the_tuner_drops_a_worker_is_no_trend(step, expected):
    reading, loops = Site("read", "data.py:1 read", blocked_s=3.5), {"train": loop_of([0.02] * 50 + [0.05] * 50)}
    report = scripted(reading, loops=loops, decisions=[Decision(step, 1, "", 2, "train")], **TUNED)
    assert ("slowing_down" in [each.code for each in report.findings]) == expected


def here(seen):
    """Notes the activity of its caller's stack, as a sampler would."""
    stack = source.stack_of(threading.get_ident())
    start = max(number for number, frame in enumerate(stack) if frame.function.startswith("test_"))
    end = next((number for number, frame in enumerate(stack) if frame.function == "here"), None)
    seen.append(activity.loading(stack[start + 1 : end]))


def test_our_check_is_our_own_time_whatever_it_calls_and_is_no_slow_start():
    seen = []
    Check.ready(SimpleNamespace(_start=lambda: here(seen), _receive=bool, _launcher=None))
    assert [(each.stage, each.location.where) for each in seen] == [("dataperf", None)]
    check = Phase(sites=[Site(seen[0].stage, cpu_s=60)])
    assert not findings(Report(startup=Startup(60, {"first_batch": 60}, {"first_batch": check})))


@pytest.mark.parametrize("stage", ["start", "dataperf"])
def test_the_tuner_starting_workers_for_samples_that_sleep_is_no_finding(stage):
    sleeping = Site("read", "data.py:1 read", "time.sleep", blocked_s=0.05)
    report = scripted(sleeping, Site(stage, cpu_s=1.0, queued_s=0.5), **TUNED)
    assert [each.code for each in report.findings] == ["compute_bound"] and "Our own" in report.findings[0].detail


@pytest.mark.parametrize("decoded_bytes", [50_000, 20_000_000])
def test_a_cached_datasets_disk_is_that_of_the_samples_that_are_returned(decoded_bytes):
    facts = {"loader": LoaderFacts(repeatable=True), "batch": BatchFacts(1, 8 << 19), "decoded_bytes": decoded_bytes}
    first = scripted(Site("decode", "data.py:1 read", cpu_s=20.0), profile=facts).findings[0]
    assert first.advice == "Wrap the dataset in `CachedDataset(dataset)`. It needs 400 MB of disk for 800 samples."


def first_frame(index):
    return random.randrange(100)


class Clips(Samples):
    def __getitem__(self, index):
        return torch.tensor(self.start(index))

    def start(self, index):
        return first_frame(index)


class Seeded(Samples):
    def __init__(self, length):
        super().__init__(length)
        self.source = np.random.default_rng(0)


class Tiles(torch.utils.data.Sampler):
    """Its indices are boxes on a map, as torchgeo's are."""

    def __iter__(self):
        return iter([(slice(0, 1), slice(0, 1))])


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (DataLoader(Subset(Samples(4, lambda index: Image.new("L", (1, 1))), [0, 1]), shuffle=True), True),
        (DataLoader(Subset(Clips(4), [0, 1])), False),
        (DataLoader(Samples(4, lambda index: choice([1, 2]))), False),
        (DataLoader(Samples(4, lambda index: np.random.default_rng().integers(9))), False),
        (DataLoader(Seeded(4)), False),
        (DataLoader(Samples(4), sampler=Tiles()), False),
        (DataLoader(Samples(4), collate_fn=list), False),
    ],
    ids=["plain", "random clips", "choice", "a new generator", "its own generator", "boxes", "any objects"],
)
def test_cached_dataset_is_advised_only_for_what_it_accepts(loader, expected):
    facts = LoaderFacts(repeatable=is_repeatable(loader))
    report = scripted(Site("decode", "data.py:1 read", cpu_s=20.0), profile={"loader": facts})
    assert ("CachedDataset" in words(report)) == expected
    if expected:
        assert torch.equal(CachedDataset(loader.dataset)[0], loader.dataset[0])


@pytest.mark.parametrize(
    "cache",
    [{"decode_cache": DecodeCacheStats(83, 17, 1 << 30)}, {"sample_caches": [SampleCacheStats("D", 83, 17, 1)]}],
)
def test_a_cache_that_serves_is_credited_and_the_finding_is_what_is_left(cache):
    left = Site("transform", "data.py:9 augment", cpu_s=4.0, random=True)
    report = scripted(left, Site("cache", cpu_s=5.0), profile={"workers": Workers(2, 2)}, **cache)
    assert "served 83% of 100 reads" in words(report) and not any(each.advice for each in report.findings)
    assert {each.where for each in report.findings} == {None, left.where}


def test_a_hit_is_the_caches_time_and_a_miss_is_the_datasets(monkeypatch):
    misses, hits = [], []
    cached = CachedDataset(Samples(1, lambda index: here(misses)))
    cached[0]
    # In our own module's name, since it stands for our code.
    scope = {"__name__": "lightning_dataperf.cache", "note": functools.partial(here, hits)}
    scope["rebuild"] = cached._cache._codec.rebuild
    monkeypatch.setattr(cached._cache._codec, "rebuild", eval("lambda *args: note() or rebuild(*args)", scope))
    cached[0]
    assert (misses[0].stage, {(each.stage, each.location.where) for each in hits}) == ("transform", {("cache", None)})


@pytest.mark.parametrize(
    ("site", "dataset"),
    [
        (Site("transform", "data.py:5 __getitem__", cpu_s=9.0, random=True), "data.Pictures"),
        (Site("transform", "monai/x.py:1 f", cpu_s=9.0, transform="Spacingd"), "monai.data.dataset.CacheDataset"),
    ],
    ids=["a write to a cached picture", "a step that MONAI has cached"],
)
def test_a_costly_line_that_nothing_of_ours_covers_is_shown_with_no_advice(site, dataset):
    report = scripted(site, profile={"workers": Workers(2, 2), "loader": LoaderFacts(dataset=dataset)})
    assert [(each.where, each.advice) for each in report.findings] == [(site.where, "")]
    assert "time goes" in words(report) and "device" not in words(report)


def test_arrow_lists_are_traced_to_their_formatter_and_the_collector_is_left_alone():
    report = library("python objects")
    assert "PythonArrowExtractor" in report.findings[0].inside and "gc." not in words(report)


def test_a_tensor_dataset_with_collector_pauses_is_first_told_to_index_in_batches():
    report = library("tensor dataset")
    first = changed(report, {"sites": [*report.profiles["train"].sites, Site("gc", cpu_s=1.5)]}).findings[0]
    assert first.code == "gc_pauses" and "indexes each tensor once" in first.advice


def test_a_finding_names_one_place():
    sites = [Site("transform", f"data.py:{line} __getitem__", cpu_s=0.8) for line in range(5)]
    sites.append(Site("transform", "data.py:30 __call__", cpu_s=3.1, transform="Warp", random=True))
    profile = {"workers": Workers(2, 2), "transforms": [TransformCost("Warp", 3.1, True)]}
    (first,) = (report := scripted(*sites, profile=profile)).findings
    assert (first.where, first.advice) == ("data.py:30 __call__", "") and words(report).count("data.py") == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame does not know its class")
def test_torchs_own_sampler_is_named_by_its_class(monkeypatch):
    seen, draw = [], torch.multinomial
    scope = {"__name__": "torch", "note": functools.partial(here, seen), "draw": draw}
    monkeypatch.setattr(torch, "multinomial", eval("lambda *args, **kwargs: note() or draw(*args, **kwargs)", scope))
    list(DataLoader(range(4), 2, sampler=WeightedRandomSampler([1.0] * 4, 4)))
    assert (seen[0].stage, seen[0].location.call.split(".")[-2]) == ("sampler", "WeightedRandomSampler")


def test_a_tenfold_step_in_twelve_steps_is_marked_although_batches_come_in_bursts():
    quick, slow, stalled = (
        Report({"train": loop_of(waits)}) for waits in ([0] * 12, [0.365, 0, 0, 0] * 3, [0] * 11 + [1])
    )
    assert [comparison.compare(pair)[0].verdicts[1] for pair in ([quick, slow], [slow, quick], [quick, stalled])] == [
        "WORSE",
        "better",
        "",
    ]


@pytest.mark.parametrize(("epochs", "batches", "persists"), [(4, 25, True), (1, 100, False), (4, 5000, False)])
def test_first_workers_are_persistent_where_epochs_are_too_short_to_risk_their_start(epochs, batches, persists):
    stream = LoaderFacts(batches=batches, iterable=True, splits_itself=True)
    report = scripted(Site("transform", "data.py:1 warp", cpu_s=3.0), profile={"loader": stream})
    report = changed(report, loops={"train": replace(report.loops["train"], epochs=epochs)})
    said = report.findings[0].advice
    assert bool(changed(report, {"loader": replace(stream, edited=True)}).findings[0].advice) != persists
    assert said.startswith("Raise `num_workers` from 0 to 2")
    assert ("pass `persistent_workers=True`" in said, "do not see edits" in said) == (persists, persists)


def test_a_slow_first_batch_that_has_no_action_leaves_the_advice_to_the_next_cause():
    stats = LoopStats()
    for step in range(100):
        wait_s = 0.02 if step % 25 else 0.8
        stats.add(wait_s, wait_s + 0.01, 8, not step % 25)
    decoding = Site("decode", "data.py:1 read", cpu_s=5.0, decoder="cv2.imread")
    first, second = scripted(decoding, loops={"train": stats.report()}).findings
    assert (first.code, first.advice, second.code) == ("epoch_start", "", "cpu_bound") and "--cache" in second.advice


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_style_dataset_gets_more_workers_only_through_the_tuners_check(workers):
    reading = Site("read", "data.py:1 read", blocked_s=10.0, in_worker=bool(workers))
    report = scripted(reading, profile={"workers": Workers(workers, workers)})
    assert report.findings[0].advice.startswith("Run with `dataperf run --tune`. It first checks")
    refused = [LoaderPlacement("train", "fixed", "it holds a generator")]
    assert not changed(report, tuned=True, placements=refused).findings[0].advice


def test_a_stream_of_your_own_is_not_taken_to_split_itself():
    class Logs(IterableDataset):
        def __iter__(self):
            print(torch.utils.data.get_worker_info())
            return iter(range(4))

    facts = subjects.of_loader(DataLoader(Logs()))
    assert facts.iterable
    assert not scripted(Site("read", "data.py:1 read", blocked_s=10.0), profile={"loader": facts}).findings[0].advice


@pytest.mark.parametrize("edits", [True, False])
def test_an_edit_between_epochs_is_seen_in_a_transform_of_a_subset(edits):
    class Curriculum(support.Recorder):
        def on_train_epoch_end(self):
            dataset.transform.size += edits

    dataset, monitor = Samples(8), DataTimeMonitor()
    dataset.transform = SimpleNamespace(size=1)
    support.trainer(monitor, max_epochs=2).fit(Curriculum(), DataLoader(Subset(dataset, range(4)), 2))
    assert monitor.report().profiles["train"].loader.edited == edits


@pytest.mark.parametrize(("name", "advice"), [("lmdb", "persistent_workers"), ("gzipped hdf5", "CachedDataset")])
def test_a_dataset_that_is_edited_between_epochs_gets_nothing_that_would_miss_the_edit(name, advice):
    report = library(name)
    assert advice in words(report)
    assert advice not in words(changed(report, {"loader": replace(report.profiles["train"].loader, edited=True)}))


@pytest.mark.parametrize("training", [True, False])
def test_a_draw_that_no_name_shows_is_measured(training):
    dataset = Samples(4, lambda index: torch.nn.functional.dropout(torch.ones(4), training=training))
    publishing.start(dataset)
    try:
        list(DataLoader(dataset, 2))
        assert publishing.draws(dataset) == training
    finally:
        publishing.stop(dataset)


def spin_until_set(path):
    while not os.path.exists(path):
        pass


@on_linux
def test_a_wait_for_a_process_pool_that_computes_is_cpu_work(tmp_path):
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        pytest.skip("this kernel does not list a thread's children")
    submitted = threading.Event()

    def wait():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            future = pool.submit(spin_until_set, tmp_path / "done")
            submitted.set()
            future.result()

    def expected(cost):
        return submitted.is_set() and cost.cpu_s > 0.002 and not cost.blocked_s

    assert cost_while_asleep(wait, (tmp_path / "done").touch, expected)
