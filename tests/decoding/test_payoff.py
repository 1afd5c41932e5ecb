"""What the cache looks up, reads and stores, given the times that it has measured."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.cache.decoders import store
from lightning_dataperf.cache.decoders.payoff import Payoff
from tests.decoding.support import counts, entries, job, opened, write

MB = 1 << 20


@pytest.mark.parametrize(
    ("decode_s", "key_s", "size", "stored"),
    [
        (0.1, 5e-4, 36 * MB, True),
        (1.2e-3, 3e-5, 750_000, True),
        (6e-5, 1e-5, 4096, False),
        (0.01, 0.008, 27 * MB, False),
    ],
    ids=["photograph", "small photograph", "icon", "uncompressed"],
)
def test_it_stores_what_decodes_slower_than_it_would_be_read(decode_s, key_s, size, stored):
    assert (Payoff().gain_of_storing(decode_s, key_s, size) > 0) == stored


@pytest.mark.parametrize(("disk_s", "pays"), [(0.02, True), (0.11, False), (0.4, False)])
def test_a_disk_that_loses_to_the_decoder_costs_a_twentieth_of_the_time(disk_s, pays):
    payoff, now, reads = Payoff(), 0.0, 0
    for _ in range(2000):
        if payoff.worth_reading_from_disk(now):
            now, reads = now + disk_s, reads + 1
            payoff.note_read_from_disk(now, disk_s, decode_s=0.1)
            assert payoff.may_write(now) == pays
        else:
            now += 0.1
    assert (reads == 2000) == pays and reads > 20 and now < 1.055 * 2000 * 0.1


@given(st.floats(1e-5, 0.1), st.floats(1e-6, 0.01))
def test_lookups_that_never_pay_cost_half_a_percent(decode_s, lookup_s):
    payoff, lost_s = Payoff(), 0.0
    for _ in range(5000):
        if payoff.worth_looking_up("kind"):
            payoff.note("kind", decode_s, -lookup_s)
            lost_s += lookup_s
    assert lost_s <= 0.003 + lookup_s + 0.00501 * 5000 * decode_s and payoff.worth_looking_up("another kind")


def test_hits_pay_for_the_misses_of_a_full_cache():
    payoff = Payoff()
    for number in range(1000):
        assert payoff.worth_looking_up("kind")
        payoff.note("kind", 0.1, 0.09 if number < 100 else -0.002)


@pytest.mark.parametrize(("slow_reads", "hits"), [(1, 24), (24, 2)], ids=["the first", "all"])
def test_a_slow_first_hit_does_not_turn_a_new_worker_away(monkeypatch, slow_reads, hits):
    paths, get, clock = write(24), store.DecodeStore.get, SimpleNamespace(now=0.0, reads=0)

    def tick():
        clock.now += 1e-9
        return clock.now

    def timed_get(*arguments):
        clock.now, clock.reads = clock.now + 0.015 * (clock.reads < slow_reads), clock.reads + 1
        return get(*arguments)

    monkeypatch.setattr(time, "thread_time", tick)
    monkeypatch.setattr(Payoff, "gain_of_storing", lambda *arguments: 1.0)
    for name in ("worth_reading_from_disk", "may_write"):
        monkeypatch.setattr(Payoff, name, lambda *arguments: True)
    job(paths)
    monkeypatch.setattr(store.DecodeStore, "get", timed_get)
    assert job(paths).hits == hits


def test_writes_pause_after_the_disk_has_held_one_up():
    payoff = Payoff()
    payoff.note_write(10.0, wall_s=0.4, cpu_s=0.05)
    assert payoff.may_write(10.0)
    payoff.note_write(10.0, wall_s=1.0, cpu_s=0.0)
    assert not payoff.may_write(13.9) and payoff.may_write(14.0)


def test_a_preload_that_stores_nothing_until_later_is_not_taken_for_a_loss(monkeypatch):
    stock_note = Payoff.note  # Each lookup costs 2 ms, and each stored picture will save a second.
    monkeypatch.setattr(
        Payoff, "note", lambda self, kind, _, gain_s: stock_note(self, kind, 0, -0.002 if gain_s < 0 else gain_s)
    )
    monkeypatch.setattr(Payoff, "gain_of_storing", lambda *arguments: 1.0)
    monkeypatch.setattr(Payoff, "may_write", lambda *arguments: True)
    job(write(10), 1, lambda paths: [image.tobytes() for image in list(map(opened, paths))])
    assert len(entries()) == 10


@pytest.mark.parametrize("kernel_tells", [True, False], ids=["ext4", "overlayfs"])
def test_a_slow_disk_is_neither_read_nor_filled(monkeypatch, kernel_tells):
    monkeypatch.setattr(Payoff, "gain_of_storing", lambda *arguments: 1.0)
    monkeypatch.setattr(Payoff, "worth_looking_up", lambda *arguments: True)
    monkeypatch.setattr(Payoff, "note_write", lambda *arguments: None)
    job((paths := write(12))[:10])
    clock, preadv = SimpleNamespace(now=0.0), os.preadv

    def slow_read(descriptor, buffers, offset, flags=0):
        if flags:
            raise OSError(errno.EAGAIN if kernel_tells else errno.EOPNOTSUPP, "no")
        clock.now += 100
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", slow_read)
    monkeypatch.setattr(store, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=time.monotonic))
    assert counts(job(paths)) == (1, 11) and len(entries()) == 10
