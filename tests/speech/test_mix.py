"""One test for each way in which lhotse's usual recipes go wrong."""

import collections
import itertools
import random

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import AudioSamples, CutMix, DynamicBucketingSampler, K2SpeechRecognitionDataset, PerturbSpeed

from lightning_dataperf import safe_mux
from tests.speech.support import (
    batches,
    corpus,
    cut,
    ids,
    language,
    module,
    padded_s,
    padding,
    saved,
    shares,
    whole_passes,
)

SIZES = {"en": 3000, "de": 600, "fr": 200, "cy": 50}
LENGTHS = {"en": 12, "de": 6, "fr": 3, "cy": 2}


def by_alpha(sizes, alpha=0.3):
    return {name: size**alpha / sum(each**alpha for each in sizes.values()) for name, size in sizes.items()}


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["alike", "unlike"])
def test_every_promise_holds_at_once_in_each_epoch(lengths):
    data = module(corpus(SIZES, lengths), max_duration=200)
    epochs = [batches(data) for _ in range(3)]
    for found in epochs:
        assert all(len({each.id for each in batch}) == len(batch) for batch in found)
        assert max(map(padded_s, found)) <= 200 and sum(map(padded_s, found)) > 0.8 * 200 * len(found)
        assert padding(found) <= 0.05
        assert shares(found) == pytest.approx(by_alpha(SIZES), abs=0.002)
        assert sum(map(len, found)) == pytest.approx(sum(SIZES.values()), rel=0.08)
    for name, size in SIZES.items():
        passes = whole_passes(sum(epochs, []), name, size)
        assert passes and all(len(set(each)) == size for each in passes)
        assert len(set(map(tuple, passes))) == len(passes)


def test_shares_hold_over_an_epoch_of_a_length_that_the_user_chose():
    data = module(corpus(SIZES, LENGTHS), max_duration=100, batches_per_epoch=333)
    for _ in range(3):
        assert shares(batches(data)) == pytest.approx(by_alpha(SIZES), abs=0.01)


def test_shares_are_steady_over_fifty_batches_when_languages_differ_in_length():
    found = batches(module(corpus(SIZES, LENGTHS), max_duration=100))
    for first in range(0, len(found) - 50, 10):
        assert shares(found[first : first + 50]) == pytest.approx(by_alpha(SIZES), abs=0.06)


def test_weights_count_cuts_or_audio():
    cuts, equal = corpus(dict.fromkeys(("en", "de", "fr"), 600), LENGTHS), dict.fromkeys(("en", "de", "fr"), 1)
    by_cuts, by_audio = (batches(module(cuts, weights=equal, weight_by=by)) for by in ("cuts", "duration"))
    assert shares(by_cuts) == pytest.approx(dict.fromkeys(equal, 1 / 3), abs=0.005)
    assert shares(by_cuts, lambda each: each.duration)["en"] == pytest.approx(12 / 21, abs=0.01)
    assert shares(by_audio, lambda each: each.duration) == pytest.approx(dict.fromkeys(equal, 1 / 3), abs=0.005)


def test_alpha_applies_to_hours_when_weighing_by_duration():
    cuts = corpus({"en": 500, "fr": 500}, LENGTHS)
    found = shares(batches(module(cuts, alpha=0.5, weight_by="duration")), lambda each: each.duration)
    assert found == pytest.approx({"en": 2 / 3, "fr": 1 / 3}, abs=0.01)


def test_sizes_are_counted_after_the_filters(said):
    cuts = corpus({"en": 800, "de": 800}, {"en": 2, "de": 5})
    kept = collections.Counter(language(each) for each in cuts if 2 <= each.duration <= 10)
    found = batches(module(cuts, alpha=1, min_cut_duration=2, max_cut_duration=10))
    assert shares(found) == pytest.approx(by_alpha(kept, 1), abs=0.003)
    assert min(each.duration for batch in found for each in batch) == 2
    assert said(f"left out {1600 - kept.total()} cuts")


