"""Joining a split's rows with the index."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.util.log import count, printable
from lightning_dataperf.video.input import index
from lightning_dataperf.video.input.classes import Labels
from lightning_dataperf.video.input.listing import Listing
from lightning_dataperf.video.input.locate import locate
from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import BadVideo, probe
from lightning_dataperf.video.planning import clips
from lightning_dataperf.video.planning.clips import ClipRules

MAX_FAULTS_SHOWN = 1000
_MAX_OVERRUN_S = 1.0


class Catalogue:
    """A split's videos, its valid rows, and the fault of each other row.

    `paths` and `videos` have an entry for each file; the arrays, for each valid row.
    """

    def __init__(
        self, listing: Listing, labels: Labels, rules: ClipRules | None, cache_root: Path, progress: bool
    ) -> None:
        """Find and probe the videos, and turn each range into frames. With no `rules`, ranges are ignored."""
        located = locate(list(listing.names), listing.base)
        self._listing, self.paths = listing, [path for path, _ in located]
        self._stamps = {path: stamp for path, stamp in located if not isinstance(stamp, str)}
        indexed, self.probed = index.lookup(self._stamps, cache_root, progress)
        self.videos = [Video(fault=stamp) if isinstance(stamp, str) else indexed[path] for path, stamp in located]

        table = np.frombuffer(listing.numbers).reshape(-1, 5)
        files, written, lines = table[:, :3].T.astype(np.int64, order="C")
        frames = np.array([video.frames for video in self.videos], np.int64)[files]
        near = np.abs(written - frames)[frames > 0] <= 1
        self.labels_are_frame_counts = bool(listing.has_ranges and not listing.label_texts and len(near) and near.all())
        """As when rows of `path frames label` are read as `path label start`."""
        ranges = table[:, 3:] * (frames > 0)[:, None]
        starts, ends, valid = np.zeros_like(frames), frames, frames > 0
        overrun = np.zeros_like(valid)
        if rules is not None and ranges.any():
            places = _places(ranges, files, frames, self.videos, rules)
            starts, ends = rules.rounded(places[:, 0], places[:, 1])
            overrun = valid & (ends > frames) & (starts < frames)
            overrun[overrun] = _are_just_past(ends[overrun], [self.videos[file] for file in files[overrun].tolist()])
            ends = np.where(overrun, frames, ends)
            valid &= (starts >= 0) & (starts <= frames) & (ends <= frames) & (places[:, 0] <= places[:, 1])
        self.files, self._lines = files[valid], lines[valid]
        self._classes, self._labels = labels, labels.of_rows(written[valid])
        self.shortened = np.flatnonzero(overrun[valid])
        """The rows whose end was just past their video's."""
        unparsed = sorted([line for line, _, _ in listing.faults if listing.numbered] + listing.other_splits)
        self.places_in_list = np.flatnonzero(valid) + np.searchsorted(unparsed, self._lines)
        """Bad rows and other splits' count too, so that these index the user's own table."""
        self.starts, self.ends = starts[valid], ends[valid]

        faults = list(listing.faults)
        for row in np.flatnonzero(~valid).tolist():
            video = self.videos[files[row]]
            fault = video.fault or _range_fault(ranges[row], video, bool(rules and rules.in_frames))
            faults.append((int(lines[row]), self.paths[files[row]], fault))
        self.faults = {listing.where(line) + name: fault for line, name, fault in sorted(faults)}

    def name(self, row: int) -> str:
        return self._listing.where(self._lines[row]) + self.path(row)

    def path(self, row: int) -> str:
        return self.paths[int(self.files[row])]

    def video(self, row: int) -> Video:
        return self.videos[int(self.files[row])]

    def labels_of(self, rows: np.ndarray) -> np.ndarray:
        return self._classes.for_batch(self._labels[rows])

    def rates(self) -> np.ndarray:
        """Frames a second in each row's video, or 0 where that varies."""
        return np.asarray(np.array([video.rate for video in self.videos])[self.files], np.float64)

    def times_s(self, row: int) -> np.ndarray:
        """When each frame of the row's video is shown, and then when the last one ends."""
        return _times_s(self.video(row))

    @contextlib.contextmanager
    def open(self, row: int) -> Iterator[tuple[BinaryIO, Video]]:
        """Open a row's video. If its stamp has changed, it is probed again and must have the same frames."""
        path, video = self.path(row), self.video(row)
        with open(path, "rb", buffering=0) as file:
            if (stamp := indexes.stamp(os.fstat(file.fileno()))) != self._stamps[path]:
                if probe(path).video != video:
                    raise BadVideo("has changed since set-up")
                self._stamps[path] = stamp
            yield file, video

    def digest(self) -> str:
        """A hash of the rows. It takes file names without their folders, so the videos may move."""
        digest = xxh3_64(os.fsencode("\0".join(path.rpartition(os.sep)[2] for path in self.paths)))
        for column in (self.files, self._labels, self.starts, self.ends):
            digest.update(column.astype("<i8").data)
        digest.update(self._classes.digest())
        return digest.hexdigest()

    def fault_lines(self) -> list[str]:
        lines = [printable(f"{name} {fault}.") for name, fault in list(self.faults.items())[:MAX_FAULTS_SHOWN]]
        return lines + [f"And {len(self.faults) - len(lines):,} more."] * (len(self.faults) > len(lines))


def _places(
    ranges: np.ndarray, files: np.ndarray, frames: np.ndarray, videos: list[Video], rules: ClipRules
) -> np.ndarray:
    rates = np.ones(len(files)) if rules.in_frames else np.array([video.rate for video in videos])[files]
    places = clips.at_constant_rate(ranges, frames, rates)
    varying = np.flatnonzero((rates == 0) & ranges.any(axis=1))
    varying = varying[np.argsort(files[varying], kind="stable")]
    for rows in np.split(varying, np.flatnonzero(np.diff(files[varying])) + 1) if len(varying) else ():
        places[rows] = clips.at_times(ranges[rows], _times_s(videos[files[rows[0]]]))
    return places


def _are_just_past(ends: np.ndarray, videos: list[Video]) -> np.ndarray:
    """People round a video's length up. An end that is further out is a mistake, such as frames read as seconds."""
    frames = np.array([video.frames for video in videos])
    rates = np.array([video.rate or video.frames / _times_s(video)[-1] for video in videos])
    near: np.ndarray = ends - frames <= np.maximum(np.minimum(rates * _MAX_OVERRUN_S, frames / 2), 1)
    return near


def _times_s(video: Video) -> np.ndarray:
    tick_s, times, _ = video.timeline()
    seconds: np.ndarray = (times - times[0]) * tick_s
    return seconds


def _range_fault(asked: np.ndarray, video: Video, in_frames: bool) -> str:
    hint = "" if in_frames or asked[0] > asked[1] > 0 else ". If these are frames, pass `file_list_frame_num=True`"
    return (
        f"has {count(video.frames, 'frame')} ({_times_s(video)[-1]:.6g} s), so no range from {asked[0]:.10g} to "
        f"{asked[1]:.10g}{'' if in_frames else ' s'}{hint}"
    )
