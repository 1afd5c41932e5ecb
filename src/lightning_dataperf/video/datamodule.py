"""DALIVideoDataModule."""

import functools
import logging
import math
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.base import ResumableDataModule, note_skipped
from lightning_dataperf.datamodule.resume import TrainingPlan
from lightning_dataperf.process import host
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import count, say
from lightning_dataperf.video.input import listing
from lightning_dataperf.video.input.catalogue import Catalogue
from lightning_dataperf.video.loading.batches import BatchDecoder, BatchPlan, VideoSettings
from lightning_dataperf.video.loading.memory import GpuMemory, HostMemory
from lightning_dataperf.video.loading.pipelines import Size
from lightning_dataperf.video.planning import clips
from lightning_dataperf.video.planning.clips import ClipRules, Clips
from lightning_dataperf.video.planning.loaders import VideoEvaluationLoader, VideoTrainingLoader

_MAX_THREADS, _MAX_THREADS_ON_GPU = 32, 8


@dataclass
class _VideoSplit(TrainingPlan):
    """One opened split: its videos, its clips, and its frame size if all have the same."""

    catalogue: Catalogue
    clips: Clips
    shape: Size | None

    def digests(self) -> dict[str, str]:
        rules = self.clips.rules
        settings = (rules.length, rules.step, rules.stride, rules.pad_mode, rules.per_row, rules.shuffled)
        return {"the training data": self.catalogue.digest(), "the clip settings": repr(settings)}

    def seek_hints(self, place: int) -> dict[str, Any]:
        return {"epoch": place // (self.clips.total + 1)}

    def seek(self, state: Mapping[str, Any], changed: bool) -> int:
        following = arguments.whole_number("the saved epoch", state.get("epoch", 0)) + 1
        return int(following * (self.clips.total + 1) if changed else state["place"])


class DALIVideoDataModule(ResumableDataModule):
    """Batches of video clips through DALI, from an index that makes every start after the first one quick.

    Example::

        data = DALIVideoDataModule("train.txt", "val.txt", sequence_length=16, batch_size=8, size=(224, 224))
        Trainer().fit(model, datamodule=data)

    A batch is a dict of `frames` (batch, time, height, width, channel; uint8), `label`, `frame_num` and `path`.

    Args:
        train_files: A DALI `file_list`, a folder of class folders, or a list of paths.
        val_files: The same. Each clip is scored once.
        test_files: As `val_files`.
        predict_files: As `val_files`.
        sequence_length: Frames in a clip.
        step: Frames from the start of one clip to the next. By default `sequence_length * stride`.
        stride: Frames from one frame of a clip to the next.
        batch_size: Clips in a batch, for each rank.
        size: Resize to `(height, width)`.
        transform: A function that applies DALI operators: frames in, frames out.
        clips_per_video: So many random clips from each row in an epoch; in evaluation, evenly spaced ones.
        pad_mode: "none" drops a clip that runs past its row. "constant", "edge", "reflect" or "symmetric" fills it.
        random_shuffle: Whether training shuffles all the clips anew in each epoch.
        file_list_frame_num: Whether a row's start and end are frames, not seconds.
        file_list_include_preceding_frame: Whether seconds round outwards, not inwards.
        on_error: For a bad file or row: "raise", or "skip", which reports each.
        device: Where to decode: "cpu", "gpu", or "auto" for where the Trainer runs.
        seed: By default the seed of `seed_everything`, else 0.
        cache_dir: Where the index goes. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`.
        num_threads: How many clips are decoded at once. By default this rank's share of the cores.
    """

    def __init__(
        self,
        train_files: Any = None,
        val_files: Any = None,
        test_files: Any = None,
        predict_files: Any = None,
        sequence_length: int = 16,
        step: int | None = None,
        stride: int = 1,
        batch_size: int = 8,
        size: Sequence[int] | None = None,
        transform: str | Callable[[Any], Any] | None = None,
        clips_per_video: int | None = None,
        pad_mode: str = "none",
        random_shuffle: bool = True,
        file_list_frame_num: bool = False,
        file_list_include_preceding_frame: bool = False,
        on_error: str = "raise",
        device: str = "auto",
        seed: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        num_threads: int | None = None,
    ) -> None:
        arguments.require_extra("DALIVideoDataModule", "nvidia.dali", "video-cuda12", "video-cuda13")
        arguments.require_extra("DALIVideoDataModule", "av", "video")
        given = {"train": train_files, "val": val_files, "test": test_files, "predict": predict_files}
        super().__init__("files", given, on_error, seed, cache_dir)
        length = arguments.whole_number("sequence_length", sequence_length, 1)
        stride = arguments.whole_number("stride", stride, 1)
        rules = ClipRules(
            length,
            length * stride if step in (None, -1) else arguments.whole_number("step", step, 1),
            stride,
            arguments.choice("pad_mode", pad_mode, list(clips.PAD_MODES)),
            arguments.optional_whole_number("clips_per_video", clips_per_video, 1),
            arguments.flag("file_list_frame_num", file_list_frame_num),
            arguments.flag("file_list_include_preceding_frame", file_list_include_preceding_frame),
            arguments.flag("random_shuffle", random_shuffle),
        )
        self._settings = VideoSettings(
            rules,
            arguments.whole_number("batch_size", batch_size, 1),
            _size(size),
            None if transform is None else arguments.function("transform", transform),
            self._skips,
        )
        self._device = arguments.choice("device", "gpu" if device == "cuda" else device, ("auto", "cpu", "gpu"))
        self._threads = arguments.optional_whole_number("num_threads", num_threads, 1)
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @property
    def batch_size(self) -> int:
        """A new value holds for the loaders that are made afterwards, as Lightning's `scale_batch_size` expects."""
        return self._settings.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._settings = replace(self._settings, batch_size=arguments.whole_number("batch_size", value, 1))

    def reader_meta(self, split: str = "train") -> dict[str, int]:
        """What DALI's `Pipeline.reader_meta` gives for a reader of these clips on this rank."""
        total = self._split(arguments.choice("split", split, list(self._given))).clips.total
        rank, world_size = self._ranks()
        sizes = {"epoch_size": total, "epoch_size_padded": total}
        return sizes | {"number_of_shards": world_size, "shard_id": rank, "pad_last_batch": 0, "stick_to_shard": 0}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    def _end_run(self) -> None:
        super()._end_run()
        for batches in list(self._passes):
            batches.close()

    def _open(self, split: str, given: Any) -> _VideoSplit:
        argument, (rank, world_size), rules = f"{split}_files", self._ranks(), self._settings.rules
        rows = listing.read(argument, given, listing.classes_in(self._given["train"]))
        if rows.in_frames not in (None, rules.in_frames):
            raise ValueError(
                f"The header of {rows.title} says that its ranges are in {'frames' if rows.in_frames else 'seconds'}. "
                f"Pass `file_list_frame_num={rows.in_frames}`, or fix the header."
            )
        if not rows.has_labels and split != "predict":
            self._warn(f"`{argument}` has no class folders, so every label is 0.")
        found = Catalogue(rows, rules, self._cache_root, progress=host.local_rank() == 0)
        if found.faults and not self._skips:
            heading = f'`{argument}` has {count(len(found.faults), "bad row")}. Fix them, or pass `on_error="skip"`:'
            raise ValueError("\n  ".join([heading, *found.fault_lines()]))
        self._skipped |= found.faults
        for line in found.fault_lines() if rank == 0 else ():
            say(f"skipped: {line}", level=logging.WARNING)
        opened = _VideoSplit(found, Clips(found.starts, found.ends, rules, split == "train"), self._shape(found))
        self._check_clips(argument, opened, world_size)
        summary = f"{count(opened.clips.total, 'clip')} from {count(len(found.files), 'row')}"
        self._show([f"{split}: {summary}; {count(found.probed, 'video')} probed here.", *rows.notes])
        left = clips.training_steps(opened.clips.total, self._settings.batch_size, world_size)[1]
        if split == "train" and left:
            self._warn(f"Each epoch leaves out its last {count(left, 'clip')}, so that all ranks take equal steps.")
        return opened

    def _shape(self, found: Catalogue) -> Size | None:
        if self._settings.size is not None or not len(found.files):
            return self._settings.size
        rows = np.unique(found.files, return_index=True)[1][::-1]
        sizes = {found.video(row).upright_size: row for row in rows.tolist()}
        if len(sizes) > 1 and self._settings.transform is None:
            each = [f"{found.name(row)} is {size[0]}×{size[1]}" for size, row in list(sizes.items())[:2]]
            raise ValueError(f"The videos differ in size: {', and '.join(each)}. Pass `size=(height, width)`.")
        return next(iter(sizes)) if len(sizes) == 1 else None

    def _check_clips(self, argument: str, opened: _VideoSplit, world_size: int) -> None:
        found, short, span = opened.catalogue, opened.clips.empty_rows, self._settings.rules.span
        advice = "Lower `sequence_length` or `stride`, or set `pad_mode`."
        if not opened.clips.total:
            why = f"no row has the {span} frames that one spans. {advice}"
            raise ValueError(f"`{argument}` gives no clips: {why if len(short) else 'it names no usable video.'}")
        if opened.clips.total < world_size:
            raise ValueError(
                f"`{argument}` has {count(opened.clips.total, 'clip')} for {world_size} ranks, and a rank with none "
                "would hang the others. Add videos, or use fewer devices."
            )
        if len(short):
            names = "; ".join(found.name(row) for row in short[:3])
            self._warn(
                f"`{argument}` has {count(len(short), 'row')} too short for a clip of {span} frames, "
                f"as in {names}. {advice}"
            )

    def _loader(self, split: str, opened: _VideoSplit) -> VideoTrainingLoader | VideoEvaluationLoader:
        load = functools.partial(self._load, opened, self._settings, self._cuda())
        source = opened.clips, self._settings.batch_size, self._ranks(), load
        if split != "train" or getattr(self.trainer, "overfit_batches", False):
            return VideoEvaluationLoader(*source, shuffle.key_for(self._position.seed, split))
        return VideoTrainingLoader(*source, self)

    def _cuda(self) -> cuda_api.Cuda | None:
        root = self.trainer.strategy.root_device if self.trainer is not None else None
        if self._device == "cpu" or (self._device == "auto" and root is not None and root.type != "cuda"):
            return None
        cuda = cuda_api.cuda(root if root is not None and root.type == "cuda" else None)
        if cuda is None and self._device == "gpu":
            raise ValueError('`device` asks for a GPU, but torch finds no CUDA device. Pass `device="cpu"` or "auto".')
        return cuda

    def _load(
        self,
        opened: _VideoSplit,
        settings: VideoSettings,
        cuda: cuda_api.Cuda | None,
        plans: Iterator[BatchPlan],
        key: int,
    ) -> Generator[dict[str, Any], None, None]:
        memory = HostMemory() if cuda is None else GpuMemory(cuda)
        limit = _MAX_THREADS if cuda is None else _MAX_THREADS_ON_GPU
        threads = self._threads or min(math.ceil(self._cores()), limit)
        decoder = BatchDecoder(opened.catalogue, settings, opened.shape, memory, threads, key)
        batches = decoder.load(plans, functools.partial(note_skipped, self._skipped, rank=self._ranks()[0]))
        self._passes.add(batches)
        return batches

    def _resumes_epoch_after(self, steps: int) -> bool:
        """Whether a resumed run finishes the epoch that stopped after `steps`. With no trainer, it does."""
        trainer = self.trainer
        if trainer is None or not lightning.is_fitting(trainer):
            return True
        if self._try_lightning(lightning.batches_into_epoch, "a resumed run may begin with a short epoch", True):
            return True
        if steps < trainer.num_training_batches:
            self._warn(
                f"The checkpoint is from the end of a run that stopped {count(steps, 'step')} into an epoch, and "
                "Lightning goes on with the next one. To finish that epoch, save with `every_n_train_steps`."
            )
        return False


def _size(size: Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise TypeError(f"`size` must be `(height, width)`; got {size!r}.")
    return arguments.whole_number("size", size[0], 1), arguments.whole_number("size", size[1], 1)
