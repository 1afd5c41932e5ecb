"""lhotse's own dataset class in `WeightedLangDataModule`."""

from tempfile import mkdtemp

import pytest

from lightning_dataperf import WeightedLangDataModule
from tests import support
from tests.libraries import comparison
from tests.libraries.calls import STALL, CallCounter
from tests.libraries.case import DataModuleCase
from tests.libraries.cases import params
from tests.libraries.loaders import speech
from tests.libraries.runs import Run


def train_and_validate(data, dataset, call_limit):
    cuts = speech.manifest(data)
    module = WeightedLangDataModule(
        cuts, cuts, max_duration=2, dataset=dataset, num_workers=0, cache_dir=mkdtemp(dir=".")
    )
    with CallCounter(call_limit, abort=True) as counter:
        support.trainer(max_epochs=2).fit(support.Recorder(), datamodule=module)
    return Run(calls=counter.calls)


@pytest.mark.parametrize("case", params(DataModuleCase, "no stall"))
def test_it_stalls_no_more_than_the_default_dataset(case, data, shared):
    default = shared.once("default speech dataset", train_and_validate, data, None, float("inf"))
    run = shared.once(f"{case.name} datamodule", train_and_validate, data, case.dataset(), default.calls + STALL)
    assert comparison.stall(run, default) is None
