"""safe_mux."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_dataperf.speech import options
from lightning_dataperf.speech.input import checks, sources
from lightning_dataperf.speech.input.cut_source import MuxedSources
from lightning_dataperf.speech.input.nemo.audio import fault_of
from lightning_dataperf.speech.loading import ids
from lightning_dataperf.speech.planning.mix import StreamMix
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import printable


def safe_mux(
    cuts: Any,
    group_by: str | Callable[[Any], Any] | None = "language",
    alpha: float | None = 0.3,
    weights: Mapping[str, float] | None = None,
    seed: int | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """A lazy, endless CutSet that mixes groups by weight, for a sampler of your own.

    Example::

        sampler = DynamicBucketingSampler(safe_mux("cuts.jsonl.gz"), max_duration=200)

    Each group cycles through all of its cuts, in a new order each pass. Every cut and supervision gets an ID that never
    comes again: `ID_repeatN`. The arguments are those of `WeightedLangDataModule`.
    """
    arguments.require_extra("safe_mux", "lhotse", "speech")
    from lhotse import CutSet

    checked = options.MixOptions(group_by, alpha, weights)
    seed = arguments.resolve_seed(arguments.optional_whole_number("seed", seed))
    found = sources.resolve("cuts", cuts)
    checked.use_input_cfg(sources.weights_of(found))
    mix = StreamMix(found, checks.CutChecker(checked), folders.cache_root(cache_dir))
    for message in checks.warnings_for(found, mix.names):
        warnings.warn(printable(f"safe_mux: {message}"), stacklevel=2)
    return CutSet(_SafeMux(found, mix, seed))


@dataclass
class _SafeMux(MuxedSources):
    """The lazy iterable inside the CutSet of `safe_mux`. It gives each drawn cut a new ID."""

    mix: StreamMix
    seed: int

    def __iter__(self) -> Iterator[Any]:
        for number, draw in enumerate(self.mix.draws(self.seed)):
            if fault := fault_of(draw.cut):
                raise RuntimeError(f"Cut {draw.cut.id!r} has unreadable audio ({fault}). Mend or remove it.")
            rename = f"{{}}_repeat{number}".format
            yield ids.renamed(ids.made_distinct([draw.cut])[0], rename, rename)
