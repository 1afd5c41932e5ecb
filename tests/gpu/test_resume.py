"""`ExactResume` on real devices. These skip without them."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import WorkerTuner
from tests import support
from tests.resume.support import Augmented, Model, assert_exact, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ONE_GPU = {"accelerator": "cuda", "devices": 1}


def shuffled():
    return DataLoader(Augmented(seed=0), 3, shuffle=True, num_workers=1, pin_memory=True)


@pytest.mark.parametrize("callbacks", [list, lambda: [WorkerTuner()]], ids=["alone", "tuned"])
def test_dropout_on_the_device_is_that_of_the_run_that_never_stopped(said, callbacks):
    assert_exact(shuffled, callbacks, only=["step-2", "epoch-4", "step-6"], **ONE_GPU)
    assert not said("not exact")


def test_dropout_in_a_recurrent_layer_is_said_to_differ(said):
    def model():
        made = Model()
        made.recurrent = torch.nn.LSTM(2, 2, 2, dropout=0.1)
        return made

    fit(shuffled, start=fit(shuffled, model=model, **ONE_GPU).at("step-2"), model=model, **ONE_GPU)
    assert len(said("cuDNN")) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_over_nccl():
    done = support.run(support.script_command("resuming_ranks.py", "cuda"))
    assert "exact on both ranks" in done.stdout and "not exact" not in done.stderr
