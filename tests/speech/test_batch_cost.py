import numpy as np
import pytest

from tests.speech.support import batches, corpus, cut, ids, module, padding, refusal, shar, shares, whole_passes

SIZES = {"en": 2500, "de": 500, "cy": 60}


def cost(batch, quadratic=15):
    longest = max(each.duration for each in batch)
    return len(batch) * (longest + longest * longest / quadratic)


@pytest.mark.parametrize(
    ("most", "idle"), [(None, 0.05), (12, 0.08)]
)  # With `max_cuts`, short cuts make cheap batches.
def test_ranks_get_batches_of_like_cost_and_the_promises_hold(most, idle):
    options = {
        "max_duration": 200,
        "quadratic_duration": 15,
        "max_cuts": most,
        "weights": {"en": 70, "de": 25, "cy": 5},
    }
    found = batches(module(corpus(SIZES, spread=(1, 25)), **options), epochs=2)
    steps = np.reshape(list(map(cost, found)), (-1, 8))
    assert steps.max() <= 200 and 1 - steps.mean() / steps.max(1).mean() <= idle
    assert padding(found) <= 0.05 and max(map(len, found)) <= (most or 200)
    assert all(len({each.id for each in batch}) == len(batch) for batch in found)
    assert shares(found) == pytest.approx({"en": 0.7, "de": 0.25, "cy": 0.05}, abs=0.001)
    assert all(len(set(each)) == size for name, size in SIZES.items() for each in whole_passes(found, name, size))


def test_the_limits_hold_in_evaluation_and_in_a_stream():
    cuts, options = corpus({"en": 90}), {"quadratic_duration": 15, "max_cuts": 5}
    for data in (module(cuts, cuts, **options), module(*[shar(cuts)] * 2, batches_per_epoch=30, **options)):
        scored = [list(batch["cuts"]) for batch in data.val_dataloader()]
        assert len(sum(scored, [])) == 90
        assert all(cost(batch) <= 40 and len(batch) <= 5 for batch in scored + batches(data))


def test_max_cuts_alone_fills_its_batches():
    found = batches(module(corpus({"en": 2000}), max_duration=1e9, max_cuts=16))
    assert max(map(len, found)) == 16 and np.mean(list(map(len, found))) > 14


def test_a_cut_that_costs_more_than_a_batch_is_refused_or_filtered():
    cuts = [cut("short", 2.0), cut("long", 20.0)]
    assert "'long' lasts 20 s and costs 46.6667 s by `quadratic_duration`" in refusal(cuts, quadratic_duration=15)
    data = module(cuts, cuts, quadratic_duration=15, max_cut_duration=10)
    with pytest.warns(UserWarning, match="`val_cuts` loses 1 cut"):
        assert ids(data.train_dataloader()) == ids(data.val_dataloader()) == [["short"]]


@pytest.mark.parametrize("option", [{"quadratic_duration": 15}, {"max_cuts": 4}], ids=str)
def test_resume_is_exact_and_a_changed_limit_is_named(option):
    cuts = corpus({"en": 400})
    first, resumed = (module(cuts, batches_per_epoch=13, **option) for _ in range(2))
    ids(first.train_dataloader())
    state = first.state_dict()
    resumed.load_state_dict(state)
    assert ids(resumed.train_dataloader()) == ids(first.train_dataloader())
    without = module(cuts)
    without.load_state_dict(state)
    with pytest.warns(UserWarning, match=f"`{next(iter(option))}` changed"):
        without.setup()
