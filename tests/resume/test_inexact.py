"""What cannot be restored is said once, and the state is fit to store."""

import io
import json
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Sampler

from lightning_dataperf import WorkerTuner
from lightning_dataperf.loader.resume import encoding
from tests import support
from tests.resume.support import Augmented, Model, Saved, Stream, assert_exact, fit, order

NEEDS_IN_ORDER = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")


class Entropy(support.Numbers):
    def sample(self, index):
        return torch.tensor(np.random.default_rng().random(4), dtype=torch.float32), index


class Counts(support.Numbers):
    loads = 0

    def sample(self, index):
        self.loads += 1
        return torch.full((4,), float(self.loads)), index


def shuffled(dataset=Augmented, **options):
    return lambda: DataLoader(dataset(12), 3, shuffle=True, **options)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (shuffled(Entropy), None, "no seed decides"),
        (shuffled(Entropy, num_workers=1), None, "no seed decides"),
        (shuffled(Counts), None, "loading changes `Counts.loads`"),
        (shuffled(num_workers=1, persistent_workers=True), None, "persistent workers"),
        pytest.param(shuffled(num_workers=1, in_order=False), None, "in_order=False", marks=NEEDS_IN_ORDER),
        (shuffled(num_workers=1), shuffled(num_workers=2), "num_workers=1"),
    ],
)
@pytest.mark.parametrize("moment", ["epoch-4", "step-6"])
def test_the_order_is_restored_and_one_line_says_what_is_not(said, before, after, words, moment):
    whole = fit(before, max_epochs=3)
    resumed = fit(after or before, start=whole.at(moment), max_epochs=3)
    assert order(resumed.seen) == order(whole.seen[whole.at(moment).seen :])
    assert len(said("not exact")) == 1 and words in said("not exact")[0]


def test_persistent_workers_are_exact_if_nothing_is_drawn(said):
    def loaders():
        return tuple(shuffled(support.Features, num_workers=1, persistent_workers=True)() for _ in range(2))

    assert_exact(loaders, only=["epoch-4", "step-6"])
    assert not said("not exact")


class Unseeded(Sampler):
    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(40), 40))


@pytest.mark.parametrize(("workers", "words"), [(0, "Seed that sampler"), (1, "first batch came out differently")])
def test_an_unseeded_sampler_is_found_out(said, workers, words):
    def loader():
        return DataLoader(support.Features(40), 10, sampler=Unseeded(), num_workers=workers)

    fit(loader, start=fit(loader).at("step-2"))
    assert len(said("not exact")) == 1 and words in said("not exact")[0]


def test_a_stream_with_another_worker_count(said):
    start = fit(lambda: DataLoader(Stream(), 3, num_workers=1)).at("step-2")
    fit(lambda: DataLoader(Stream(), 3, num_workers=2), start=start)
    assert len(said("not exact")) == 1 and "num_workers=1" in said("not exact")[0]


def test_a_checkpoint_between_two_optimiser_steps(said):
    def loaders():
        return shuffled()(), shuffled()()

    options = {"accumulate_grad_batches": 4, "val_check_interval": 3}
    whole = fit(loaders, **options)
    resumed = fit(loaders, start=whole.at("validation-0"), **options)
    assert order(resumed.seen) == order(whole.seen)[3:]
    assert len(said("gradients accumulated")) == 1


@pytest.mark.parametrize(("length", "size", "words"), [(15, 3, "the dataset's length"), (12, 2, "the batch size")])
@pytest.mark.parametrize(("moment", "epochs"), [("step-2", [0, 1]), ("step-4", [1]), ("epoch-4", [1]), ("step-6", [1])])
def test_changed_data_gets_one_warning_and_whole_epochs(said, length, size, words, moment, epochs):
    start = fit(shuffled()).at(moment)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = fit(lambda: DataLoader(Augmented(length), size, shuffle=True), start=start)
    [message] = [str(each.message) for each in caught if "ExactResume" in str(each.message)]
    assert f"{words} changed" in message and f"epoch {epochs[0]}" in message and not said("not exact")
    seen = [(epoch, index) for epoch, _, parts in resumed.seen for index in parts[0][1]]
    assert sorted(seen) == [(epoch, index) for epoch in epochs for index in range(length)]


