"""The verdict and the action for recorded runs on real libraries."""

import re
from dataclasses import replace

import pytest

from lightning_dataperf.measure.records import KernelStats, LoaderFacts, Phase, Site, Startup
from lightning_dataperf.report.diagnosis import forecast
from lightning_dataperf.report.diagnosis.advice import workers_option
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Decision, LoaderPlacement
from tests.report.runs import JOBS, LIBRARIES, recorded, recordings

NAMES = list(recordings(LIBRARIES))


def library(name):
    return recorded(name, LIBRARIES)


def changed(report, profile=None, **changes):
    """With the findings for these changes to the report, and to its train profile."""
    profiles = {**report.profiles, "train": replace(report.profiles["train"], **profile or {})}
    report = replace(report, profiles=profiles, **changes)
    return replace(report, findings=findings(report))


def words(report):
    return " ".join(text.summary(report, None, {}).split())


@pytest.mark.parametrize(
    ("name", "code", "said", "action", "never"),
    [
        ("tokenizer", "cpu_bound", "PreTrainedTokenizerBase", "", "local disk"),
        ("lmdb", "epoch_start", "importing", "Pass `persistent_workers=True`", "slow_samples"),
        ("python objects", "gc_pauses", "garbage collector", "Run with `dataperf run --tune`", "slow_samples"),
        ("gzipped hdf5", "cpu_bound", "decompressing", "Wrap the dataset in `CachedDataset(dataset)`", "fewer"),
        ("simclr", "cpu_bound", "ColorJitter", "Run with `dataperf run --fast`.", "on the device"),
        ("tensor dataset", "per_sample_overhead", "4096 samples", "Run with `dataperf run --tune`", "ahead of"),
        ("pyg", "per_sample_overhead", "collating", "Run with `dataperf run --tune`. It first checks", "whole tensors"),
        ("litdata", "cpu_bound", "ColorJitter", "Raise `num_workers` from 0 to 2", "get_worker_info"),
        ("hugging face stream", "cpu_bound", "ColorJitter", "Raise `num_workers` from 0 to 2", "get_worker_info"),
        ("hugging face stream, tuned", "cpu_bound", "with 0 workers", "Raise `num_workers` from 0 to 2", "--tune"),
        ("tv_tensors", "cpu_bound", "pil_loader", "Run with `dataperf run --fast --cache`", "CachedDataset"),
        ("torchvision", "cpu_bound", "Resize", "Run with `dataperf run --cache`", "CachedDataset"),
        ("basicsr", "cpu_bound", "with 2 workers", "Run with `dataperf run --cache`", "Raise"),
        ("yolo", "cpu_bound", "load_image", "Run with `dataperf run --cache`", "num_workers"),
        ("yolo preload", "slow_startup", "cache_images, in cv2.imdecode", "Run with `dataperf run --cache`", "Save"),
        (
            "albumentations",
            "cpu_bound",
            "down to albumentations.augmentations",
            "Run with `dataperf run --tune`",
            "Cache",
        ),
        ("monai", "cpu_bound", "image_reader.py", "Run with `dataperf run --cache`", "CachedDataset"),
    ],
)
def test_the_first_finding_has_the_cause_and_an_action_that_suits_the_library(name, code, said, action, never):
    report = library(name)
    first = report.findings[0]
    assert (first.code, first.advice[: len(action) or None]) == (code, action)
    assert said in first.message and never not in words(report)


def test_only_our_own_switches_and_the_loaders_two_options_are_prescribed():
    ours = (
        r"Run with `dataperf run( --\w+)+`|Add `\w+\(\)`|Wrap the dataset in `CachedD|Raise `num_w|Pass `persistent_w"
    )
    for report in every_report():
        advised = [each for each in report.findings if each.advice and each.code != "data_bound"]
        assert len(advised) <= 1 and all(re.match(ours, each.advice) for each in advised), advised


@pytest.mark.parametrize("tuned_to", [None, 0, 1, 2, 16])
def test_a_change_of_nothing_is_forecast_to_gain_nothing(tuned_to):
    for report in every_report():
        for name in report.loops:
            decisions = [] if tuned_to is None else [Decision(5, tuned_to, "", 2, name)]
            case = LoopCase(name, replace(report, decisions=decisions))
            assert forecast.step_s(case, case.workers) == pytest.approx(max(case.step_s, case.compute_s))


def test_a_flag_that_is_on_is_kept_and_is_not_the_advice():
    report = library("tv_tensors")
    first = changed(report, kernels=KernelStats()).findings[0]
    assert first.advice.startswith("Run with `dataperf run --fast --cache`. `--cache` skips")
    assert not changed(library("simclr"), kernels=KernelStats()).findings[0].advice


def test_a_trainer_without_the_command_is_told_of_the_callbacks():
    first = changed(library("tv_tensors"), by_command=False, plain_loop=False).findings[0]
    assert first.advice.startswith("Add `FastLoading()` and `DecodeCache()`") and "--" not in first.advice


def test_a_decode_that_is_as_quick_as_a_hit_gets_no_cache():
    report = library("basicsr")
    tiny = changed(report, {"batch_size": 4000}, loops={"train": replace(report.loops["train"], samples=64_000)})
    assert not tiny.findings[0].advice


def test_the_summary_has_the_cost_of_each_transform_or_else_of_each_line_if_there_is_no_advice():
    assert re.search(r"What each train transform costs: .* ColorJitter [\d.]+ ms \d+% yes", words(library("simclr")))
    assert "Where the train loader's time goes" in words(library("tokenizer"))
    assert "time goes" not in words(library("basicsr")) + words(recorded("data in memory"))


