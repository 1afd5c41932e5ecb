"""`TunedLoader.state_dict` and `load_state_dict`."""

import io
import json
import warnings
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dataperf import TunedLoader
from tests import support
from tests.resume.support import Augmented, DrawingAsItGoes, Reshuffling, Stream


class Prefetching:
    """Takes each batch early and draws for it, as timm's prefetcher does."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready = None
        for features, indices in self.loader:
            previous, ready = ready, (features + torch.rand(()), indices)
            if previous is not None:
                yield previous
        yield ready


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(loader, first_epoch, sets_epoch):
    """What the loop saw, and for each moment its state, its epoch and how much it had seen."""
    seen, states = [], []
    for epoch in range(first_epoch, 2):
        if sets_epoch:
            loader.set_epoch(epoch)
        for batch in loader:
            seen.append(([leaf.tolist() for leaf in batch], torch.rand(()).item()))
            states.append((stored(loader.state_dict()), epoch, len(seen)))
        states.append((stored(loader.state_dict()), epoch + 1, len(seen)))
    loader.close()
    return seen, states


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "cumulative": lambda: DataLoader(Augmented(), 3, sampler=Reshuffling()),
    "as it goes": lambda: DataLoader(Augmented(), batch_sampler=DrawingAsItGoes()),
    "set_epoch": lambda: DataLoader(Augmented(), 3, sampler=DistributedSampler(range(12), 1, 0)),
    "stream": lambda: DataLoader(Stream(), 3),
    "wrapper": lambda: Prefetching(DataLoader(Augmented(), 3, shuffle=True)),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_from_every_batch_and_epoch_end(said, name, sets_epoch):
    support.seed()
    whole, states = train(TunedLoader(LOADERS[name](), max_workers=0), 0, sets_epoch)
    for state, epoch, done in states:
        support.seed(99)
        loader = TunedLoader(LOADERS[name](), max_workers=0)
        loader.load_state_dict(state)
        assert stored(loader.state_dict()) == state
        assert train(loader, epoch, sets_epoch)[0] == whole[done:], done
    assert len(states) == 10 and not said("not exact")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        [partial(DataLoader, Augmented(seed=1), 3, True, num_workers=workers) for workers in (1, 2)],
        (lambda: DataLoader(Stream(), 3, num_workers=2),) * 2,
    ],
    ids=["another worker count", "fixed"],
)
def test_with_workers_and_twice_over(said, before, after):
    whole, states = train(TunedLoader(before()), 0, True)
    done = 0
    for step in (1, 3):
        state, epoch, more = states[step]
        loader, done = TunedLoader(after(), min_workers=1), done + more
        loader.load_state_dict(state)
        seen, states = train(loader, epoch, True)
        assert seen == whole[done:]
    assert not said("not exact")


def test_a_script_that_goes_on_with_the_next_epoch_gets_all_of_it():
    whole, states = train(TunedLoader(LOADERS["cumulative"]()), 0, True)
    loader = TunedLoader(LOADERS["cumulative"]())
    loader.load_state_dict(states[3][0])
    assert train(loader, 1, True)[0] == whole[4:]


def test_changed_data_starts_a_whole_pass_with_one_warning():
    state = train(TunedLoader(LOADERS["shuffled"]()), 0, False)[1][1][0]
    loader = TunedLoader(DataLoader(Augmented(), 4, shuffle=True))
    with pytest.warns(UserWarning, match="the batch size changed") as caught:
        loader.load_state_dict(state)
    assert len(caught) == 1 and sorted(support.column(loader, 1)) == list(range(12))


@pytest.mark.parametrize(
    ("state", "words"), [(None, "must be what"), ({}, "must be what"), ({"format": 2, "loader": {}}, "has format 2")]
)
def test_a_wrong_state_is_refused(state, words):
    with pytest.raises(ValueError, match=words):
        TunedLoader(LOADERS["shuffled"]()).load_state_dict(state)


def test_lightning_saves_no_state_for_it_so_that_the_checkpoint_takes_any_loader():
    trainer = support.trainer(max_steps=2)
    trainer.fit(support.Net(), TunedLoader(LOADERS["shuffled"]()))
    trainer.save_checkpoint("two.ckpt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        support.trainer(max_steps=3, max_epochs=2).fit(
            model := support.Net(), LOADERS["shuffled"](), ckpt_path="two.ckpt"
        )
    assert len(model.seen) == 1


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_from_no_workers_to_some_or_back_the_pass_ends_with_its_seeds(said, before, after):
    whole, states = train(TunedLoader(DataLoader(Augmented(), 3, True, num_workers=before)), 0, True)
    loader = TunedLoader(DataLoader(Augmented(), 3, True, num_workers=after))
    loader.load_state_dict(states[1][0])
    assert train(loader, 0, True)[0][:2] == whole[2:4]
    assert len(said("from the next pass on")) == 1


class Noisy(support.Numbers):
    def sample(self, index):
        return torch.rand(4), index


@pytest.mark.parametrize(
    ("release", "name", "seed", "workers", "exact"),
    [
        ("0.4.0", "no seed", None, 2, False),
        ("0.4.0", "seed", 7, 0, True),
        ("0.5.0", "no seed", None, 2, True),
        ("0.5.0", "no workers", None, 0, True),
        ("0.5.0", "seed", 7, 0, True),
    ],
)
def test_a_stored_state_resumes_at_its_batch_and_in_its_order(said, release, name, seed, workers, exact):
    saved = json.loads((support.ROOT / f"tests/stored/tuned-{release}.json").read_text())[name]
    with TunedLoader(DataLoader(Noisy(12), 3, True, num_workers=workers), seed=seed) as loader:
        loader.load_state_dict(saved["state"])
        batches = [[leaf.tolist() for leaf in batch] for _ in range(2) for batch in loader]
    assert [indices for _, indices in batches] == [indices for _, indices in saved["batches"]]
    assert (batches == saved["batches"]) == exact
    assert len(said("release 0.4.0")) == len(said("not exact")) == (not exact)


def test_it_has_a_state_after_a_trainer_has_used_it():
    with TunedLoader(LOADERS["shuffled"]()) as loader:
        support.trainer().fit(support.Net(), loader)
        next(iter(loader))
        assert loader.state_dict()["loader"]["pass"]["count"] == 1