def test_a_weight_of_zero_leaves_a_group_out():
    assert set(shares(batches(module(corpus({"en": 50, "de": 50}), weights={"en": 1, "de": 0})))) == {"en"}


def test_five_short_cuts_do_not_join_a_long_one():
    cuts = [cut(f"short-{k}") for k in range(5)] + [cut("long", 20.0)]
    assert max(map(padded_s, batches(module(cuts, max_duration=50), epochs=5))) <= 50


def test_the_stream_carries_on_across_epochs_of_any_length():
    cuts = corpus({"en": 900, "de": 100})
    short, long = (module(cuts, batches_per_epoch=steps).train_dataloader() for steps in (70, 210))
    assert ids(short) + ids(short) + ids(short) == ids(long)


def test_one_group_gives_each_cut_once_an_epoch_in_new_company():
    loader = module(corpus({"en": 400})).train_dataloader()
    first, second = ids(loader), ids(loader)
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == sorted(f"en-{k}" for k in range(400))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 2


def test_one_seed_gives_one_stream_whatever_the_workers_and_the_order_of_the_cuts(monkeypatch):
    cuts = corpus({"en": 200, "de": 40})
    stream = ids(module(cuts, seed=7).train_dataloader())
    assert ids(module(saved(cuts.shuffle()), seed=7, num_workers=2).train_dataloader()) == stream
    assert ids(module(cuts).train_dataloader()) == ids(module(cuts, seed=0).train_dataloader()) != stream
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert ids(module(cuts).train_dataloader()) == stream


class Augmenting:
    def __init__(self):
        self.own = random.Random(0)

    def __getitem__(self, cuts):
        return random.random(), torch.rand(()).item(), self.own.random()


def test_augmentation_follows_the_seed_alone_and_leaves_the_model_its_random_state():
    cuts, state = corpus({"en": 100}), (random.getstate(), torch.get_rng_state().tolist())
    here, there = (list(module(cuts, dataset=Augmenting(), num_workers=n).train_dataloader()) for n in (0, 2))
    assert here == there and len(set(sum(here, []))) == 3 * len(here)
    assert state == (random.getstate(), torch.get_rng_state().tolist())


@pytest.mark.slow
def test_so_does_that_of_lhotses_transforms_which_make_their_generators_late():
    def lengths(workers):
        transforms = [PerturbSpeed([0.9, 1.1], 0.5), CutMix(corpus({"noise": 5}))]
        dataset = K2SpeechRecognitionDataset(cut_transforms=transforms, input_strategy=AudioSamples())
        loader = module(corpus({"en": 60}), dataset=dataset, num_workers=workers).train_dataloader()
        return [batch["inputs"].sum(1).tolist() for batch in loader]

    assert sum(lengths(0), []) == pytest.approx(sum(lengths(2), []), abs=1e-4)  # Threads change the rounding.


def test_one_id_in_two_languages_keeps_its_name_and_never_meets_itself():
    cuts = [cut(f"utt{k}", 1.0, name) for name in ("en", "de") for k in range(15)]
    data = module(cuts, cuts, max_duration=10)
    for found in (batches(data), [list(batch["cuts"]) for batch in data.val_dataloader()]):
        assert all(len({each.id for each in batch}) == len(batch) for batch in found)
        assert sorted((each.id, language(each)) for each in sum(found, [])) == sorted((c.id, language(c)) for c in cuts)


def test_ids_that_many_sources_share_are_made_distinct_and_batches_stay_full():
    found = batches(module([cut("0", 1 + k / 1000, f"l{k % 3}") for k in range(90)], max_duration=12))
    assert all(len({each.id for each in batch}) == len(batch) for batch in found) and len(found) <= 12


