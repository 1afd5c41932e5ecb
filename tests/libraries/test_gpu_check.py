"""The part of `scripts/gpu_check.sh` that needs torchvision, on the simulated device."""

from pathlib import Path

from benchmarks import gpu_parts
from tests.simulated_cuda import SimulatedGpu


def test_resnet_trains_stock_fast_tuned_and_cached(cuda):
    rows = gpu_parts.resnet(SimulatedGpu(cuda), pictures=4, size=(640, 480), batch_size=2, crop=32, steps=2)
    assert len(rows) == 5 and all(row[1].endswith("×)") for row in rows[1:]) and any(Path("cache").iterdir())
    assert len({path.read_bytes() for path in Path("pictures").rglob("*.jpg")}) == 4
