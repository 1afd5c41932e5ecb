import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.batch_limit import BatchLimit
from lightning_dataperf.speech.planning import balance, packing
from lightning_dataperf.speech.planning.groups import _in_order, draw_counts, normalised

keys = st.integers(0, 2**64 - 1)


@given(keys, st.integers(1, 3000))
def test_a_computed_shuffle_is_a_permutation(key, size):
    assert sorted(shuffle.permute(key, np.arange(size), size)) == list(range(size))


def test_a_computed_shuffle_puts_everything_everywhere_equally_often():
    for size in (2, 3, 5, 10, 37):
        found = shuffle.permute(shuffle.mix(0, np.arange(20_000)), 0, size)
        assert np.abs(np.bincount(found) / 20_000 - 1 / size).max() < 0.012
    order = shuffle.permute(1, np.arange(10**4), 10**12)
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04 and order.max() > 0.99e12


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=30), st.integers(0, 10**9), st.integers(0, 500), keys)
def test_counts_are_within_two_cuts_of_the_share_and_never_fall(weights, total, more, key):
    wanted, phases = normalised(np.array(weights)), shuffle.uniform(key, np.arange(len(weights)))
    before, after = (draw_counts(wanted, phases, each) for each in (total, total + more))
    assert before.sum() == total and (after >= before).all()
    assert (np.abs(before - total * wanted) < 1 + len(weights) * wanted).all()


@pytest.mark.parametrize("size", [0, 1, 2, 20_000])
@pytest.mark.parametrize("key_bits", [16, 30, 49])
def test_cuts_are_ordered_by_group_length_and_id_and_ties_stay_as_listed(size, key_bits):
    draw = np.random.default_rng(0)
    groups, durations = draw.integers(0, 7, size), draw.choice([0.5, 1.0, 7.0], size)
    hashes = draw.integers(0, 2**key_bits, size, np.uint64) >> np.uint64(8) << np.uint64(15)
    assert _in_order(groups, durations, hashes).tolist() == np.lexsort((hashes, durations, groups)).tolist()


cuts = st.tuples(st.integers(0, 3), st.integers(0, 5), st.floats(0.01, 10), st.integers(0, 40))
limits = st.tuples(st.none() | st.floats(5, 50), st.none() | st.integers(1, 9))


@given(st.lists(cuts, min_size=1, max_size=200), st.floats(10, 100), keys, st.integers(0, 250), limits)
@example([(0, 0, 3.0, 0), (0, 0, 3.0, 0), (0, 0, 5.0, 2), (0, 0, 6.0, 1)], 10.0, 0, 4, (None, None))
def test_packing_keeps_every_cut_the_cap_the_twins_and_the_order_of_passes(found, cap, key, least, more):
    groups, passes, durations, duplicates = map(np.array, zip(*sorted(found), strict=True))
    quadratic, most = more
    cap *= 3 if quadratic else 1
    limit = BatchLimit(cap, quadratic, most)
    within = packing.spans(groups, passes, durations, limit)
    packed = packing.split(packing.pack(durations, limit, key, within, duplicates), durations, least, 0.049)
    batches = [batch.members for batch in (packed if limit.seconds_only else balance.by_cost(packed, within, limit))]
    assert sorted(sum(batches, [])) == list(range(len(found))) and len(batches) >= min(least, len(found))
    for members in batches:
        longest = durations[members].max()
        assert len(members) * (longest + longest * longest / (quadratic or np.inf)) <= cap
        assert len(set(duplicates[members])) == len(members) <= (most or len(found))
    for group in set(groups):
        met = [{passes[member] for member in members if groups[member] == group} for members in batches]
        assert all(len(each) <= 1 for each in met)
        order = [min(each) for each in met if each]
        assert order == sorted(order)


def test_the_cap_holds_where_floats_round_against_it():
    batches = packing.pack(np.full(30, 0.1), BatchLimit(0.3), 0, None, None)
    assert {len(batch.members) for batch in batches} == {2}
