"""MONAI's `Compose`: its steps from loading the files up to the first one that is random, or that we cannot key."""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_dataperf.cache.decoders import calls, sources, versions
from lightning_dataperf.cache.decoders.adapters.monai_steps import Prefix
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-image", "nibabel", "pillow", "pydicom", "itk", "python-gdcm")
_SELF_CONTAINED = (".nii", ".nii.gz", ".npy", ".npz", ".png", ".jpg", ".jpeg", ".bmp", ".dcm")
_PAIRED = (".hdr", ".img", ".mat", ".hdr.gz", ".img.gz", ".mat.gz")
"""The headers of MetaImage and NRRD may name any other file, so those formats are not cached."""


def install(patches: Patches, monai: Any) -> None:
    version = monai.__version__, versions.installed(*_LIBRARIES), torch.backends.cpu.get_cpu_capability()
    patches.wrap(monai.transforms.Compose, "__call__", partial(_call, monai, version))


@labels.hidden
def _call(monai: Any, version: object, inner: Callable[..., Any], compose: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        data, start, end, threaded, lazy = _arguments(*args, **kwargs)
        prefix = Prefix(compose, data, end, lazy) if start == 0 else None
        files = [file for path in prefix.paths for file in _files(path)] if prefix else []
    except Exception:  # MONAI says what is wrong with such a call.
        prefix, files = None, []
    found = [source for file in files if (source := sources.of(file))]
    if prefix is None or not files or len(found) < len(files) or torch.is_autocast_enabled("cpu"):
        return inner(compose, *args, **kwargs)
    # A reader keeps the names of the files that it is reading, so threads that read several each can mix them up.
    reliable = threading.current_thread() is threading.main_thread() or not prefix.reads_several_at_once
    computed = []

    def compute() -> Any:
        computed.append(inner(compose, data, 0, prefix.length, threaded, lazy))
        return prefix.without_bystanders(computed[0])

    stored = calls.cached(
        ("monai", prefix.length),
        ("monai", version, _global_settings(monai), prefix.settings, files),
        found,
        compute,
        may_store=lambda result: reliable and result is not None,
        ids=prefix.ids,
    )
    sample = computed[0] if computed else prefix.with_bystanders(stored)
    return inner(compose, sample, prefix.length, end, threaded, lazy)


def _arguments(input_: Any, start: Any = 0, end: Any = None, threading: Any = False, lazy: Any = None) -> Any:
    return input_, start, end, threading, lazy


def _files(path: Any) -> list[str]:
    """All that a reader may open for this path. Raises `ValueError` if we cannot know."""
    name = str(Path(path).expanduser()) if str(path).startswith("~") else os.fspath(path)
    if os.path.isdir(name):  # A DICOM series.
        return [os.path.join(name, each) for each in os.listdir(name)]
    if name.lower().endswith(_SELF_CONTAINED):
        return [name]
    if name.endswith((".hdr", ".img")):
        return [name[:-4] + suffix for suffix in _PAIRED if os.path.exists(name[:-4] + suffix)]
    raise ValueError(name)


def _global_settings(monai: Any) -> object:
    image, image_file = sys.modules.get("PIL.Image"), sys.modules.get("PIL.ImageFile")
    pillow = getattr(image, "MAX_IMAGE_PIXELS", None), getattr(image_file, "LOAD_TRUNCATED_IMAGES", False)
    tensors = torch.get_default_dtype(), torch.get_default_device(), monai.data.get_track_meta()
    return pillow, tensors, monai.config.USE_META_DICT, monai.config.USE_COMPILED
