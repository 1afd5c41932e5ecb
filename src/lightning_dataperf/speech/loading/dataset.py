"""From a planned batch to a loaded one, in a worker."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_dataperf.loader.seeds import key_digest
from lightning_dataperf.speech.input.nemo.audio import decoder_fault, fault_of
from lightning_dataperf.speech.input.rows import label_of, rate_of
from lightning_dataperf.speech.input.stores import Stores
from lightning_dataperf.speech.loading import audio, ids
from lightning_dataperf.speech.loading.draws import SeededLoads


class Job(NamedTuple):
    """Rows of an index, or the cuts themselves if they came from a stream."""

    place: int
    groups: np.ndarray
    sources: np.ndarray | None = None
    rows: np.ndarray | None = None
    cuts: list[Any] | None = None
    seed: tuple[object, ...] = ()


class LoadedJob(NamedTuple):
    """A job's batch, and the reason for each cut that was skipped."""

    place: int
    batch: Any
    skipped: dict[str, str]
    empty: bool = False
    rates: tuple[tuple[int, str], ...] = ()
    """Each sampling rate in it, with the name of a cut that has it."""
    random: bool = False
    """Whether a dataset that should not draw random numbers did so."""


class JobDataset(Dataset[LoadedJob]):
    """Makes a job's cuts, and loads them with the user's dataset or the default one."""

    def __init__(
        self,
        stores: Stores | None,
        names: Sequence[str] | None,
        dataset: Any,
        sampling_rate: int | None,
        skips: bool,
        expects_no_draws: bool = False,
    ) -> None:
        """`names` are the groups' names, if they may stand in for a missing language."""
        self.dataset, self._stores, self._names = dataset, stores, names
        self._sampling_rate, self._skips = sampling_rate, skips
        self._draws = SeededLoads(expects_no_draws)

    def __getitem__(self, job: Job) -> LoadedJob:
        cuts, rate = job.cuts, self._sampling_rate
        if cuts is None:
            assert self._stores is not None and job.sources is not None and job.rows is not None
            cuts = self._stores.read(job.sources, job.rows)
        cuts = [cut if rate is None or rate_of(cut) in (0, rate) else cut.resample(rate) for cut in cuts]
        cuts = ids.made_distinct(cuts)
        faults = {number: fault for number, cut in enumerate(cuts) if (fault := fault_of(cut))}
        try:
            if not faults or self._skips:
                return self._load(job, cuts, faults)
        except Exception as error:
            # Whoever's dataset it is, its error need not say which cut is at fault, or be about audio at all.
            found = {number: fault for number, cut in enumerate(cuts) if (fault := fault_of(cut) or self._fault(cut))}
            if found == faults:
                raise
            if not self._skips:
                raise self._unreadable(job, cuts, found) from error
            faults = found
        if not self._skips:
            raise self._unreadable(job, cuts, faults)
        return self._load(job, cuts, faults)

    def _load(self, job: Job, cuts: list[Any], faults: dict[int, str]) -> LoadedJob:
        skipped = {self._name(job, number, cuts[number]): fault for number, fault in faults.items()}
        chosen = [number for number in range(len(cuts)) if number not in faults]
        by_rate = {rate_of(cuts[number]): number for number in reversed(chosen)}
        rates = tuple((rate, self._name(job, number, cuts[number])) for rate, number in by_rate.items() if rate)
        if not chosen or len(rates) > 1:  # Mixed rates are refused as the job arrives.
            return LoadedJob(job.place, None, skipped, True, rates)
        cuts = [cuts[number] for number in chosen]
        if self.dataset is None:
            names = [self._names and self._names[job.groups[number]] for number in chosen]
            return LoadedJob(job.place, _default_batch(cuts, names), skipped, rates=rates)
        batch, random = self._draws.load(self.dataset, cuts, key_digest(*job.seed, job.place))
        return LoadedJob(job.place, batch, skipped, rates=rates, random=random)

    def _unreadable(self, job: Job, cuts: list[Any], faults: dict[int, str]) -> RuntimeError:
        number, fault = next(iter(faults.items()))
        advice = 'Mend or remove it, or pass `on_error="skip"`.'
        return RuntimeError(f"{self._name(job, number, cuts[number])} has unreadable audio ({fault}). {advice}")

    def _fault(self, cut: Any) -> str | None:
        if not cut.has_recording:
            return "it has no recording" if self.dataset is None else None
        try:
            cut.load_audio()
        except Exception as error:
            sources = getattr(getattr(cut, "recording", None), "sources", ())
            files = [str(source.source) for source in sources if source.type == "file"]
            if any(source.type.startswith("shar") for source in sources):
                return "its audio is in a Shar folder's tars, so pass that folder and not its cuts file"
            if absent := [file for file in files if not os.path.exists(file)]:
                return f"{absent[0]} does not exist"
            return ": ".join([*files, decoder_fault(error)])
        return None

    def _name(self, job: Job, number: int, cut: Any) -> str:
        if self._stores is None or job.sources is None or job.rows is None:
            return f"{getattr(cut, 'shard_origin', 'a stream')}: cut {cut.id!r}"
        return f"{self._stores.where(job.sources[number], job.rows[number])}: cut {cut.id!r}"


def _default_batch(cuts: list[Any], group_names: list[Any]) -> dict[str, Any]:
    padded, lengths = audio.load_padded(cuts)
    tokens = [(cut.custom or {}).get("token_labels") for cut in cuts]
    return {
        "audio": torch.from_numpy(padded),
        "audio_lens": torch.tensor(lengths),
        "text": [" ".join(each.text for each in cut.supervisions if each.text) for cut in cuts],
        "language": [label_of(cut, "language") or name for cut, name in zip(cuts, group_names, strict=True)],
        "cut_ids": [cut.id for cut in cuts],
        **({"token_labels": tokens} if any(tokens) else {}),  # In NeMo they stand in for the text.
    }
