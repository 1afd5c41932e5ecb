"""What the cache looks up, reads and stores, given the times that it has measured."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.cache.decoders import store
from lightning_dataperf.cache.decoders.payoff import Payoff
from lightning_dataperf.process import host
from tests.decoding.support import WHOLE_BYTES, counts, entries, job, opened, write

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
    assert (Payoff().gain_of_storing(decode_s, key_s, size, fits_in_memory=True) > 0) == stored


def test_on_a_slow_machine_a_hit_takes_longer_too():
    payoff = Payoff()
    assert payoff.gain_of_storing(3e-4, 1e-5, 4096, fits_in_memory=True) > 0
    for own_s in (0.01, 2e-4, 3e-4):
        payoff.note_miss(own_s)
    assert [payoff.gain_of_storing(decode_s, 1e-5, 4096, True) > 0 for decode_s in (3e-4, 1e-3)] == [False, True]


@pytest.mark.parametrize(("disk_s", "pays"), [(0.02, True), (0.4, False)])
def test_past_memory_the_disk_must_beat_the_decoder(disk_s, pays):
    payoff = Payoff()
    payoff.note_entry(0.1, 36 * MB, disk_s)
    assert payoff.gain_of_storing(0.1, 5e-4, 36 * MB, fits_in_memory=True) > 0
    assert (payoff.gain_of_storing(0.1, 5e-4, 36 * MB, fits_in_memory=False) > 0) == pays
    assert sum(payoff.worth_reading_from_disk(fits_in_memory=False) for _ in range(640)) == (640 if pays else 10)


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


@pytest.fixture
def slow_disk(monkeypatch):
    """Every decode takes a second, and reading an entry from the disk takes 100."""
    stock_gain = Payoff.gain_of_storing
    monkeypatch.setattr(Payoff, "gain_of_storing", lambda self, _, key_s, *rest: stock_gain(self, 1.0, 0.0, *rest))
    monkeypatch.setattr(Payoff, "worth_looking_up", lambda *arguments: True)
    monkeypatch.setattr(Payoff, "may_write", lambda *arguments: True)
    monkeypatch.setattr(store, "_time_to_read", lambda *arguments: 100.0)


@pytest.mark.usefixtures("slow_disk")
def test_on_a_slow_disk_it_stops_growing_where_memory_ends(monkeypatch):
    monkeypatch.setattr(host, "Host", lambda **options: SimpleNamespace(free_memory_bytes=lambda: 3.5 * WHOLE_BYTES))
    job(write(10))
    assert len(entries()) == 4  # Three fit, and the fourth measures the disk.


@pytest.mark.usefixtures("slow_disk")
def test_entries_that_left_memory_are_not_read_from_a_slow_disk(monkeypatch):
    job(paths := write(10))
    monkeypatch.setattr(store, "_is_in_memory", lambda *arguments: False)
    assert counts(job(paths)) == (1, 9) and len(entries()) == 10
