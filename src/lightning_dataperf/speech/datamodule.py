"""WeightedLangDataModule."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_dataperf.datamodule.base import ResumableDataModule
from lightning_dataperf.loader.planned import PlannedLoader, PlannedSampler
from lightning_dataperf.speech import options
from lightning_dataperf.speech.input import checks, sources
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.loading.dataset import JobDataset
from lightning_dataperf.speech.loading.metrics import SpeechMetrics
from lightning_dataperf.speech.planning import overview
from lightning_dataperf.speech.planning.evaluation import EvaluationPlan
from lightning_dataperf.speech.planning.groups import Groups
from lightning_dataperf.speech.planning.index_plan import IndexPlan
from lightning_dataperf.speech.planning.mix import StreamMix
from lightning_dataperf.speech.planning.samplers import FixedOrderSampler, Plan, SpeechTrainingLoader, TrainingSampler
from lightning_dataperf.speech.planning.stream_plan import StreamPlan
from lightning_dataperf.util import arguments

_MAX_DEFAULT_WORKERS = 8


class WeightedLangDataModule(ResumableDataModule):
    """Batches of lhotse cuts, with each language sampled by weight.

    Example::

        data = WeightedLangDataModule("train.jsonl.gz", "dev.jsonl.gz", alpha=0.3, max_duration=200)
        Trainer().fit(model, datamodule=data)

    Args:
        train_cuts: A CutSet, the path of a manifest or a Shar folder, a list of these, or `{group: any of these}`.
        val_cuts: The same. Each cut is scored once, and needs no language.
        test_cuts: As `val_cuts`.
        predict_cuts: As `val_cuts`.
        group_by: "language", "speaker", a custom field, a function of a cut, or `None` for one group.
        alpha: A group's share goes by `size ** alpha`: 1 is the natural mix, and 0 gives equal shares.
        weights: A weight for every group, in place of `alpha`. 0 leaves a group out.
        weight_by: Whether sizes and shares count "cuts" or "duration".
        max_duration: The most seconds in a batch, padding included.
        min_cut_duration: Leave shorter cuts out of training.
        max_cut_duration: Leave longer cuts out of training.
        sampling_rate: Resample to this, in Hz.
        batches_per_epoch: For each rank. By default about one pass over the data.
        dataset: Any lhotse-style dataset: `dataset[CutSet]` gives a batch. By default a batch is a dict of `audio`,
            `audio_lens`, `text`, `language` and `cut_ids`.
        on_error: For unreadable audio: "raise", or "skip", which reports each cut.
        num_workers: By default this rank's share of the cores, up to 8.
        seed: By default the seed of `seed_everything`, else 0.
        cache_dir: Where the manifests' indexes go. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`.
    """

    def __init__(
        self,
        train_cuts: options.Cuts = None,
        val_cuts: options.Cuts = None,
        test_cuts: options.Cuts = None,
        predict_cuts: options.Cuts = None,
        group_by: str | Callable[[Any], Any] | None = "language",
        alpha: float | None = 0.3,
        weights: Mapping[Any, float] | None = None,
        weight_by: str = "cuts",
        max_duration: float = 200.0,
        min_cut_duration: float | None = None,
        max_cut_duration: float | None = None,
        sampling_rate: int | None = None,
        batches_per_epoch: int | None = None,
        dataset: Any = None,
        on_error: str = "raise",
        num_workers: int | None = None,
        seed: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments.require_extra("WeightedLangDataModule", "lhotse", "speech")
        given = {"train": train_cuts, "val": val_cuts, "test": test_cuts, "predict": predict_cuts}
        super().__init__("cuts", given, on_error, seed, cache_dir)
        self._options = options.MixOptions(
            group_by, alpha, weights, weight_by, max_duration, min_cut_duration, max_cut_duration, sampling_rate
        )
        self._batches_per_epoch = arguments.optional_whole_number("batches_per_epoch", batches_per_epoch, 1)
        self._dataset = options.dataset(dataset)
        self._num_workers = arguments.optional_whole_number("num_workers", num_workers)
        self._checker = checks.CutChecker(self._options, needs_audio=dataset is None and not self._skips)
        self._metrics = SpeechMetrics(self._skipped, self._skips)

    def _end_run(self) -> None:
        super()._end_run()
        self._metrics.detach()

    def _open(self, split: str, given: Any) -> Plan | EvaluationPlan:
        found = sources.resolve(f"{split}_cuts", given)
        if split != "train":
            evaluation = EvaluationPlan(split, found, self._checker, self._cache_root)
            self._warn(*evaluation.warnings)
            return evaluation
        plan = self._plan(found)
        self._show(overview.lines(plan, self._steps(plan), self._ranks()[1]))
        self._warn(*checks.warnings_for(found, plan.names))
        if isinstance(plan, IndexPlan):
            self._warn(*overview.plan_warnings(plan, self._options))
        return plan

    def _plan(self, found: list[sources.CutSource]) -> Plan:
        if stream := next((source for source in found if source.stream), None):
            if self._batches_per_epoch is None:
                raise ValueError(
                    f"{stream.title} is a stream, whose size is not known ahead. Pass `batches_per_epoch`, and for "
                    "several groups `weights`, as in {'en': 2, 'de': 1}."
                )
            return StreamPlan(StreamMix(found, self._checker, self._cache_root), self._options, self._position.seed)
        corpus = Corpus(found, self._options.group_by, self._cache_root)
        return IndexPlan(Groups(corpus, self._checker), self._options, self._position.seed)

    def _steps(self, plan: Plan) -> int:
        if self._batches_per_epoch is not None:
            return self._batches_per_epoch
        assert isinstance(plan, IndexPlan)
        return math.ceil(plan.epoch_batches / self._ranks()[1])

    def _begin_fit(self, trainer: Any, plan: Plan) -> None:
        super()._begin_fit(trainer, plan)
        self._metrics.attach(trainer, plan.names, plan.shares)

    def _loader(self, split: str, opened: Plan | EvaluationPlan) -> PlannedLoader:
        ranks = rank, world_size = self._ranks()
        self._metrics.rank = rank
        stores = None if isinstance(opened, StreamPlan) or opened.corpus is None else opened.corpus.stores
        names = opened.names if isinstance(self._given[split], Mapping) else None
        dataset = JobDataset(stores, names, self._dataset, self._options.sampling_rate, self._skips)
        if isinstance(opened, EvaluationPlan):
            jobs, length = functools.partial(opened.jobs, *ranks), opened.length(*ranks)
            return PlannedLoader(dataset, **self._settings(FixedOrderSampler(jobs, length, self._metrics, ranks)))
        steps = self._steps(opened)
        if getattr(self.trainer, "overfit_batches", 0):
            first = functools.partial(map, opened.job, range(rank, steps * world_size, world_size))
            return PlannedLoader(dataset, **self._settings(FixedOrderSampler(first, steps, self._metrics, ranks)))
        training = TrainingSampler(opened, dataset, self._position, self._metrics, steps, ranks)
        loader = SpeechTrainingLoader(dataset, **self._settings(training))
        loader.datamodule = self
        return loader

    def _settings(self, sampler: PlannedSampler) -> dict[str, Any]:
        workers = self._num_workers
        if workers is None:
            workers = min(math.ceil(self._cores()), _MAX_DEFAULT_WORKERS)
        # With a generator of its own, the loader takes nothing from the model's random state.
        return {"batch_size": None, "sampler": sampler, "num_workers": workers, "generator": torch.Generator()}
