"""`ExactResume` beside our other callbacks and datamodules, in either namespace, and when it fails itself."""

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import AutoPinMemory, ExactResume, WorkerTuner
from lightning_dataperf.compat.fit_loop import FitLoop
from lightning_dataperf.util.log import FallbackWarning
from tests.ecosystem.support import KINDS, callbacks, fit
from tests.resume import support as resume


@pytest.mark.parametrize(("namespace", "others"), [(pl, callbacks), (pytorch_lightning, list)], ids=["all", "alone"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_goes_on_from_within_either_epoch(kind, namespace, others, said):
    def run(folder, start=None):
        saver = namespace.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        given = [ExactResume(), saver, *others()]
        return fit(kind, *given, namespace=namespace, resume=start, enable_checkpointing=True)[0]

    whole = run("whole")
    assert whole == fit(kind)[0]
    for step in (2, len(whole) // 2, len(whole) - 2):
        assert run(str(step), f"whole/step={step}.ckpt") == whole[step:], step
    assert not said("not exact")


@pytest.mark.parametrize("tuner", [list, lambda: [WorkerTuner(min_workers=1)]], ids=["alone", "tuned"])
def test_with_pinning_and_a_step_that_draws_on_the_device(cuda, tuner, said):
    class Model(resume.Model):
        def training_step(self, batch, batch_index):
            return super().training_step(batch, batch_index) * torch.rand((), generator=cuda.generator())

    def loader():
        return DataLoader(resume.Augmented(), 3, shuffle=True)

    resume.assert_exact(loader, lambda: [AutoPinMemory(), *tuner()], only=["step-2", "step-6"], model=Model)
    assert not said("not exact")


@pytest.mark.parametrize("name", ["will_request_loader", "has_fetched_ahead", "validates_only_to_stop", "is_stopping"])
def test_its_own_failure_leaves_the_stock_run(name, monkeypatch):
    expected = fit("loader")
    monkeypatch.delattr(FitLoop, name)
    with pytest.warns(FallbackWarning, match="ExactResume failed") as caught:
        assert fit("loader", ExactResume()) == expected
    assert len([each for each in caught if each.category is FallbackWarning]) == 1
