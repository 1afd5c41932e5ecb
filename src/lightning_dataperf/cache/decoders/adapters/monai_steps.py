"""Which of a `Compose`'s first steps are a pure function of their files, and their settings as a key."""

import enum
import os
import pathlib
from collections import deque
from types import FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from monai.data import ImageReader, MetaTensor
from monai.transforms import Compose, LoadImage, LoadImaged, Transform
from monai.transforms.traits import LazyTrait

_STEPS = """
    LoadImage EnsureChannelFirst AsChannelLast EnsureType ToTensor ToNumpy CastToType Identity SqueezeDim Transpose
    RepeatChannel RemoveRepeatedChannel ConcatItems CopyItems DeleteItems SelectItems
    Orientation Spacing SpatialResample ResampleToMatch Flip Rotate90
    Pad SpatialPad BorderPad DivisiblePad SpatialCrop CenterSpatialCrop CenterScaleCrop CropForeground
    ResizeWithPadOrCrop BoundingRect
    ShiftIntensity ScaleIntensity ScaleIntensityRange ScaleIntensityRangePercentiles ThresholdIntensity MaskIntensity
    AsDiscrete LabelToMask ConvertToMultiChannelBasedOnBratsClasses FgBgToIndices ClassesToIndices
    FillHoles LabelFilter KeepLargestConnectedComponent MapLabelValue
"""
# Not `RemoveSmallObjects`: it warns with scikit-image 0.26, which would keep the steps before it out of the cache too.
_THREADED_STEPS = """
    Resize Zoom Rotate NormalizeIntensity StdShiftIntensity AdjustContrast HistogramNormalize
    GaussianSmooth GaussianSharpen MedianSmooth
"""
_THREADED = frozenset(name + suffix for name in _THREADED_STEPS.split() for suffix in ("", "d"))
"""Their last bits may depend on the number of torch's threads."""
_PURE = _THREADED | {name + suffix for name in _STEPS.split() for suffix in ("", "d")}
"""These draw no random number, keep no state and have no effect. Any other step ends the prefix."""
_NOT_SETTINGS = frozenset({"_tracing", "filenames", "has_series", "R"})
_PLAIN = frozenset({type(None), bool, int, float, bytes, slice, torch.dtype, torch.Size, pathlib.PosixPath})

_REMEMBERED, _MAX_NEW = 64, 3


class _CannotKey(Exception):
    pass


class _Place:
    """The latest settings of one kind of step, at one position in a pipeline."""

    def __init__(self) -> None:
        self._recent, self._new = deque[int](maxlen=_REMEMBERED), 0

    def looks_fixed(self, settings: object) -> bool:
        """Not if they keep being new, as when each sample gets a crop of its own. Its results would fill the cache."""
        if (digest := hash(repr(settings))) in self._recent:
            self._new = max(self._new - 1, 0)
            return True
        self._recent.append(digest)
        self._new = min(self._new + 1, _REMEMBERED)
        return self._new <= _MAX_NEW


_places: dict[tuple[int, type], _Place] = {}


