import pytest
import torch

from tests.stages.support import Detector, frames, profile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_kernels_are_timed():
    model, drawn = Detector().cuda(), torch.cuda.get_rng_state()
    report = profile(model, frames().cuda())
    assert report.clock == "cuda" and report.rows[0].matmul_conv_s > 0 and report.rows[0].other_s > 0
    assert torch.equal(drawn, torch.cuda.get_rng_state())