def test_the_tuner_in_only_one_of_the_runs(said):
    whole = fit(shuffled(num_workers=1))
    resumed = fit(shuffled(num_workers=1), WorkerTuner(), start=whole.at("step-2"))
    assert order(resumed.seen) == order(whole.seen)[2:]
    assert len(said("saved without the tuner's seeding")) == 1


@pytest.mark.filterwarnings("ignore:Be aware that", "ignore:You're resuming")
def test_a_checkpoint_resumes_with_or_without_the_callback(said):
    without = fit(shuffled(), start=fit(shuffled()).at("epoch-4"), exact=False)
    added = fit(shuffled(), start=fit(shuffled(), exact=False).at("epoch-4"))
    assert len(without.seen) == len(added.seen) == 4
    assert len(said("has no state of ExactResume's")) == 1


def test_the_state_is_small_and_versioned_and_loads_with_weights_only():
    start = fit(lambda: DataLoader(Augmented(1_000_000), 64, shuffle=True), limit_train_batches=3).at("step-5")
    state = torch.load(start.path, weights_only=True)["callbacks"]["ExactResume"]
    torch.save(state, file := io.BytesIO())
    assert state["format"] == 1 and file.tell() < 100_000
    assert json.loads(json.dumps(state))["global_step"] == 5


def test_a_later_format_resumes_as_lightning_does(said):
    start = fit(shuffled()).at("epoch-4")
    checkpoint = torch.load(start.path, weights_only=True)
    checkpoint["callbacks"]["ExactResume"] = {"format": 2}
    torch.save(checkpoint, start.path)
    assert len(fit(shuffled(), start=start).seen) == 4
    assert len(said("has format 2")) == 1


def checkpoint_with(moment, entries):
    """One that the installed Lightning has saved, with our stored entries in it."""
    path = fit(shuffled(), exact=False).at(moment).path
    torch.save(torch.load(path, weights_only=True) | entries, path)
    return Saved(path, 0)


def test_a_stored_state_of_format_1_gives_the_batches_that_followed_it(said):
    stored = json.loads((support.ROOT / "tests/stored/resume-v1.json").read_text())
    seen = fit(shuffled(), start=checkpoint_with("step-6", {"callbacks": {"ExactResume": stored["state"]}})).seen
    # Builds of torch differ in how many numbers dropout draws, so only the first batch has the stored augmentation.
    assert seen[0][2] == stored["batches"][0] and order(seen) == [parts[0][1] for parts in stored["batches"]]
    assert not said("not exact")


class Annealing(Model):
    scale = 1.0

    def on_train_epoch_start(self):
        self.scale *= 0.5
        self.layers[0].requires_grad_(False)


def test_a_tuned_checkpoint_of_release_0_5_0_gives_the_batches_that_followed_it(said):
    stored = json.loads((support.ROOT / "tests/stored/resume-0.5.0.json").read_text())["ExactResume"]
    start = checkpoint_with("step-6", stored["checkpoint"])
    run = fit(shuffled(num_workers=1), WorkerTuner(), start=start, model=Annealing)
    assert [parts for _, _, parts in run.seen] == stored["batches"]
    assert run.trainer.lightning_module.scale == 0.25 and not said("not exact")


def test_the_tuners_checkpoint_of_release_0_5_0_gives_its_workers_and_augmentation():
    stored = json.loads((support.ROOT / "tests/stored/resume-0.5.0.json").read_text())["WorkerTuner"]
    start, tuner = checkpoint_with("epoch-4", stored["checkpoint"]), WorkerTuner()
    run = fit(lambda: DataLoader(Augmented(), 3), tuner, start=start, exact=False)
    assert [parts for _, _, parts in run.seen] == stored["batches"]
    assert tuner.decisions[0].workers == 2 and "resuming" in tuner.decisions[0].reason


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
)


@given(PLAIN)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(encoding.decode(encoding.encode(value))) == repr(value)


@pytest.mark.parametrize(
    "value", [np.arange(6, dtype=np.uint16).reshape(2, 3), np.float32(0.1), torch.arange(3.0), [np.int64(3)], {1, 2}]
)
def test_arrays_come_back_with_their_types(value):
    assert repr(encoding.decode(encoding.encode(value))) == repr(value)


def test_a_saved_tensor_comes_back_on_the_cpu_whatever_the_default_device():
    text = encoding.encode(torch.get_rng_state())
    with torch.device("meta"):
        assert torch.equal(encoding.decode(text), torch.get_rng_state())
