"""Generators that the dataset holds: pairs, and those that the main process or another loader shares."""

import random
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, get_worker_info

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.util import generators
from tests.support import Numbers, Recorder, column, trainer

KINDS = {
    "python": (random.Random, lambda each: each.random()),
    "legacy": (np.random.RandomState, lambda each: each.rand()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda each: torch.rand((), generator=each).item()),
    **{
        bits.__name__: (lambda seed, bits=bits: np.random.Generator(bits(seed)), lambda each: each.integers(1 << 30))
        for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
    },
}


class Noise(Numbers):
    def __init__(self, kind="PCG64", length=16):
        super().__init__(length)
        make, self.draw = KINDS[kind]
        self.generator = make(7)

    def sample(self, index):
        return self.draw(self.generator)


class Paired(Numbers):
    def __init__(self, seeds=(7, 7)):
        super().__init__(16)
        self.image, self.mask = map(random.Random, seeds)

    def sample(self, index):
        return self.image.random(), self.mask.random()


def assert_paired(loader):
    batches = [*loader, *loader]
    assert column(batches, 0) == column(batches, 1)
    assert len(set(column(batches, 0))) == 32


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_generators_with_one_seed_draw_alike(workers, seed):
    with TunedLoader(DataLoader(Paired(), 4), workers, workers, seed) as loader:
        assert_paired(loader)
    with TunedLoader(DataLoader(Paired((7, 8)), 4), workers, workers, seed) as loader:
        assert not set(column(batches := list(loader), 0)) & set(column(batches, 1))


@pytest.mark.parametrize("replaced", [True, False])
@pytest.mark.forks
def test_generators_that_worker_init_fn_seeds_alike_draw_alike(said, replaced):
    def seed_both(worker_id):
        dataset, seed = get_worker_info().dataset, get_worker_info().seed
        if replaced:
            dataset.image, dataset.mask = random.Random(), random.Random()
        dataset.image.seed(seed)
        dataset.mask.seed(seed)

    with TunedLoader(DataLoader(Paired((1, 2)), 4, num_workers=2, worker_init_fn=seed_both)) as loader:
        assert_paired(loader)
    assert not said("not tuned")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.forks)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_generator_that_loading_draws_from_moves_on_by_one_number_a_pass(kind, workers):
    dataset, expected, values = Noise(kind), Noise(kind), []
    dataset.unused = random.Random(1)
    for _ in range(2):
        with TunedLoader(DataLoader(dataset, 4, num_workers=workers), max_workers=workers) as loader:
            values += column(loader)
        generators.advance(expected.generator)
    assert len(set(values)) == 32, "although the loader was built anew"
    assert dataset[0] == expected[0] and dataset.unused.random() == random.Random(1).random()


def fix_the_noise(worker_id):
    get_worker_info().dataset.generator.seed(worker_id)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.forks
def test_a_generator_that_worker_init_fn_fixes_repeats_where_the_stock_one_does(persistent):
    dataset = Noise("python")
    stock = DataLoader(dataset, 4, num_workers=2, worker_init_fn=fix_the_noise, persistent_workers=persistent)
    with TunedLoader(stock, min_workers=3) as loader:
        assert (column(loader) == column(loader)) != persistent
    assert dataset[0] == Noise("python")[0]


@pytest.mark.forks
def test_a_generator_that_also_shuffles_gives_the_stock_order():
    class Indexed(Noise):
        def sample(self, index):
            return index, super().sample(index)

    def order(wrap):
        dataset = Indexed("torch")
        loader = wrap(DataLoader(dataset, 4, shuffle=True, generator=dataset.generator, num_workers=2))
        return [column(loader, 0) for _ in range(3)]

    assert order(TunedLoader) == order(lambda loader: loader)


def test_a_run_whose_loaders_share_a_generator_resumes_with_the_same_draws():
    def fit(*callbacks, **options):
        dataset, model = Noise(), Recorder()
        run = trainer(WorkerTuner(), *callbacks, max_epochs=3, enable_checkpointing=bool(callbacks))
        run.fit(model, DataLoader(dataset, 4), DataLoader(dataset, 4), **options)
        return column(model.batches)

    whole = fit(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert fit(ckpt_path="saved/epoch=0.ckpt") == whole[16:]


def test_wrapping_a_loader_again_with_one_seed_is_pointed_out(said):
    stock = DataLoader(Noise(), 4)
    for wraps in range(2):
        with TunedLoader(stock, seed=1) as loader:
            list(loader)
        assert len(said("wrapped before")) == wraps
