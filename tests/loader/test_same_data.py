"""The stock loader's order and draws, and augmentation that no decision changes."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler, SequentialSampler, WeightedRandomSampler

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader import seeds
from lightning_dataperf.util import generators
from tests.loader import scripts
from tests.support import Draws, Located, Numbers, column, retune, seed


class LazyRandom(Sampler):
    """Draws from the global state for every index, so asking it early would change everything after."""

    def __len__(self):
        return 48

    def __iter__(self):
        return (int(torch.randint(48, ())) for _ in range(48))


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from random.sample(range(48), 48)


class ReusesItsList(Sampler):
    def __iter__(self):
        batch = []
        for index in range(48):
            batch.append(index)
            if len(batch) == 4:
                yield batch
                batch.clear()


SAMPLING = {
    "sequential": lambda: {"batch_size": 5},
    "shuffled": lambda: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "own generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"batch_size": 4, "sampler": WeightedRandomSampler([1.0] * 48, 40)},
    "lazy draws": lambda: {"batch_size": 4, "sampler": LazyRandom()},
    "endless": lambda: {"batch_size": 7, "sampler": Endless()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "tensor indices": lambda: {"batch_sampler": list(torch.arange(48).split(4))},
}
WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def trace(loader, limits=(100, 11, 100)):
    """Every batch, with a draw from each global generator after it, as a model would take."""
    seed()
    events = []
    for limit in limits:
        for batch in itertools.islice(loader, min(limit, 30)):
            events.append((torch.as_tensor(batch).tolist(), torch.rand(()).item(), random.random(), np.random.rand()))
    return events


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("sampling", SAMPLING)
def test_batches_and_main_draws_are_the_stock_loaders(monkeypatch, sampling, workers):
    retune(monkeypatch)
    expected = trace(DataLoader(Numbers(), **SAMPLING[sampling](), **WORKERS[workers]))
    with TunedLoader(DataLoader(Numbers(), **SAMPLING[sampling](), **WORKERS[workers])) as tuned:
        assert trace(tuned) == expected
        assert tuned.decisions


def test_nothing_is_drawn_before_iter():
    before = torch.get_rng_state()
    loader = TunedLoader(DataLoader(Numbers(), 4, shuffle=True), min_workers=2)
    loader.set_epoch(3)
    assert len(loader) == 12
    assert torch.equal(torch.get_rng_state(), before)


def test_a_custom_sampler_is_loaded_ahead_and_asked_on_time():
    class Counting(Sampler):
        asked = 0

        def __iter__(self):
            for index in range(60):
                self.asked += 1
                yield index

    sampler = Counting()
    with TunedLoader(DataLoader(Located(60, 0.005), sampler=sampler), 3, 3) as loader:
        seen = [(sampler.asked, pid.item()) for _, pid in loader]
    assert [asked for asked, _ in seen] == list(range(1, 61))
    assert len({pid for _, pid in seen[1:]}) == 3


def test_a_sampler_that_follows_the_model_still_decides(said):
    class Feedback(Sampler):
        wanted = 0

        def __iter__(self):
            for _ in range(40):
                yield self.wanted

    sampler, seen = Feedback(), []
    with TunedLoader(DataLoader(Numbers(delay_s=0.03), sampler=sampler), min_workers=2) as loader:
        for batch in loader:
            seen.append(batch.item())
            sampler.wanted += 1
    assert seen == list(range(40))
    assert len(said("sampler")) == 1


def test_a_sampler_may_reuse_its_list():
    with TunedLoader(DataLoader(Numbers(), batch_sampler=ReusesItsList()), min_workers=2) as loader:
        assert column(loader) == list(range(48))


def test_a_sampler_of_batches_with_no_batching():
    sampler = BatchSampler(SequentialSampler(range(10)), 4, False)
    with TunedLoader(DataLoader(torch.arange(10), sampler=sampler, batch_size=None), min_workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_two_live_iterators_do_not_disturb_each_other():
    with TunedLoader(DataLoader(Numbers(), 4), min_workers=2) as loader:
        first = iter(loader)
        head = [next(first) for _ in range(3)]
        assert column(loader) == list(range(48))
        assert column([*head, *first]) == list(range(48))


class OwnGenerators(Numbers):
    def __init__(self):
        super().__init__()
        self.generators = np.random.default_rng(), np.random.RandomState(1), random.Random(), torch.Generator()

    def sample(self, index):
        modern, legacy, python, of_torch = self.generators
        draws = [
            modern.random(),
            legacy.rand(),
            python.random(),
            torch.rand((), generator=of_torch, dtype=torch.double),
        ]
        return torch.tensor(draws, dtype=torch.float64)


MODULE_GENERATOR = np.random.default_rng()


class GlobalGenerator(Numbers):
    def sample(self, index):
        return torch.tensor([MODULE_GENERATOR.random()], dtype=torch.float64)


class ImportsAsItGoes(Numbers):
    def sample(self, index):
        from random import choice as pick

        return torch.tensor([pick(range(10**15))])


class ManyParts(torch.utils.data.ConcatDataset):
    def __init__(self):
        super().__init__([OwnGenerators() for _ in range(2)])


def draws(dataset, epochs=2, workers=0, torch_seed=0, **options):
    seed(torch_seed)
    with TunedLoader(DataLoader(dataset, 4, num_workers=workers), **options) as loader:
        return [torch.cat(list(loader)).flatten().tolist() for _ in range(epochs)]


class SeededGenerators(OwnGenerators):
    def __init__(self):
        super().__init__()
        self.generators = np.random.default_rng(0), np.random.RandomState(1), random.Random(2), torch.Generator()


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        *((kind, 0) for kind in (Draws, OwnGenerators, GlobalGenerator, ImportsAsItGoes, ManyParts)),
        *((kind, None) for kind in (Draws, SeededGenerators)),
    ],
)
def test_one_seed_gives_one_result_and_no_draw_repeats(monkeypatch, kind, given):
    expected = draws(kind(), max_workers=0, seed=given)
    flat = [value for epoch in expected for value in epoch]
    assert len(set(flat)) == len(flat)
    assert draws(kind(), min_workers=3, seed=given) == expected
    with_workers = draws(kind(), workers=2, seed=given)
    assert len({*with_workers[0], *with_workers[1]}) == len(flat) and (given is None or with_workers == expected)
    retune(monkeypatch)
    assert draws(kind(), seed=given) == expected
    assert draws(kind(), workers=1, seed=given) == with_workers


@pytest.mark.forks
def test_a_generator_made_on_first_use_repeats_no_more_than_with_the_stock_loader(said):
    class Lazy(Numbers):
        generator = None

        def sample(self, index):
            self.generator = self.generator or np.random.default_rng(0)
            return torch.tensor([self.generator.random()], dtype=torch.float64)

    flat = sum(draws(Lazy(), min_workers=2), [])
    assert len(set(flat)) == len(flat)
    assert (
        draws(Lazy(), workers=2, min_workers=3)[0]
        == torch.cat(list(DataLoader(Lazy(), 4, num_workers=2))).flatten().tolist()
    )
    assert len(said("made on first use")) == 1


@pytest.mark.forks
def test_the_seed_in_worker_info_follows_the_batch():
    class FromInfo(Numbers):
        def sample(self, index):
            return torch.tensor([np.random.default_rng(torch.utils.data.get_worker_info().seed + index).random()])

    one, three = (draws(FromInfo(), workers=1, min_workers=count, max_workers=count) for count in (1, 3))
    assert one == three
    assert len({*one[0], *one[1]}) == 96


@pytest.mark.parametrize("kind", [Draws, OwnGenerators])
def test_wrapping_a_loader_again_for_each_epoch_repeats_nothing(said, kind):
    stock, flat = DataLoader(kind(), 4), []
    for _ in range(3):
        with TunedLoader(stock) as loader:
            flat += torch.cat(list(loader)).flatten().tolist()
    assert len(set(flat)) == len(flat)


def test_with_no_seed_the_draws_follow_the_random_state():
    assert draws(Draws(), torch_seed=1) == draws(Draws(), torch_seed=1) != draws(Draws(), torch_seed=2)


def test_with_no_seed_the_draws_follow_the_loaders_generator():
    def run(number):
        generator = torch.Generator().manual_seed(number)
        with TunedLoader(DataLoader(Draws(), 4, num_workers=1, generator=generator)) as loader:
            return torch.cat(list(loader)).tolist()

    assert run(1) == run(1) != run(2)


def test_a_seed_that_is_given_decides_alone():
    assert draws(Draws(), seed=7, torch_seed=1) == draws(Draws(), seed=7, torch_seed=2) != draws(Draws(), seed=8)


def test_a_seed_that_is_given_draws_as_release_0_3_0_did():
    first, second = draws(Draws(), seed=7)
    assert [*first[:3], *second[-3:]] == [
        0.38467460119563257,
        0.19516593479831446,
        0.39295631765460337,
        0.5360329285547111,
        0.29312457138427284,
        0.9211399177046049,
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("reset", ["replaced", "in place"])
def test_a_generator_that_the_user_resets_gives_the_same_numbers_again(reset, workers):
    class Noise(Numbers):
        def sample(self, index):
            return self.generator.random()

    def one_pass():
        if reset == "replaced":
            dataset.generator = random.Random(0)
        dataset.generator.seed(0)
        return column(loader)

    dataset = Noise()
    dataset.generator = random.Random(5)
    with TunedLoader(DataLoader(dataset, 4), workers, workers) as loader:
        assert one_pass() == one_pass() != column(loader)


def test_with_a_seed_set_epoch_selects_the_draws_of_that_epoch():
    options = {"seed": 3}
    expected = draws(Draws(), **options)[1]
    with TunedLoader(DataLoader(Draws(), 4), **options) as loader:
        for _ in range(2):
            torch.manual_seed(0)
            loader.set_epoch(1)
            assert torch.cat(list(loader)).flatten().tolist() == expected


@pytest.mark.parametrize("given", [None, 1])
def test_loading_in_the_main_process_moves_a_generator_on_by_one_number_unless_a_seed_is_given(given):
    def after(dataset, draws):
        seed()
        np.random.randn()  # Leaves a second value cached.
        with TunedLoader(DataLoader(dataset, 4), max_workers=0, seed=given) as loader:
            list(loader)
        for generator in generators.GLOBAL * draws:
            generators.advance(generator)
        return random.random(), np.random.randn(), torch.rand(()).item(), torch.initial_seed()

    assert after(Draws(), 0) == after(Numbers(), given is None)


class DrawsLate(Numbers):
    def sample(self, index):
        return torch.tensor([random.random() if index > 20 else 0, np.random.rand() if index > 30 else 0])


def test_generators_that_only_later_batches_draw_from_do_not_depend_on_the_workers():
    first, second = expected = draws(DrawsLate(), max_workers=0)
    assert draws(DrawsLate(), min_workers=2) == expected and set(first) & set(second) == {0}


@pytest.mark.parametrize("workers", [0, 2])
def test_two_live_passes_draw_differently_and_two_loaders_seeded_alike_do_not(workers):
    def make():
        generator = torch.Generator().manual_seed(0)
        return TunedLoader(DataLoader(Draws(8), 4, num_workers=workers, generator=generator))

    with make() as loader, make() as one, make() as other:
        assert not any(first.eq(second).any() for first, second in zip(loader, loader, strict=True))
        assert (column(one) == column(other)) == bool(workers)


def test_indices_that_are_added_to_a_list_within_the_pass_are_loaded():
    order, seen = list(range(48)), []
    with TunedLoader(DataLoader(Numbers(), 4, sampler=order), min_workers=3) as loader:
        for batch in loader:
            seen += batch.tolist()
            order += [1, 2, 3, 4] if len(seen) == 44 else []
    assert seen == order


@pytest.mark.forks
def test_a_sampler_with_shared_state_is_not_run_ahead(said):
    class Cursor:
        def __iter__(self):
            while self.at.value < 48:
                self.at.value += 1
                yield self.at.value - 1

    (sampler := Cursor()).at = multiprocessing.Value("i")
    with TunedLoader(DataLoader(Numbers(), 4, sampler=sampler), min_workers=3) as loader:
        assert column(loader) == list(range(48))
    assert said("no copy of its sampler may run ahead")


@pytest.mark.parametrize("number", [*range(16), 168, 218])
@pytest.mark.forks
def test_a_random_script_agrees_with_the_stock_loader(number):
    scripts.check(number)


def test_torch_streams_do_not_collide_where_32_bit_seeds_would():
    firsts = set()
    for position in range(150_000):
        seeds.seed_generator(torch.default_generator, seeds.key_digest(position), 2)
        firsts.add(torch.rand((), dtype=torch.float64).item())
    assert len(firsts) == 150_000


class Standardised(Numbers):
    def sample(self, index):
        image = torch.arange(300_000.0).mul(index + 1).sin()
        return image.sum()


@pytest.mark.parametrize("min_workers", [0, 2])
def test_a_sum_that_rounds_by_thread_count_keeps_the_stock_value(monkeypatch, said, min_workers):
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        single = column(DataLoader(Standardised(), 4))
        torch.set_num_threads(2)
        expected = column(DataLoader(Standardised(), 4))
        assert expected != single
        retune(monkeypatch)
        with TunedLoader(DataLoader(Standardised(), 4), min_workers) as loader:
            assert column(loader) == expected
        assert len(said("would round differently")) == 1
        with TunedLoader(DataLoader(Standardised(), 4, num_workers=1), min_workers) as loader:
            assert column(loader) == single
    finally:
        torch.set_num_threads(threads)
