"""Which samples keep a worker's stacks dense. Dense stacks cost a loader that fills every core several percent."""

import contextlib

import pytest

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.sampling import observer
from lightning_dataperf.measure.sampling.activity import Activity
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import StackTotals


@pytest.mark.parametrize(
    ("loads_ms", "stands_out"),
    [
        ([2, 2, 2, 2], False),
        ([2, 2, 2, 14], False),
        ([2, 2, 2, 30, 2], True),
        ([30, 40, 24, 60], False),
        ([30, 40, 24, 400], True),
    ],
)
def test_only_a_sample_much_slower_than_the_rest_is_slow(loads_ms, stands_out):
    thread, totals = SamplerThread(lambda: 1.0, pytest.fail), StackTotals()
    with contextlib.closing(thread.clock), contextlib.closing(observer.Observer(thread, in_worker=True)) as watching:
        for index, load_ms in enumerate(loads_ms):
            watching._sample = load = observer._SampleLoad(index, stacks=load_ms // 2, load_s=load_ms / 1000)
            load.costs.charge(Activity("decode"), LoadCost(load.load_s))
            watching.end_sample(totals)
    assert watching.has_seen_slow_sample == stands_out
    assert set(totals.longest) == {index for index, load_ms in enumerate(loads_ms) if load_ms > 2}
