"""The types that `cases.py` is written in."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest

from tests.libraries.placement import Placement

PLAIN_LOOP, TRAINER = ("TunedLoader",), ("WorkerTuner",)


@dataclass(frozen=True)
class Fault:
    """Why a check fails today. The check must fail, and with this type of exception, until the fault is removed."""

    reason: str
    raises: type[Exception] = AssertionError


def two_epochs(loader):
    for _ in range(2):
        yield from loader


@dataclass(frozen=True)
class Case:
    """What all kinds of case have."""

    row: str
    """Its row in the table of docs/ecosystem.md."""
    variant: str
    faults: dict[str, Fault] = field(default_factory=dict, kw_only=True)
    """By the name of the check that fails."""

    @property
    def name(self):
        return "-".join(re.findall(r"\w+", f"{self.row} {self.variant}"))

    def param(self, check, loop=None):
        """The arguments of one test, marked if it is known to fail."""
        fault, marks = self.faults.get(check), []
        if fault:
            marks.append(pytest.mark.xfail(strict=True, reason=fault.reason, raises=fault.raises))
        if loop is None:
            return pytest.param(self, id=self.name, marks=marks)
        return pytest.param(self, loop, id=f"{self.name}-{loop}", marks=marks)


@dataclass(frozen=True)
class LoaderCase(Case):
    loader: Callable[[Any], Any]
    """Builds the loader, given the data folder."""
    placement: Placement | None
    """`None` for a use that may be refused with an error, and must give the same batches if it is not."""
    sample_ids: Callable[[Any], Any] | None = None
    """For an elastic loader with random augmentation: the part of a batch that says which samples it has."""
    loops: tuple[str, ...] = PLAIN_LOOP + TRAINER
    iterate: Callable[[Any], Any] = two_epochs
    """The user's own loop around a `TunedLoader`."""

    @property
    def checks(self):
        return ("same batches", "no stall", "placement") if self.placement else ("same batches",)


@dataclass(frozen=True)
class DataModuleCase(Case):
    checks = ("no stall",)

    dataset: Callable[[], Any]
    """Builds the `dataset` argument of `WeightedLangDataModule`."""


@dataclass(frozen=True)
class CacheCase(Case):
    checks = ("cache",)

    dataset: Callable[[Any], Any]
    """Builds the dataset, given the data folder."""


@dataclass(frozen=True)
class DecodeCase(Case):
    checks = ("decode cache",)

    samples: Callable[[Any], Any]
    """Builds the dataset or the loader, given the data folder."""


@dataclass(frozen=True)
class ScriptCase(Case):
    checks = ("measured", "tuned")

    script: str
    """A file in `scripts/`."""
    placement: str = "elastic"
    """Of its training loader."""
