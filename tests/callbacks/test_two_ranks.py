"""Real DDP over gloo."""

import json
import os
from pathlib import Path

import pytest

from tests import support

pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("ddp"), os.getcwd()
    os.chdir(folder)
    try:
        support.run_script("two_ranks.py", "ddp")
    finally:
        os.chdir(before)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_samples_and_weights_are_the_stock_runs_while_ranks_decide_differently(ranks):
    for rank in ranks:
        assert rank["tuned"] == rank["stock"]
        assert rank["tuned with workers"] == rank["stock with workers"]
    assert ranks[0]["tuned"]["seen"] != ranks[1]["tuned"]["seen"]
    assert 0 < ranks[1]["decisions"] < ranks[0]["decisions"]


def test_no_draw_repeats_across_ranks_and_decisions_change_none(ranks):
    assert all(rank["retuned draws"] == rank["fixed draws"] for rank in ranks)
    assert len({*ranks[0]["fixed draws"], *ranks[1]["fixed draws"]}) == 3 * 48 * 3


def test_each_rank_resumes_with_its_own_draws(ranks):
    for whole, rest in (rank["resumed draws"] for rank in ranks):
        assert rest == whole[len(whole) // 3 :]


def test_ranks_with_the_same_shard_draw_alike(ranks):
    assert ranks[0]["one shard"] == ranks[1]["one shard"]


def test_each_rank_saves_its_own_report(folder, ranks):
    reports = {path.name: json.loads(path.read_text()) for path in (folder / "reports").iterdir()}
    assert {name: (report["rank"], report["loops"]["train"]["steps"]) for name, report in reports.items()} == {
        "dataperf.json": (0, 36),
        "dataperf.rank1.json": (1, 36),
    }


def test_ranks_may_stop_unevenly(ranks):
    assert [rank["uneven steps"] for rank in ranks] == [2, 6]


@pytest.mark.parametrize(("how", "length"), [("plain loop", 48), ("fabric", 48), ("own data", 8)])
def test_a_sharded_tuned_loader_gives_each_sample_once(ranks, how, length):
    assert sorted(ranks[0][how] + ranks[1][how]) == list(range(length))


@pytest.mark.parametrize("how", ["refused in a loop", "refused in a trainer"])
def test_an_unsharded_tuned_loader_is_refused(ranks, how):
    assert all("Wrap it later" in rank[how] for rank in ranks)


@pytest.mark.slow
def test_results_come_back_from_spawned_ranks():
    done = support.run_script("two_ranks.py", "spawn")
    assert json.loads(done.stdout.splitlines()[-1]) == [18, [1]]


@pytest.mark.slow
def test_a_rank_that_waits_only_for_another_is_told_the_true_step():
    support.run_script("late_rank.py")
    [(workers, reason)] = json.loads(Path("rank0.json").read_text())
    assert workers == 4 and reason.startswith("other ranks wait for data") and "a step 120 ms" in reason