class Prefix:
    """The steps that can be cached for one sample. A bystander is an entry of the sample that none of them names."""

    def __init__(self, compose: Any, data: Any, end: Any, lazy: Any) -> None:
        self.length, self.reads_several_at_once = 0, False
        self.paths: list[Any] = []
        self.ids: list[int] = []
        """Of the steps and their parts. A `MetaTensor`'s history names a step by its `id`, to invert it."""
        self._data, self._words, self._bystanders = data, set[str](), set[Any]()
        self._lazy = compose._lazy if lazy is None else lazy
        self.settings: list[Any] = [self._lazy, compose.map_items, compose.unpack_items]
        if type(data) is dict:
            if any(isinstance(value, MetaTensor) and value.has_pending_operations for value in data.values()):
                return
            self._bystanders.update(data)
            self.settings.append(self._describe(list(data)))
            self._words.clear()
        elif not isinstance(data, (str, os.PathLike)):
            return
        if compose.log_stats is False and (end is None or 0 <= end <= len(compose.transforms)):
            for step in compose.transforms[:end]:
                if not self._add(step):
                    break

    def without_bystanders(self, sample: Any) -> Any:
        """What to store, or `None` if a step has changed a bystander after all."""
        if not self._bystanders:
            return [sample]
        if type(sample) is not dict or any(
            sample[key] is not self._data[key] for key in self._bystanders & set(sample)
        ):
            return None
        return [{key: None if key in self._bystanders else value for key, value in sample.items()}]

    def with_bystanders(self, stored: Any) -> Any:
        (sample,) = stored
        for key in self._bystanders:
            if key in sample:
                sample[key] = self._data[key]
        return sample

    def _add(self, step: Any) -> bool:
        paths, ids = len(self.paths), len(self.ids)
        try:
            settings = self._describe_step(step)
            if not _places.setdefault((self.length, type(step)), _Place()).looks_fixed(settings):
                raise _CannotKey
            named = [key for key in self._data if self._is_named(key)] if self._bystanders else []
            entries = [(key, _entry(self._data[key])) for key in named]
        except _CannotKey:
            del self.paths[paths:], self.ids[ids:]
            return False
        self._bystanders.difference_update(named)
        self.settings.append((settings, entries))
        self.length += 1
        return True

    def _is_named(self, key: Any) -> bool:
        """A step with the key "image" also reads entries such as "image_meta_dict"."""
        if key not in self._bystanders:
            return False
        return not isinstance(key, str) or any(key == word or key.startswith(f"{word}_") for word in self._words)

    def _describe_step(self, step: Any) -> Any:
        if type(step) is Compose:
            if step.log_stats is not False or self._lazy is not False:
                raise _CannotKey
            return step.map_items, step.unpack_items, [self._describe_step(each) for each in step.transforms]
        if not isinstance(step, Transform):
            raise _CannotKey
        if isinstance(step, LazyTrait) and (step.lazy if self._lazy is None else self._lazy):
            raise _CannotKey
        if isinstance(step, LoadImaged):
            # The paths must be the sample's own, and not what an earlier step has made.
            if type(self._data) is not dict or any(not isinstance(key, str) or key in self._words for key in step.keys):
                raise _CannotKey
            for key in step.keys:
                self._add_paths(self._data.get(key, ()))
        elif isinstance(step, LoadImage):
            if type(self._data) is dict or self.ids:
                raise _CannotKey
            self._add_paths(self._data)
            self.settings.append(_entry(self._data))
        return self._describe(step)

    def _add_paths(self, value: Any) -> None:
        paths = value if type(value) in (list, tuple) else [value]
        self.reads_several_at_once |= len(paths) > 1 or any(map(os.path.isdir, paths))
        self.paths += paths

    def _describe(self, value: Any) -> Any:
        """Something whose `repr` shows all of a setting."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, str) and (kind is str or isinstance(value, enum.Enum)):
            self._words.add(str.__str__(value))
            return value if kind is str else (kind.__qualname__, value.value)  # type: ignore[attr-defined]
        if kind in (list, tuple):
            return kind(map(self._describe, value))
        if kind is dict:
            return {repr(self._describe(key)): self._describe(part) for key, part in value.items()}
        if isinstance(value, ImageReader) or kind.__name__ in _PURE:  # Not all of MONAI's steps are a `Transform`.
            return self._describe_object(value)
        if isinstance(value, np.dtype) or (kind is type and value.__module__ in ("numpy", "builtins")):
            return repr(value)
        if kind is torch.device:
            return str(value)
        if kind is FunctionType and _is_monais(value) and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
        if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
            return "tensor", _array(value.numpy())
        if kind is np.ndarray or isinstance(value, np.generic):
            return _array(value)
        raise _CannotKey

    def _describe_object(self, value: Any) -> Any:
        if id(value) in self.ids:
            return "again", self.ids.index(id(value))
        kind, is_reader = type(value), isinstance(value, ImageReader)
        is_pure = (is_reader or kind.__name__ in _PURE) and _is_monais(kind.read if is_reader else kind.__call__)
        on_cpu = str(getattr(value, "device", None)) in ("None", "cpu")
        if not (is_pure and on_cpu and kind.__module__.startswith("monai.")):
            raise _CannotKey
        self.ids.append(id(value))
        if separator := getattr(value, "sep", None):  # A key such as "info.scan.date" reaches into the entry "info".
            self._words.update(key.partition(separator)[0] for key in getattr(value, "keys", ()))
        settings = {name: self._describe(part) for name, part in list(vars(value).items()) if name not in _NOT_SETTINGS}
        threads = torch.get_num_threads() if kind.__name__ in _THREADED else None
        return kind.__name__, getattr(value, "tracing", None), threads, settings


def _is_monais(function: Any) -> bool:
    """By its globals, since a user's replacement may have copied the name of its module."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("monai.")


def _entry(value: Any) -> Any:
    """An entry of the sample that a step reads. It must hold no array or dict, which a step might change in place."""
    if type(value) in (list, tuple):
        return type(value)(map(_entry, value))
    if type(value) is str or type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return _array(value)
    raise _CannotKey


def _array(value: Any) -> Any:
    if value.dtype.kind not in "buifcU":
        raise _CannotKey
    return type(value).__name__, value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