def test_the_caches_size_counts_both_pictures_of_a_pair():
    megabytes = int(re.search(r"up to (\d+) MB", library("basicsr").findings[0].advice)[1])
    assert megabytes == pytest.approx(64 * 3 * (1280 * 720 + 640 * 360) / 2**20, abs=1)


def test_a_sleep_is_called_a_wait():
    report = recorded("slow storage in the main process")
    assert "waits, and uses no CPU" in report.findings[0].verdict
    assert "short of CPU" not in words(report) and "prepares" not in words(report)
    assert "Cache" not in words(changed(report, tuned=True))


def test_a_wait_for_storage_gets_workers_even_if_an_epoch_has_few_batches():
    report = changed(recorded("a slow server, from stock workers"), {"loader": LoaderFacts(batches=12)})
    assert report.findings[0].advice.endswith("A worker that waits needs no core.")


def test_a_refused_loader_gets_what_must_change_before_it_can_have_workers():
    refused = LoaderPlacement("train", "main process", "it holds an iterator", "Replace the iterator `rows`.")
    report = changed(recorded("slow storage in the main process"), tuned=True, placements=[refused])
    assert report.findings[0].advice == refused.fix and report.findings[0].speedup


@pytest.mark.parametrize(
    ("step_cores", "clock", "expected"), [(1.9, "host", True), (1.0, "host", False), (1.9, "cuda", False)]
)
def test_a_step_on_all_the_cores_leaves_none_for_new_workers(step_cores, clock, expected):
    first = changed(library("tokenizer"), {"step_cores": step_cores}, clock=clock).findings[0]
    assert first.advice.partition("It needs ")[2] == ("" if expected else "about 2 workers.")


def test_ultralytics_is_told_of_its_own_option_for_workers():
    sites = [Site("transform", "ultralytics/data/augment.py:1 warp", cpu_s=0.6, random=True, installed=True)]
    report = changed(library("yolo"), {"sites": sites, "flame": {}})
    assert workers_option(LoopCase("train", report)) == "`workers=`"


def with_startup(report, site, phase):
    return changed(report, startup=Startup(site.wall_s, {phase: site.wall_s}, {phase: Phase(sites=[site])}))


def test_imports_never_lead_a_wait():
    report = with_startup(
        library("tokenizer"), Site("import", "train.py:1 <module>", "import torch", cpu_s=60), "imports"
    )
    assert [each.code for each in report.findings] == ["cpu_bound", "slow_startup"]


def test_a_short_trial_of_a_long_job_leads_with_the_loss_over_the_whole_job():
    trial = with_startup(library("tokenizer"), Site("read", "train.py:1 scan", blocked_s=60), "dataset")
    assert trial.findings[0].code == "slow_startup"
    long = changed(trial, planned_steps=100_000)
    assert long.findings[0].code == "cpu_bound" and "Over the planned 100,000 steps" in words(long)


@pytest.mark.parametrize(("seconds", "expected"), [(5, []), (25, ["ultralytics.YOLO.__init__"])])
def test_a_librarys_own_set_up_counts_only_when_it_is_long(seconds, expected):
    building = Site("transform", "train.py:3 <module>", "ultralytics.YOLO.__init__", cpu_s=seconds)
    found = with_startup(library("yolo"), building, "script").findings
    assert [each.call for each in found if each.code == "slow_startup"] == expected


def test_stacks_of_one_off_work_do_not_support_a_verdict():
    report = library("basicsr")
    importing = Site("import", "train.py:1 read", in_worker=True, cpu_s=1000.0)
    first = changed(report, {"sites": [*report.profiles["train"].sites, importing]}).findings[0]
    assert (first.code, first.where, first.call) == ("data_bound", None, None) and "too few stacks" in first.verdict


@pytest.mark.parametrize(("times", "expected"), [(1, False), (2, True)])
def test_a_sample_that_is_slow_in_only_one_epoch_is_a_one_off_cost(times, expected):
    report = recorded("four slow samples, in the main process")
    profile, loop = report.profiles["train"], replace(report.loops["train"], epochs=2)
    slow = [replace(profile.slow_samples[0], load_s=profile.slow_s / times)]
    found = changed(report, {"slow_samples": slow}, loops={"train": loop}).findings
    assert ("slow_samples" in [each.code for each in found]) == expected


def every_report():
    return [*map(library, NAMES), *map(recorded, JOBS)]


def test_each_finding_has_one_figure_for_its_gain():
    for report in every_report():
        for finding in report.findings:
            shown = words(replace(report, findings=[finding]))
            expected = finding.code not in ("compute_bound", "data_bound", "worker_memory")
            assert len(re.findall(r"[\d.]+x faster|At most [\d.]+ m?s", shown)) == expected, shown


@pytest.mark.parametrize(("terminal", "most"), [(70, 70), (300, 120)])
def test_lines_fit_the_terminal_and_never_pass_120_columns(terminal, most, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(terminal))
    for report in every_report():
        for shown in (text.summary(report, "dataperf.json", {}), text.whole(report, "dataperf.json")):
            assert max(map(len, shown.splitlines())) <= most, shown


def test_the_place_the_evidence_the_action_and_the_gain_each_begin_a_line():
    lines = text.summary(library("basicsr"), None, {}).splitlines()
    assert [line.split()[0] for line in lines if re.match(r" {4}\w", line)] == ["Where:", "Evidence:", "Next:", "Gain:"]
