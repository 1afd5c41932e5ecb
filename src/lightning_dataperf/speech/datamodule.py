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
from lightning_dataperf.speech.input.checks import CutChecker
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.loading.checks import BatchChecker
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
        train_cuts: A CutSet, the path of a lhotse or NeMo manifest or of a Shar folder, a list of these, or
            `{group: any of these}`. Or NeMo's `input_cfg`, as a YAML file or a list, whose weights set the mix.
        val_cuts: The same. Each cut is scored once, and needs no language.
        test_cuts: As `val_cuts`.
        predict_cuts: As `val_cuts`.
        group_by: "language", "speaker", a custom field, or `None` for one group. A function of a cut (or its dotted
            path) works too, but slows every start. A dict's keys override it.
        alpha: A group's share goes by `size ** alpha`: 1 is the natural mix, and 0 gives equal shares.
        weights: A weight for every group, in place of `alpha`. 0 leaves a group out.
        weight_by: Whether sizes and shares count "cuts" or "duration".
        max_duration: The most seconds in a batch, padding included.
        min_cut_duration: Leave shorter cuts out of training, before groups are weighed.
        max_cut_duration: Leave longer cuts out of training. Evaluation drops such a cut only if it fits no batch.
        sampling_rate: Resample to this, in Hz, which drops precomputed features. Required if rates differ.
        batches_per_epoch: For each rank. By default about one pass over the data.
        dataset: Any lhotse-style dataset: `dataset[CutSet]` gives a batch. By default a batch is a dict of `audio`,
            `audio_lens`, `text`, `language` and `cut_ids`.
        on_error: For unreadable audio: "raise", or "skip", which reports each cut. If no cut of a training batch is
            readable, the next batch comes twice. Errors of `dataset` or of precomputed features are never skipped.
        num_workers: By default this rank's share of the cores, up to 8.
        seed: By default the seed of `seed_everything`, else 0.
        cache_dir: Where the manifests' indexes go. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`.
        eval_dataset: The dataset for validation, test and prediction. By default `dataset`.
        separate_eval_loaders: For a dict of evaluation sets, give a dict of loaders with the same names.
        quadratic_duration: A cut of `d` seconds counts as `d + d * d / quadratic_duration` towards `max_duration`.
        max_cuts: The most cuts in a batch.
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
        eval_dataset: Any = None,
        separate_eval_loaders: bool = False,
        quadratic_duration: float | None = None,
        max_cuts: int | None = None,
    ) -> None:
        arguments.require_extra("WeightedLangDataModule", "lhotse", "speech")
        given = {"train": train_cuts, "val": val_cuts, "test": test_cuts, "predict": predict_cuts}
        super().__init__("cuts", given, on_error, seed, cache_dir)
        self._options = options.MixOptions(
            group_by,
            alpha,
            weights,
            weight_by,
            max_duration,
            min_cut_duration,
            max_cut_duration,
            sampling_rate,
            quadratic_duration,
            max_cuts,
        )
        self._batches_per_epoch = arguments.optional_whole_number("batches_per_epoch", batches_per_epoch, 1)
        self._dataset = options.dataset("dataset", dataset)
        self._eval_dataset = options.dataset("eval_dataset", eval_dataset)
        self._separate = arguments.flag("separate_eval_loaders", separate_eval_loaders)
        self._num_workers = arguments.optional_whole_number("num_workers", num_workers)
        self._checker = CutChecker(self._options)
        self._metrics = SpeechMetrics(self._skipped, self._skips)
        self._batch_checker = BatchChecker(self._checker, self._metrics)

    def _end_run(self) -> None:
        super()._end_run()
        self._metrics.detach()

    def _open(self, split: str, given: Any) -> Plan | EvaluationPlan | dict[str, EvaluationPlan]:
        argument = f"{split}_cuts"
        found = sources.resolve(argument, given, mixed=split == "train")
        if self._batches_per_epoch is None:  # With it, Shar folders stream, as the checkpoints of such runs expect.
            found = [source.indexed() for source in found]
        checker = self._checker.for_split(needs_audio=self._dataset_for(split) is None and not self._skips)
        if split == "train":
            return self._open_training(found, checker)
        if not (self._separate and sources.has_names(given)):
            return self._open_evaluation(split, argument, found, checker)
        sets = {name: [source for source in found if source.group == name] for name in given}
        return {name: self._open_evaluation(split, f"{argument}[{name!r}]", own, checker) for name, own in sets.items()}

    def _open_evaluation(self, split: str, title: str, found: list[CutSource], checker: CutChecker) -> EvaluationPlan:
        evaluation = EvaluationPlan(split, title, found, checker, self._cache_root)
        self._warn(*evaluation.warnings)
        for note in overview.left_out_notes(evaluation.corpus):
            self._show([f"`{title}`. {note}"])
        return evaluation

    def _open_training(self, found: list[CutSource], checker: CutChecker) -> Plan:
        self._options.use_input_cfg(sources.weights_of(found))
        plan = self._plan(found, checker)
        self._show(overview.lines(plan, self._steps(plan), self._ranks()[1]))
        self._warn(*checks.warnings_for(found, plan.names))
        if isinstance(plan, IndexPlan):
            self._warn(*overview.plan_warnings(plan, self._options))
        return plan

    def _plan(self, found: list[CutSource], checker: CutChecker) -> Plan:
        if stream := next((source for source in found if source.stream), None):
            if self._batches_per_epoch is None:
                raise ValueError(
                    f"{stream.title} is a stream, whose size is not known ahead. Pass `batches_per_epoch`, and for "
                    "several groups `weights`, as in {'en': 2, 'de': 1}."
                )
            return StreamPlan(StreamMix(found, checker, self._cache_root), self._options, self._position.seed)
        corpus = Corpus(found, self._options.group_by, self._cache_root)
        return IndexPlan(Groups(corpus, checker), self._options, self._position.seed)

    def _steps(self, plan: Plan) -> int:
        if self._batches_per_epoch is not None:
            return self._batches_per_epoch
        assert isinstance(plan, IndexPlan)
        return math.ceil(plan.epoch_batches / self._ranks()[1])

    def _begin_fit(self, trainer: Any, plan: Plan) -> None:
        super()._begin_fit(trainer, plan)
        self._metrics.attach(trainer, plan.names, plan.shares)

    def _dataset_for(self, split: str) -> Any:
        return self._dataset if split == "train" or self._eval_dataset is None else self._eval_dataset

    def _loader(self, split: str, opened: Plan | EvaluationPlan | dict[str, EvaluationPlan]) -> Any:
        if isinstance(opened, dict):
            return {name: self._loader(split, plan) for name, plan in opened.items()}
        ranks = rank, world_size = self._ranks()
        self._metrics.rank = rank
        stores = None if isinstance(opened, StreamPlan) or opened.corpus is None else opened.corpus.stores
        names = opened.names if sources.has_names(self._given[split]) else None
        shared = split != "train" and self._eval_dataset is None
        dataset = JobDataset(stores, names, self._dataset_for(split), self._options.sampling_rate, self._skips, shared)
        if isinstance(opened, EvaluationPlan):
            jobs, length = functools.partial(opened.jobs, *ranks), opened.length(*ranks)
            return PlannedLoader(dataset, **self._settings(FixedOrderSampler(jobs, length, self._batch_checker, ranks)))
        steps = self._steps(opened)
        if getattr(self.trainer, "overfit_batches", 0):
            first = functools.partial(map, opened.job, range(rank, steps * world_size, world_size))
            return PlannedLoader(dataset, **self._settings(FixedOrderSampler(first, steps, self._batch_checker, ranks)))
        training = TrainingSampler(opened, dataset, self._position, self._metrics, self._batch_checker, steps, ranks)
        loader = SpeechTrainingLoader(dataset, **self._settings(training))
        loader.datamodule = self
        return loader

    def _settings(self, sampler: PlannedSampler) -> dict[str, Any]:
        workers = self._num_workers
        if workers is None:
            workers = min(math.ceil(self._cores()), _MAX_DEFAULT_WORKERS)
        # With a generator of its own, the loader takes nothing from the model's random state.
        return {"batch_size": None, "sampler": sampler, "num_workers": workers, "generator": torch.Generator()}
