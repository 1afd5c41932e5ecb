"""One look at a thread that may be loading. The main process and the workers run this same code."""

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import activity, frames, source
from lightning_dataperf.measure.sampling.activity import Activity, Helpers, Known
from lightning_dataperf.measure.sampling.sampler import Sampler
from lightning_dataperf.measure.sampling.tally import Stretch, Tally

_WEIGHED_LOOKS = 400


class Observer:
    def __init__(self, sampler: Sampler, in_worker: bool) -> None:
        self._sampler, self._in_worker = sampler, in_worker
        self._loading, self._helpers = Known(activity.loading), Helpers(sampler.target)
        self._stretch, self._looks = Stretch(), 0

    def look(self, tally: Tally, starts_epoch: bool = False) -> Activity:
        """Add to `tally`, and return what the watched thread itself was doing."""
        meter = self._sampler.meter
        live = frames.of(self._sampler.target)
        sample = activity.sample_in(live, labels.fetch_of(self._sampler.target), weigh=self._looks < _WEIGHED_LOOKS)
        stack = source.frozen(live)
        self._looks += 1
        del live  # Before the GIL is given up, or a batch could be freed late and on this thread.
        meter.read()
        own = self._loading(stack)
        doing, helper = self._helpers.behind(own)
        cost = meter.cost(helper)
        self._stretch.follow(tally, sample)
        if doing.stage != "idle":
            tally.stacks += 1
            tally.costs.book(doing, cost, self._in_worker, starts_epoch)
            if sample is not None and sample.decoded_bytes and not sample.cached:
                tally.weigh(doing.stage, [sample.decoded_bytes])
            tally.cached |= sample is not None and sample.cached and doing.stage == "decode"
            self._stretch.extend(doing, cost, meter.elapsed_s, self._sampler.planned_s)
        return own

    def pause(self, tally: Tally) -> None:
        """Whatever sample was being loaded is done."""
        self._stretch.follow(tally, None)
