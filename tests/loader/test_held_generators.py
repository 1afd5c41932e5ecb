"""Generators that the dataset holds: pairs, and those that the main process or another loader shares."""

import gc
import random
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, get_worker_info

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.loader import resets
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


@pytest.mark.parametrize("drawn_before", [0, 1, 623, 624])
@pytest.mark.parametrize("kind", KINDS)
def test_the_main_process_draws_from_a_shared_generator_what_it_would_have(kind, drawn_before):
    dataset, untouched = Noise(kind), Noise(kind)
    for each in (dataset, untouched):
        column(DataLoader([each[0] for _ in range(drawn_before)]))
    values = []
    for _ in range(3):
        with TunedLoader(DataLoader(dataset, 4), max_workers=0) as loader:
            values += column(loader)
    assert len(set(values)) == 48, "although the loader was built anew"
    assert [dataset[0] for _ in range(1300)] == [untouched[0] for _ in range(1300)]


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


def test_a_generator_that_nobody_holds_is_forgotten():
    kept = np.random.default_rng()
    [first, dropped] = resets.histories([kept, np.random.default_rng()])
    gc.collect()
    assert resets.histories([kept]) == [first]
    assert dropped not in resets._histories.values()


def test_wrapping_a_loader_again_with_one_seed_is_pointed_out(said):
    stock = DataLoader(Noise(), 4)
    for wraps in range(2):
        with TunedLoader(stock, seed=1) as loader:
            list(loader)
        assert len(said("wrapped before")) == wraps
