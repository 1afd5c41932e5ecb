import itertools
import os
import resource
import tarfile
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet

from lightning_dataperf import WorkerTuner, safe_mux
from lightning_dataperf.speech.input import streams
from tests.speech.support import (
    batches,
    corpus,
    cut,
    fit,
    ids,
    module,
    padded_s,
    padding,
    saved,
    shar,
    shares,
    whole_passes,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*A lambda was passed")
SIZES, WEIGHTS = {"en": 150, "de": 50, "cy": 12}, {"en": 6, "de": 3, "cy": 1}


def one_folder():
    return shar(corpus(SIZES).shuffle())


def named_folders():
    return {name: shar(corpus({name: size}), name) for name, size in SIZES.items()}


def partly_indexed():
    lazy = CutSet.from_shar(in_dir=shar(corpus({"de": 50})), split_for_dataloading=True, shuffle_shards=True)
    return [saved(corpus({"en": 150, "cy": 12})), lazy.filter(lambda each: True)]


@pytest.mark.parametrize("sources", [one_folder, named_folders, partly_indexed])
def test_streams_keep_the_promises(sources):
    found = batches(module(sources(), weights=WEIGHTS, batches_per_epoch=70), epochs=3)
    assert len(found) == 210 and max(map(padded_s, found)) <= 40 and padding(found) <= 0.05
    assert all(len({each.id for each in batch}) == len(batch) for batch in found)
    assert shares(found) == pytest.approx({"en": 0.6, "de": 0.3, "cy": 0.1}, abs=0.04)
    for name, size in SIZES.items():
        passes = whole_passes(found, name, size)
        assert all(len(set(each)) == size for each in passes) and passes[0] != passes[1]


def test_one_stream_whatever_the_workers_with_a_resume_by_replay():
    folder = one_folder()

    def data(**more):
        return module(folder, weights=WEIGHTS, batches_per_epoch=25, dataset=None, **more)

    plain = data()
    first = ids(plain.train_dataloader())
    resumed = data(num_workers=2)
    resumed.load_state_dict(plain.state_dict())
    second = ids(plain.train_dataloader())
    assert ids(resumed.train_dataloader()) == second
    assert fit(data(num_workers=2), WorkerTuner(), max_epochs=3, limit_train_batches=10).seen == (first + second)[:30]


@pytest.mark.parametrize("steps", [None, 5])
def test_a_shar_folder_is_scored_once_with_its_own_audio(steps):
    cuts = corpus({"en": 90})
    folder = shar(cuts)
    Path(folder, "README.md").touch()
    data = module(cuts, [folder, saved([cut("more")])], dataset=None, num_workers=1, batches_per_epoch=steps)
    assert sorted(sum(fit(data, limit_train_batches=1).evaluated, [])) == sorted([*cuts.ids, "more"])
    batch = next(iter(data.val_dataloader()))
    expected = cuts[batch["cut_ids"][0]].load_audio()[0]
    assert np.allclose(batch["audio"][0, : len(expected)], expected, atol=1e-4)


def test_one_language_needs_no_weights():
    assert len(batches(module(shar(corpus({"en": 9})), batches_per_epoch=5))) == 5


def test_more_shards_than_descriptors(monkeypatch):
    monkeypatch.setattr(streams, "MAX_OPEN", 4)
    monkeypatch.setattr(streams, "_CUTS_AT_ONCE", 2)
    sources = {f"l{k}": shar(corpus({f"l{k}": 14}, spread=(1, 1)), f"l{k}") for k in range(40)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 24, limits[1]))
    try:
        drawn = list(itertools.islice(safe_mux(sources, weights=dict.fromkeys(sources, 1)), 1300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for name in sources:
        assert len({each.split("_repeat")[0] for each in whole_passes([drawn], name, 14)[0]}) == 14


class Endless:
    def __iter__(self):
        return itertools.cycle(corpus({"en": 5}))


def refusal(cuts, **options):
    with pytest.raises(ValueError) as raised:  # noqa: PT011
        module(cuts, **{"batches_per_epoch": 5, **options}).setup()
    return str(raised.value)


def test_bad_streams_are_refused_at_set_up(monkeypatch):
    monkeypatch.setattr(streams, "MAX_MISSES", 500)
    folder = one_folder()
    assert "`weights`" in refusal(folder) and "`batches_per_epoch`" in refusal(
        CutSet(Endless()), batches_per_epoch=None
    )
    assert "names 'fr'" in refusal(folder, weights=WEIGHTS | {"fr": 1})
    assert "jsonl.gz, line" in refusal(folder, weights=WEIGHTS, max_duration=8)
    assert "is empty" in refusal({"en": CutSet.from_shar(in_dir=folder).repeat().filter(lambda each: False)})
    assert "none for the group 'de'" in refusal(CutSet(Endless()), weights={"en": 1, "de": 1})
    assert "no weight for 'en'" in refusal(CutSet(Endless()), weights={"de": 1})
    os.remove(f"{folder}/recording.000001.tar")
    assert "shards are missing" in refusal(folder, weights=WEIGHTS)


@pytest.mark.parametrize("kept", [5000, 0, "whole members"])
@pytest.mark.parametrize("steps", [None, 5])
def test_a_shard_that_is_cut_short_is_named_and_loses_nothing_silently(kept, steps):
    tar = Path(shar(corpus({"en": 20})), "recording.000000.tar")
    with tarfile.open(tar) as members:
        tar.write_bytes(tar.read_bytes()[: members.getmembers()[10].offset if isinstance(kept, str) else kept])
    assert "cuts.000000.jsonl.gz" in refusal({"en": tar.parent}, batches_per_epoch=steps)
