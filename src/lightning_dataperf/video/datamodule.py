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
from lightning_dataperf.util.log import count, listing, say
from lightning_dataperf.video.input import classes
from lightning_dataperf.video.input.catalogue import Catalogue
from lightning_dataperf.video.input.columns import ListFormat
from lightning_dataperf.video.input.listing import Listing
from lightning_dataperf.video.input.splits import SplitListings
from lightning_dataperf.video.loading.batches import BatchDecoder, BatchPlan, VideoSettings
from lightning_dataperf.video.loading.memory import GpuMemory, HostMemory
from lightning_dataperf.video.loading.pipelines import Size, dali_fault
from lightning_dataperf.video.loading.transforms import Transform
from lightning_dataperf.video.planning import clips
from lightning_dataperf.video.planning.clips import ClipRules, Clips
from lightning_dataperf.video.planning.loaders import VideoEvaluationLoader, VideoTrainingLoader
from lightning_dataperf.video.planning.sampling import SampledClips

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
        timed = (rules.sampling, rules.fps, self.clips.total) if rules.sampled else ()  # The total goes by the rates.
        return {"the training data": self.catalogue.digest(), "the clip settings": repr((*settings, *timed))}

    def seek_hints(self, place: int) -> dict[str, Any]:
        return {"epoch": place // (self.clips.total + 1)}

    def seek(self, state: Mapping[str, Any], changed: bool) -> int:
        following = arguments.whole_number("the saved epoch", state.get("epoch", 0)) + 1
        return int(following * (self.clips.total + 1) if changed else state["place"])


class DALIVideoDataModule(ResumableDataModule):
    """Batches of video clips, from an index that makes every start after the first one quick.

    Example::

        data = DALIVideoDataModule("train.txt", "val.txt", sequence_length=16, batch_size=8, size=(224, 224))
        Trainer().fit(model, datamodule=data)

    A batch is a dict of `frames` (batch, time, height, width, channel; uint8), `label`, `frame_num` and `path`.
    With `fps` or `sampling` it also has `frame_nums` and `timestamps` (batch, time; -1 and NaN for black padding),
    `row` (in your list, from 0) and `view` (which of that row's clips it is).

    Args:
        train_files: A DALI `file_list`, a folder of class folders, or a list of paths.
        val_files: The same. Each clip is scored once.
        test_files: As `val_files`.
        predict_files: As `val_files`.
        sequence_length: Frames in a clip.
        step: Frames from the start of one clip to the next. By default `sequence_length * stride`.
        stride: Frames from one frame of a clip to the next.
        batch_size: Clips in a batch, for each rank.
        size: Resize to `(height, width)`, before any transform and much faster than one.
        transform: A function that applies DALI operators (frames in, frames out), or its dotted path.
        clips_per_video: So many random clips from each row in an epoch; in evaluation, evenly spaced ones.
            A short row repeats clips to reach it, except when evaluating a grid with no `fps`.
        pad_mode: "none" drops a clip that runs past its row. "constant", "edge", "reflect" or "symmetric" fills it,
            as do DALI's "repeat", "reflect_101" and "reflect_1001".
        random_shuffle: Whether training shuffles all the clips anew in each epoch.
        file_list_frame_num: Whether a row's start and end are frames, not seconds.
        file_list_include_preceding_frame: Whether seconds round outwards, not inwards.
        on_error: For a bad file or row: "raise", or "skip", which reports each.
        device: Where to decode: "cpu", "gpu", or "auto" for where the Trainer runs.
        seed: By default the seed of `seed_everything`, else 0.
        cache_dir: Where the index goes. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`.
        num_threads: How many clips are decoded at once. By default this rank's share of the cores.
        eval_transform: In place of `transform` for validation, test and prediction. `None` means no transform.
        sampling: "grid" starts a clip every `step` frames. With "random" a clip starts anywhere. With "uniform" it has
            one frame from each of `sequence_length` equal parts of its row. In evaluation, view `v` of `N` then takes
            the frame `(v + 0.5) / N` through each part.
        fps: In place of `stride`: frame `k` is the one on screen `k / fps` seconds into the clip. Frames are evenly
            spaced if this divides the video's exact rate, as `30000 / 1001 / 4` may.
        columns: A name for each column of a file list, as in "path labels", or a dict such as `{"label": "verb"}` that
            gives some headings. The roles are path, label, labels, start, end, duration and split. Those that you do
            not name are still found by their headings, unless you give them `None` or call their column `_`.
        path_pattern: Makes each path from a file list's columns, as in "{label}/{youtube_id}.mp4". If it uses a
            time column, the file counts as already cut.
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
        eval_transform: str | Callable[[Any], Any] | None = "same",
        sampling: str = "grid",
        fps: float | None = None,
        columns: str | Sequence[str] | Mapping[str, str | None] | None = None,
        path_pattern: str | None = None,
    ) -> None:
        arguments.require_extra("DALIVideoDataModule", "av", "video", "video-cuda13")
        given = {"train": train_files, "val": val_files, "test": test_files, "predict": predict_files}
        super().__init__("files", given, on_error, seed, cache_dir)
        length = arguments.whole_number("sequence_length", sequence_length, 1)
        stride = arguments.whole_number("stride", stride, 1)
        step = None if step in (None, -1) else arguments.whole_number("step", step, 1)
        sampling = arguments.choice("sampling", sampling, ("grid", "random", "uniform"))
        fps = None if fps is None else arguments.number("fps", fps, above_zero=True)
        _check_spacing(sampling, fps, stride, step)
        rules = ClipRules(
            length,
            length * stride if step is None and fps is None else step,
            stride,
            arguments.choice("pad_mode", pad_mode, list(clips.PAD_MODES)),
            arguments.optional_whole_number("clips_per_video", clips_per_video, 1),
            arguments.flag("file_list_frame_num", file_list_frame_num),
            arguments.flag("file_list_include_preceding_frame", file_list_include_preceding_frame),
            arguments.flag("random_shuffle", random_shuffle),
            sampling,
            fps,
        )
        self._settings = VideoSettings(
            rules,
            arguments.whole_number("batch_size", batch_size, 1),
            _size(size),
            _transform("transform", transform),
            self._skips,
        )
        is_shared = eval_transform == "same"
        self._eval_transform = self._settings.transform if is_shared else _transform("eval_transform", eval_transform)
        self._unchecked_transform = self._settings.transform if is_shared else None
        """One that serves evaluation by default, until it has been searched for random operators."""
        self._listings = SplitListings(given, ListFormat.checked(columns, path_pattern))
        self._device = arguments.choice("device", "gpu" if device == "cuda" else device, ("auto", "cpu", "gpu"))
        self._threads = arguments.optional_whole_number("num_threads", num_threads, 1)
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._dali_fault = dali_fault()
        needs = [f"`{each.argument}`" for each in (self._settings.transform, self._eval_transform) if each]
        if self._dali_fault and (needs := needs + ['`device="gpu"`'] * (self._device == "gpu")):
            raise ModuleNotFoundError(
                f"{needs[0]} needs DALI, and {self._dali_fault}. In your clone of lightning-dataperf, run: "
                "pip install '.[video-cuda12]' or pip install '.[video-cuda13]'",
                name="nvidia.dali",
            )

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, or `None` if labels are numbers. No video is opened to find them."""
        return self._listings.classes()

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
        try:
            return self._open_listing(split)
        except BaseException:
            self._listings.forget()
            raise

    def _open_listing(self, split: str) -> _VideoSplit:
        argument, (rank, world_size), rules = f"{split}_files", self._ranks(), self._settings.rules
        if self._dali_fault and not self._opened:
            self._show([f"{self._dali_fault}, so PyAV decodes the videos, on the CPU."])
        rows = self._listings.listing(split)
        self._check_rows(split, rows)
        found = Catalogue(rows, self._listings.labels(split), rules, self._cache_root, host.local_rank() == 0)
        if found.labels_are_frame_counts:
            self._warn(f'Each label in `{argument}` is its video\'s frame count. Pass `columns="path frames label"`.')
        if found.faults and not self._skips:
            heading = f'`{argument}` has {count(len(found.faults), "bad row")}. Fix them, or pass `on_error="skip"`:'
            raise ValueError("\n  ".join([heading, *found.fault_lines()]))
        self._skipped |= found.faults
        for line in found.fault_lines() if rank == 0 else ():
            say(f"skipped: {line}", level=logging.WARNING)
        training = split == "train"
        cut = (
            SampledClips(found, rules, training) if rules.sampled else Clips(found.starts, found.ends, rules, training)
        )
        opened = _VideoSplit(found, cut, self._shape(found, self._settings_for(split)))
        self._check_clips(argument, opened, world_size)
        summary = f"{count(opened.clips.total, 'clip')} from {count(len(found.files), 'row')}"
        self._show([f"{split}: {summary}; {count(found.probed, 'video')} probed here.", *self._notes(rows, found)])
        left = clips.training_steps(opened.clips.total, self._settings.batch_size, world_size)[1]
        if training and left:
            self._warn(f"Each epoch leaves out its last {count(left, 'clip')}, so that all ranks take equal steps.")
        return opened

    def _check_rows(self, split: str, rows: Listing) -> None:
        if rows.in_frames not in (None, self._settings.rules.in_frames):
            raise ValueError(
                f"{rows.title} gives its ranges in {'frames' if rows.in_frames else 'seconds'}. "
                f"Pass `file_list_frame_num={rows.in_frames}`, or fix the list."
            )
        if not rows.has_labels and split != "predict":
            lack = "labels" if rows.numbered else "class folders"
            fix = " If a column holds them, name it in `columns`." if rows.columns else ""
            self._warn(f"`{split}_files` has no {lack}, so every label is 0.{fix}")
        if split != "predict" and self._listings.lacks_labels(split):
            self._warn(f"`{split}_files` holds only paths, so their positions are the labels. Give `(path, label)`.")
        if rows.columns and (alike := classes.alike(classes.names_in(rows) or ())):
            self._warn(f"`{split}_files` has {listing(alike)} as separate classes. If they are not, spell them alike.")

    def _notes(self, rows: Listing, found: Catalogue) -> list[str]:
        notes = list(rows.notes)
        if rows.columns:
            unit = f"; ranges in {'frames' if self._settings.rules.in_frames else 'seconds'}" * rows.has_ranges
            notes.append(f"Read the columns as {rows.columns}{unit}. `columns` can name them otherwise.")
        if len(cut := found.shortened):
            rows_cut = f"{count(len(cut), 'row')} whose end is just past it"
            notes.append(f"Used the video's end for {rows_cut}, as in {found.name(cut[0])}.")
        return notes

    def _settings_for(self, split: str) -> VideoSettings:
        return self._settings if split == "train" else replace(self._settings, transform=self._eval_transform)

    def _shape(self, found: Catalogue, settings: VideoSettings) -> Size | None:
        if settings.size is not None or not len(found.files):
            return settings.size
        if len({(video.height, video.width, video.turn) for video in found.videos}) == 1:
            return found.video(0).upright_size
        rows = np.unique(found.files, return_index=True)[1][::-1]
        sizes = {found.video(row).upright_size: row for row in rows.tolist()}
        if len(sizes) > 1 and settings.transform is None:
            each = [f"{found.name(row)} is {size[0]}×{size[1]}" for size, row in list(sizes.items())[:2]]
            raise ValueError(f"The videos differ in size: {', and '.join(each)}. Pass `size=(height, width)`.")
        return next(iter(sizes)) if len(sizes) == 1 else None

    def _check_clips(self, argument: str, opened: _VideoSplit, world_size: int) -> None:
        found, short, rules = opened.catalogue, opened.clips.empty_rows, self._settings.rules
        span, advice = f"{rules.span} frames", "Lower `sequence_length` or `stride`, or set `pad_mode`."
        if rules.fps is not None:
            span = f"{(rules.length - 1) / rules.fps:.3g} s"
            advice = "Lower `sequence_length`, raise `fps`, or set `pad_mode`."
        elif rules.sampling == "uniform":
            span, advice = "1 frame", "Widen the range."
        if not opened.clips.total:
            why = f"no row has the {span} that one spans. {advice}"
            raise ValueError(f"`{argument}` gives no clips: {why if len(short) else 'it names no usable video.'}")
        if opened.clips.total < world_size:
            raise ValueError(
                f"`{argument}` has {count(opened.clips.total, 'clip')} for {world_size} ranks, and a rank with none "
                "would hang the others. Add videos, or use fewer devices."
            )
        if len(short):
            names = "; ".join(found.name(row) for row in short[:3])
            self._warn(
                f"`{argument}` has {count(len(short), 'row')} too short for a clip of {span}, as in {names}. {advice}"
            )

    def _loader(self, split: str, opened: _VideoSplit) -> VideoTrainingLoader | VideoEvaluationLoader:
        cuda = self._cuda()
        if split != "train":
            self._warn_of_random_evaluation(None if cuda is None else cuda.device.index)
        load = functools.partial(self._load, opened, self._settings_for(split), cuda)
        source = opened.clips, self._settings.batch_size, self._ranks(), load
        if split != "train" or getattr(self.trainer, "overfit_batches", False):
            return VideoEvaluationLoader(*source, shuffle.key_for(self._position.seed, split))
        return VideoTrainingLoader(*source, self)

    def _warn_of_random_evaluation(self, gpu: int | None) -> None:
        transform, self._unchecked_transform = self._unchecked_transform, None
        if transform is not None and (names := transform.random_operators(self._settings.batch_size, gpu)):
            self._warn(
                f"`transform` has random operators ({', '.join(names)}), and they also change the clips that are "
                "evaluated. Pass an `eval_transform`, or `eval_transform=None`."
            )

    def _cuda(self) -> cuda_api.Cuda | None:
        root = self.trainer.strategy.root_device if self.trainer is not None else None
        if (
            self._dali_fault
            or self._device == "cpu"
            or (self._device == "auto" and root is not None and root.type != "cuda")
        ):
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


def _check_spacing(sampling: str, fps: float | None, stride: int, step: int | None) -> None:
    if fps is not None and stride != 1:
        raise ValueError("`fps` and `stride` both space a clip's frames. Pass one of them.")
    if sampling == "uniform" and (fps is not None or stride != 1 or step is not None):
        raise ValueError('`sampling="uniform"` spreads a clip over its row. Leave out `fps`, `stride` and `step`.')


def _transform(argument: str, given: Any) -> Transform | None:
    return None if given is None else Transform(argument, arguments.function(argument, given))


def _size(size: Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise TypeError(f"`size` must be `(height, width)`; got {size!r}.")
    return arguments.whole_number("size", size[0], 1), arguments.whole_number("size", size[1], 1)
