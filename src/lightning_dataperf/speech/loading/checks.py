"""The checks that need a loaded batch. They run in the main process, as each batch arrives."""

import warnings

from lightning_dataperf.speech.input.checks import CutChecker
from lightning_dataperf.speech.loading.dataset import LoadedJob
from lightning_dataperf.speech.loading.metrics import SpeechMetrics


class BatchChecker:
    """Notes skipped cuts, refuses a sampling rate that no manifest gave, and warns once of augmented evaluation."""

    def __init__(self, cuts: CutChecker, metrics: SpeechMetrics) -> None:
        self._cuts, self._metrics, self._warned = cuts, metrics, False

    def check(self, job: LoadedJob) -> None:
        self._metrics.note_skipped(job.skipped)
        for rate, name in job.rates:
            self._cuts.same_rate(rate, name)
        if job.random and not self._warned and self._metrics.rank == 0:
            self._warned = True
            warnings.warn(
                "WeightedLangDataModule: `dataset` draws random numbers in evaluation, so its augmentation reaches "
                "your scores. Pass an `eval_dataset` without it, or `eval_dataset=dataset` if you mean that.",
                stacklevel=2,
            )
