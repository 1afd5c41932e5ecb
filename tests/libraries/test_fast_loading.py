"""Each library's loader under `FastLoading`, held against its stock run."""

import pytest

from tests.libraries import comparison
from tests.libraries.case import LoaderCase
from tests.libraries.cases import CASES
from tests.libraries.runs import Runs


@pytest.mark.parametrize("case", [each for each in CASES if isinstance(each, LoaderCase)], ids=lambda case: case.name)
def test_the_batches_and_the_random_state_are_the_stock_ones(case, data, shared):
    runs = Runs(case, case.loops[0], data, shared)
    fast = runs.fast()
    assert comparison.changed_data(fast, runs.stock()) is None and not fast.kernels_turned_off
    assert not [line for line in fast.log if line.startswith("lightning-dataperf: ")]