def test_a_supervision_that_cuts_share_gets_distinct_ids_and_the_originals_stay():
    windows = CutSet([cut("long", 20.0)]).cut_into_windows(2.0).to_eager()
    (batch,) = batches(module(windows))
    assert len({each.supervisions[0].id for each in batch}) == len(batch) == 10
    assert {each.supervisions[0].id for each in windows} == {"long"}


def test_a_manifest_listed_twice_is_reported_and_kept_apart():
    path = saved(corpus({"en": 30}))
    with pytest.warns(UserWarning, match="30 cuts came with the ID and duration of another.*line"):
        found = batches(module([path, path]))
    assert all(len({each.id for each in batch}) == len(batch) for batch in found)


def test_a_share_that_cannot_be_reached_is_reported_with_the_most_that_can():
    cuts = [cut(f"en-{k}") for k in range(2000)] + [cut(f"cy-{k}", language="cy") for k in range(2)]
    with pytest.warns(UserWarning, match="'cy' has 2 cuts, and can reach at most 10.0%, not 50.0%"):
        found = batches(module(cuts, weights={"en": 1, "cy": 1}, max_duration=20))
    assert shares(found)["cy"] == pytest.approx(0.1, abs=0.002)
    assert all(len({each.id for each in batch}) == len(batch) for batch in found)


def test_padding_that_the_data_does_not_allow_is_reported():
    with pytest.warns(UserWarning, match="Padding is about"):
        module([cut(f"c{k}", 1.3**k) for k in range(12)], max_duration=500).setup()


def test_the_table_shows_the_mix(said):
    cuts = [cut(f"en-{k}", 9.0) for k in range(800)] + [cut(f"x-{k}", 4.5, "x\x1b[2J") for k in range(200)]
    module(cuts, alpha=0.5, max_duration=45).setup()
    _, header, first, second = map(str.split, said("training mix")[0].splitlines())
    assert " ".join(header) == "group cuts hours share of cuts share of audio passes an epoch"
    assert first[:5] == ["en", "800", "2.00", "66.7%", "80.0%"] and float(first[5]) == pytest.approx(0.83, abs=0.06)
    assert second[:5] == ["x\\x1b[2J", "200", "0.25", "33.3%", "20.0%"]


def test_safe_mux_is_lazy_endless_weighted_and_never_repeats_an_id():
    sizes = {"en": 400, "de": 60, "cy": 9}
    mix = safe_mux(saved(corpus(sizes)), seed=3)
    drawn = list(itertools.islice(mix, 6000))
    assert isinstance(mix, CutSet) and mix.is_lazy and drawn[:50] == list(itertools.islice(mix, 50))
    assert len({each.id for each in drawn}) == len({each.supervisions[0].id for each in drawn}) == 6000
    assert shares([drawn]) == pytest.approx(by_alpha(sizes), abs=0.02)
    for name, size in sizes.items():
        passes = [[each.split("_repeat")[0] for each in one] for one in whole_passes([drawn], name, size)]
        assert all(len(set(one)) == size for one in passes) and passes[0] != passes[1]
    sampled = itertools.islice(
        DynamicBucketingSampler(mix, max_duration=40, num_cuts_for_bins_estimate=300, buffer_size=500), 20
    )
    assert all(len(set(batch.ids)) == len(batch) > 0 for batch in sampled)


def test_safe_mux_takes_one_source_and_refuses_what_the_datamodule_does():
    assert next(iter(safe_mux(CutSet([cut("only", language=None)])))).id == "only_repeat0"
    with pytest.warns(UserWarning, match="`mux` of yours"):
        assert ids(module(safe_mux([cut("a")])).train_dataloader()) == [["a"]]
    with pytest.raises(ValueError, match=r"weights\['de'\]"):
        safe_mux(corpus({"en": 3, "de": 3}), weights={"en": 1, "de": -1})
    with pytest.raises(ValueError, match=r"cuts\['de'\] is empty"):
        safe_mux({"en": corpus({"en": 3}), "de": CutSet()})
