"""The policy for remote workers, on a scripted cluster, and what it is told of a real one. None of this needs Ray."""

from unittest import mock

import pytest

from lightning_dataperf.cli.run import settings
from lightning_dataperf.loader.remote import cluster as remote
from lightning_dataperf.loader.remote import programs
from lightning_dataperf.loader.remote.messages import Capacity
from lightning_dataperf.loader.transport import channel
from tests.loader.big_cluster import Cluster, Job


def totals(cluster):
    return [len(rank.local) + len(rank.remote) for rank in cluster.ranks]


def asked(cluster):
    return [rank.policy.setting.remote for rank in cluster.ranks]


def reasons(cluster):
    return [change.reason for rank in cluster.ranks for _, change in rank.changes]


@pytest.mark.parametrize(("noise", "slowest"), [(0.1, 1.05), (0.4, 1.2)])
def test_16_ranks_on_64_nodes_that_are_pre_empted(noise, slowest):
    job = Job(preempt_every_s=20, noise=noise)
    cluster, needed = Cluster(job), job.load_s / job.step_s
    for now in cluster.run(360):
        assert max(totals(cluster)) <= 1.5 * needed
        assert now < 120 or min(totals(cluster)) >= needed / 1.5
    assert cluster.wait(60) <= slowest * job.step_s


@pytest.mark.parametrize("short_of", [{"cpus": 2}, {"taken_cpus": 6}], ids=["a small cluster", "other jobs"])
def test_no_rank_is_starved_when_cpus_are_scarce(short_of):
    cluster = Cluster(Job(preempt_every_s=20, **short_of))
    cluster.wait(400)
    for _ in cluster.run(200):
        assert (
            min(len(rank.remote) for rank in cluster.ranks) >= 3
        )  # An equal share is 7 or 8, of the 16 that it needs.
    assert cluster.wait(100) <= 1.25 * 2.4 / 16


@pytest.mark.parametrize("job", [Job(load_s=0.6), Job(load_s=0.16, step_s=0.005, receive_s=0.05)])
def test_none_are_asked_for_if_local_workers_keep_up_or_receiving_costs_too_much(job):
    cluster = Cluster(job)
    for _ in cluster.run(30):
        assert not any(asked(cluster))


def test_they_are_asked_for_only_with_the_local_ones_at_their_limit():
    cluster = Cluster(Job(ranks=1))
    cluster.wait(100)
    first = next(change for _, change in cluster.ranks[0].changes if change.setting.remote)
    assert first.setting.workers == 8 and "local workers at their limit" in first.reason


def test_workers_that_do_not_pay_are_given_back_and_tried_ever_more_rarely():
    cluster = Cluster(Job(0.2, 0.01, ranks=1, cores=2, nodes=1, cpus=2, local_slowdown=8, network_s=0.2))
    with_some = [any(asked(cluster)) for _ in cluster.run(1000)]
    assert 2 <= sum("reverted" in reason for reason in reasons(cluster)) <= 4
    assert sum(with_some) < 0.05 * len(with_some)


def test_a_full_network_limits_the_count():
    cluster = Cluster(Job(ranks=1, step_s=0.01, network_s=0.1))
    cluster.wait(300)
    assert cluster.wait(100) < 0.08 and asked(cluster)[0] <= 1.5 * 24  # The step alone would call for 280.


def test_they_follow_the_load_down_to_none():
    cluster = Cluster(Job(ranks=4))
    for load_s in (2.4, 1.2, 0.4):
        cluster.job.load_s = load_s
        cluster.wait(120)
        assert cluster.wait(20) <= 0.105 and max(totals(cluster)) <= 1.5 * load_s / 0.1
    assert not any(asked(cluster))


def test_one_stays_pending_for_an_autoscaler_and_is_withdrawn_at_last():
    cluster = Cluster(Job(ranks=1, cpus=0))
    cluster.wait(500)
    assert asked(cluster) == [1]
    cluster.wait(150)
    assert asked(cluster) == [0] and "the cluster gave none" in reasons(cluster)[-1]


def test_a_cluster_that_fails_is_not_asked_again():
    cluster = Cluster(Job(ranks=1))
    cluster.wait(100)
    assert asked(cluster)[0] > 10
    cluster.answers = False
    cluster.wait(30)
    assert not any(any(asked(cluster)) for _ in cluster.run(300))


def test_a_count_above_the_share_says_that_one_worker_only_waits():
    cluster = Cluster(Job(ranks=1, nodes=1, cpus=3))
    cluster.wait(100)
    cluster.free.clear()
    cluster.ranks[0].lose(0)
    cluster.wait(30)
    (_, grown), (_, cut) = cluster.ranks[0].changes[-2:]
    for change, workers, share in ((grown, 4, "3 CPUs"), (cut, 1, "0 CPUs")):
        assert change.setting.remote == workers
        assert change.reason.endswith(f"{share}, so one of these workers only waits for the cluster to grow")


def test_the_share_does_not_fall_to_0_while_a_closed_loader_joins_again(monkeypatch):
    def start(*arguments, quiet):
        ours, theirs = channel.pair()
        bridges.append(theirs)
        return mock.Mock(), ours

    bridges, cluster = [], remote.Cluster("auto")
    monkeypatch.setattr(programs, "start", start)
    for known, cpus in ((0, 4), (4, 2)):
        assert not cluster.connect() and cluster.cpus_for("train") == known
        bridges[-1].send(Capacity(cpus, is_full=False))
        assert cluster.connect() and cluster.cpus_for("train") == cpus
        cluster.close()
        bridges[-1].close()


def test_the_command_does_not_watch_our_helper_programs(monkeypatch):
    monkeypatch.setenv(settings.VARIABLE, "[]")
    with mock.patch("subprocess.Popen") as popen:
        programs.start("bridge", quiet=True)[1].close()
    assert settings.VARIABLE not in popen.call_args.kwargs["env"]
