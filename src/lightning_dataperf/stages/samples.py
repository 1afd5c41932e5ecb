"""Bounded samples of tensors, from the same places whatever their dtype or memory format."""

from typing import Any

import numpy as np
import torch

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.stages.rows import TensorSample
from lightning_dataperf.util.batch import map_tensors

MAX_VALUES, MAX_TENSORS = 4096, 32
MAX_ROWS, MAX_COLUMNS = 2048, 8  # For pairing rows after a selection, which compares each with every other.


def extend(samples: list[TensorSample], nested: Any, turn: int = 0) -> list[TensorSample]:
    """Adds each tensor in `nested`. Past `MAX_TENSORS`, those in the middle are dropped."""

    def add(tensor: torch.Tensor) -> torch.Tensor:
        samples.append(_sample(tensor, turn))
        if len(samples) > MAX_TENSORS:
            del samples[MAX_TENSORS // 2]
        return tensor

    map_tensors(nested, add)
    return samples


def _sample(tensor: torch.Tensor, turn: int) -> TensorSample:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # Reading another rank's shard would need that rank to join in.
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    shape = list(tensor.shape)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.to_sparse_coo().coalesce().values()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    not_finite = int((flat != flat).sum() + flat.float().isinf().sum()) if flat.is_floating_point() else 0
    rows = None
    if tensor.ndim > 1 and len(flat) and not tensor.is_complex():
        rows = _on_host(flat.reshape(-1, tensor.shape[-1])[:MAX_ROWS, :MAX_COLUMNS])
    if len(flat) > MAX_VALUES:
        flat = flat[torch.from_numpy(shuffle.permute(0, np.arange(MAX_VALUES), len(flat))).to(flat.device)]
    return TensorSample(shape, _on_host(flat), not_finite, turn, rows)


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32, copy=True).numpy()
