import pytest
import torch

pytest.importorskip("av")
fn = pytest.importorskip("nvidia.dali.fn")

from tests.video.support import module, plain, write  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "mjpeg", "ffv1"])
def test_each_clip_has_its_own_frames(codec):
    path = write("a.mkv", codec=codec, size=(192, 256))
    expected = torch.tensor(plain(path)).float()
    data = module([path], step=3, device="gpu", transform=lambda frames: fn.flip(fn.flip(frames)))
    for batch in data.train_dataloader():
        assert batch["frames"].is_cuda
        for frames, first in zip(batch["frames"].cpu(), batch["frame_num"].tolist(), strict=True):
            nearest = [int((expected - frame).abs().mean((1, 2, 3)).argmin()) for frame in frames]
            assert nearest == list(range(first, first + 4))


def test_a_bt709_video_has_the_colours_that_it_has_on_a_cpu():
    path = write("a.mp4", 4, "libx264", (192, 256), colorspace=1, bit_rate=5_000_000)
    on_cpu, on_gpu = (next(iter(module([path], device=each).train_dataloader()))["frames"] for each in ("cpu", "gpu"))
    assert (on_gpu.cpu().float() - on_cpu).abs().median() <= 2
