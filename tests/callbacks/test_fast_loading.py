"""`FastLoading` where there is no Numba. tests/kernels has the rest."""

import sys

import pytest
from PIL import Image
from torch.utils.data import DataLoader

from lightning_dataperf import DataTimeMonitor, FastLoading
from lightning_dataperf.cli.main import main
from lightning_dataperf.measure.records import KernelStats
from lightning_dataperf.report import files as report_files
from lightning_dataperf.util.log import FallbackWarning
from tests import support


def test_without_numba_one_line_names_the_extra_and_the_run_goes_on(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "numba", None)
    trainer = support.trainer(DataTimeMonitor("reports"), FastLoading(), max_epochs=2)
    trainer.fit(model := support.Recorder(), DataLoader(support.Numbers(4), 2, num_workers=1))
    assert support.column(model.batches) == [0, 1, 2, 3] * 2 and len(said("kernel")) == len(said("'.[fast]'")) == 1
    assert report_files.load("reports/dataperf.json").kernels == KernelStats() and main(["report", "reports"]) == 0


def test_a_numba_that_does_not_import_gives_one_warning(monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("numba", "lightning_dataperf.kernels.jit"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.warns(FallbackWarning, match="older NumPy") as caught, FastLoading() as loading:
        assert Image.new("RGB", (90, 70)).resize((40, 40)).rotate(9, Image.Resampling.BILINEAR).size == (40, 40)
    assert len(caught) == 1 and not loading.stats().ran
