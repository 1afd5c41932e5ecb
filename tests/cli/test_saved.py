"""`dataperf report` and `dataperf compare`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.cli.main import main
from lightning_dataperf.measure.records import DecodeCacheStats
from lightning_dataperf.report import files as report_files
from lightning_dataperf.report.schema import Finding, Rank
from tests import reports, support

STORED = sorted((support.ROOT / "tests/stored").glob("report-*.json"))
LATEST = STORED[-1].read_text()


def within(stored, opened):
    if isinstance(stored, dict):
        return all(within(value, opened[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(within, stored, opened))
    return stored == opened


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_report_from_each_release_opens_whole(path, capsys):
    assert within(json.loads(path.read_text()), report_files.load(str(path)).to_dict())
    assert main(["report", str(path)]) == main(["report", str(path), "--html", "page.html"]) == 0
    assert main(["compare", str(path), str(path), "--fail-on-regression"]) == 0
    assert "train waited for data" in capsys.readouterr().out


def test_the_report_of_release_0_5_0_shows_its_kernels_and_its_competition(capsys):
    report = report_files.load(path := str(support.ROOT / "tests/stored/report-0.5.0.json"))
    profile = report.profiles["train"]
    assert "adjust_contrast" in report.kernels.ran and not report.kernels.turned_off
    assert profile.competition.cores > 0 and "cache" in {site.stage for site in profile.sites}
    assert main(["report", path]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "adjust_contrast ran" in shown and profile.competition.processes[0] in shown


def test_a_forked_childs_report_from_release_0_3_0_opens_without_its_negative_phase():
    path = support.ROOT / "tests/stored/forked-report-0.3.0.json"
    stored, opened = json.loads(path.read_text()), report_files.load(str(path)).to_dict()
    phases = stored["startup"]["phases"]
    assert phases["script"] < -1
    phases |= {"imports": 0, "script": phases["imports"] + phases["script"]}
    assert within(stored, opened) and main(["report", str(path), "--html", "page.html"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_a_report_reads_the_same_after_windows_has_saved_it(encoding):
    Path("run.JSON").write_bytes(f"\r\n{LATEST}\r\n".replace("\n", "\r\n").encode(encoding))
    assert report_files.load("run.JSON") == report_files.load(str(STORED[-1]))


def test_sorted_keys_leave_the_phases_in_their_order():
    Path("run.json").write_text(json.dumps(json.loads(LATEST), sort_keys=True))
    assert list(report_files.load("run.json").startup.phases) == list(json.loads(LATEST)["startup"]["phases"])


def test_keys_from_a_later_release_are_ignored():
    Path("run.json").write_text(LATEST.replace('"steps": ', '"later": [-1, NaN], "steps": '))
    assert report_files.load("run.json") == report_files.load(str(STORED[-1]))


@pytest.mark.parametrize("folder", ["a::b", "run*", "run[1]", "~nobody here", "file:a", "~/logs", "memory://b/run[1]"])
def test_reports_are_claimed_saved_and_found_in_any_folder(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    paths = [report_files.claim(f"{folder}/version_0") for _ in range(2)]
    assert [os.path.basename(path) for path in paths] == ["dataperf.json", "dataperf-1.json"]
    report_files.save(report := reports.report(), paths[1])
    found = report_files.find(folder)
    assert len(found) == 2 and report_files.load(found[0]) == report
    assert "://" in folder or os.path.isfile(os.path.expanduser(f"{folder}/version_0/dataperf-1.json"))
    assert main(["report", folder]) == main(["report", folder, "--html"]) == 0


def test_runs_that_start_together_claim_a_name_each():
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(report_files.claim, ["logs"] * 40))) == len(os.listdir("logs")) == 40


def test_a_reader_keeps_the_whole_of_a_report_that_is_saved_again():
    with open(reports.saved("run.json", steps=9)) as file:
        reports.saved("run.json", steps=10)
        assert json.load(file)["loops"]["train"]["steps"] == 9


def test_a_report_is_found_through_a_link_and_read_from_a_pipe():
    reports.saved("elsewhere/dataperf.json")
    os.mkdir("logs")
    os.symlink("../elsewhere", "logs/latest")
    os.symlink("gone", "logs/broken")
    assert report_files.find("logs") == ["logs/latest/dataperf.json"]
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(Path("pipe").write_text, LATEST)
        assert main(["report", "pipe"]) == 0


@pytest.mark.parametrize(
    ("words", "page"),
    [
        ("--html logs", "logs/dataperf.html"),
        ("logs --html", "logs/dataperf.html"),
        ("--html run.html logs", "run.html"),
        ("logs --html run.html", "run.html"),
    ],
)
def test_html_comes_before_or_after_the_run(words, page):
    reports.saved("logs/dataperf.json")
    assert main(["report", *words.split()]) == 0 and Path(page).exists()


def test_a_report_opens_although_its_decode_cache_cost_more_than_it_saved():
    report_files.save(report := replace(reports.report(), decode_cache=DecodeCacheStats(saved_s=-0.5)), "run.json")
    assert report_files.load("run.json") == report


def test_a_folder_stands_for_its_latest_report(capsys):
    for version in (9, 10):
        os.utime(reports.saved(f"logs/version_{version}/dataperf.json", steps=version), (0, 0))
    assert main(["report", "logs", "--html"]) == 0
    assert "the latest of 2 reports" in capsys.readouterr().out
    assert Path("logs/version_10/dataperf.html").exists()


@pytest.mark.parametrize("command", [["report"], ["compare", str(STORED[-1])]], ids=lambda words: words[0])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        (LATEST[:700], "is truncated"),
        (LATEST.replace('"format": 1', '"format": 2'), "newer format 2, and this release reads format 1. Upgrade"),
        (LATEST.replace('"steps": ', '"steps": -', 1), "`loops.train.steps` must be a number from 0 up"),
        (LATEST.replace('"wall_s"', '"other"', 1), "`loops.train.wall_s` is missing"),
        (LATEST.replace('"wall_s": ', '"wall_s": NaN, "x": ', 1), "`loops.train.wall_s` must be a number from 0 up"),
        (LATEST.replace('"wall_s": ', '"wall_s": 1e30, "x": ', 1), "`loops.train.wall_s` must be a number from 0 up"),
        (LATEST.replace('"steps": ', '"steps": "9", "x": ', 1), "`loops.train.steps` is invalid (Expected `int`"),
        (LATEST.replace('"imports": ', '"imports": null, "x": ', 1), "`startup.phases.imports` is invalid"),
        ("epoch,step\n0,1\n", "line 1, column 1"),
        ("[1]", "not a dataperf report"),
        ("[" * 100_000, "not a dataperf report"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_report_is_named_with_its_fault(capsys, command, content, message):
    if content is not None:
        Path("bad.json").write_text(content)
    assert main([*command, "bad.json"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("dataperf: error: bad.json ") and message in error and error.count("\n") == 1


def leaves(value, path=()):
    yield path
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield from leaves(value[key], (*path, key))


ODD = [None, 0, -1, 1, 0.5, 1e17, float("nan"), True, "", "<b>\x1b", [], {}]


@given(st.lists(st.tuples(st.sampled_from(list(leaves(json.loads(LATEST)))[1:]), st.sampled_from(ODD)), max_size=40))
def test_any_changed_value_is_shown_or_refused(changes):
    for (*parents, key), value in changes:
        inner = stored = json.loads(LATEST)
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
        Path("odd.json").write_text(json.dumps(stored))
        for words in (["report", "odd.json"], ["report", "odd.json", "--html"], ["compare", "odd.json", "odd.json"]):
            assert main(words) in (0, 2)


@pytest.mark.parametrize("target", [".", "run.json", "run.json/page.html"])
def test_a_page_never_replaces_a_report(capsys, target):
    before = Path(reports.saved("run.json")).read_text()
    assert main(["report", "run.json", "--html", target]) == 2
    assert "--html: " in capsys.readouterr().err and Path("run.json").read_text() == before


def test_the_ranks_of_a_killed_run_are_read_from_their_own_files(capsys):
    slow = Finding("io_bound", "It reads slowly.", "Read faster.", "data.py:3 read")
    for rank, data_s, cause in ((0, 1.0, None), (1, 15.0, slow)):
        ranks = [Rank(rank, f"node{rank}", 200, 20.0, data_s, data_s, 6.0, cause)]
        report = replace(reports.report(status="running"), rank=rank, world_size=2, ranks=ranks)
        report_files.save(report, report_files.for_rank("dataperf.json", rank))
    assert main(["report", "."]) == 0
    assert "slow_rank: The slow one is rank 1, on node1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "regression"),
    [
        ({"seed": 1}, None),
        ({"data_s": 0.025}, None),
        ({"data_s": 0.001}, None),
        ({"first_s": 1.5}, None),
        ({"imports_s": 60.0}, None),
        ({"batch_size": 16, "data_s": 0.04, "compute_s": 0.16}, None),
        ({"data_s": 0.04}, "train data time"),
        ({"compute_s": 0.1}, "train step time"),
        ({"batch_size": 4}, "train samples/s"),
        ({"setup_s": 30.0}, "start-up after imports"),
    ],
    ids=str,
)
def test_only_a_change_for_the_worse_beyond_the_noise_fails(capsys, change, regression):
    runs = [reports.saved("before.json"), reports.saved("after.json", **change)]
    assert main(["compare", *runs]) == 0
    assert main(["compare", *runs, "--fail-on-regression"]) == bool(regression)
    assert (f"Regression: {regression}, in run 2" if regression else "No regression") in capsys.readouterr().out


def test_each_of_many_runs_is_held_against_the_first(capsys):
    runs = [reports.saved(f"{data_s}.json", data_s=data_s, jitter=0) for data_s in (0.02, 0.0, 0.07)]
    assert main(["compare", *runs, "--fail-on-regression"]) == 1
    assert "100 ms 80 ms (-20%) better 150 ms (+50%) WORSE" in " ".join(capsys.readouterr().out.split())
    assert main(["compare", *runs, "--fail-on-regression", "--tolerance", "60"]) == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"name": "test"}, "lacks the baseline's loop"),
        ({"steps": 0}, "no completed step"),
        ({"status": "failed"}, "cannot"),
    ],
)
def test_runs_that_cannot_be_compared_never_pass(capsys, other, message):
    assert main(["compare", reports.saved("a.json"), reports.saved("b.json", **other), "--fail-on-regression"]) == 2
    assert message in capsys.readouterr().err


def test_one_run_is_no_comparison(capsys):
    assert main(["compare", reports.saved("a.json")]) == 2
    assert "two runs or more" in capsys.readouterr().err
