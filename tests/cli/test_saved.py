"""`dataperf report` and `dataperf compare`."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.cli.main import main
from lightning_dataperf.report import report_file, report_reader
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
    assert within(json.loads(path.read_text()), report_reader.load(str(path)).to_dict())
    assert main(["report", str(path)]) == main(["report", str(path), "--html", "page.html"]) == 0
    assert main(["compare", str(path), str(path), "--fail-on-regression"]) == 0
    assert "train waited for data" in capsys.readouterr().out


def test_a_forked_childs_report_from_release_0_3_0_opens_without_its_negative_phase():
    path = support.ROOT / "tests/stored/forked-report-0.3.0.json"
    stored, opened = json.loads(path.read_text()), report_reader.load(str(path)).to_dict()
    phases = stored["startup"]["phases"]
    assert phases["script"] < -1
    phases |= {"imports": 0, "script": phases["imports"] + phases["script"]}
    assert within(stored, opened) and main(["report", str(path), "--html", "page.html"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_reads_the_same_after_windows_has_saved_it(encoding):
    Path("run.JSON").write_bytes(f"\r\n{LATEST}\r\n".replace("\n", "\r\n").encode(encoding))
    assert report_reader.load("run.JSON") == report_reader.load(str(STORED[-1]))


def test_sorted_keys_leave_the_phases_in_their_order():
    Path("run.json").write_text(json.dumps(json.loads(LATEST), sort_keys=True))
    assert list(report_reader.load("run.json").startup.phases) == list(json.loads(LATEST)["startup"]["phases"])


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
        report_file.save(report, report_file.for_rank("dataperf.json", rank))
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
