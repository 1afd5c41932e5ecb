import collections
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn

from lightning_dataperf.process import host
from lightning_dataperf.video.planning import clips as arithmetic
from lightning_dataperf.video.planning.clips import ClipRules, Clips
from tests.video.support import clips, file_list, module, plain, videos, write

small = st.integers(1, 9)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 60)), min_size=1), small, small, small, st.booleans())
def test_clips_are_those_that_a_loop_over_the_rows_finds(rows, length, step, stride, padded):
    starts, frames = np.array(rows).T
    rules = ClipRules(length, step, stride, "edge" if padded else "none")
    found = Clips(starts, starts + frames, rules, training=True)
    expected = [
        (row, first)
        for row, (start, size) in enumerate(rows)
        for first in range(start, start + size, step)
        if padded or first + (length - 1) * stride < start + size
    ]
    in_order, shuffled = (found.at(np.arange(found.total), 7, each) for each in (False, True))
    assert in_order == sorted(shuffled) and [(clip.row, clip.frames[0]) for clip in in_order] == expected


@given(st.integers(1, 300), small, small)
def test_ranks_take_equal_steps_over_disjoint_clips_and_leave_out_the_least(total, batch_size, world_size):
    done, batches = 0, []
    for step in arithmetic.step_ranges(0, total, batch_size, world_size):
        batches += [arithmetic.shard(step, rank, world_size) for rank in range(world_size)]
        done = step.stop
    assert arithmetic.training_steps(total, batch_size, world_size) == (len(batches) // world_size, total - done)
    assert all(1 <= len(batch) <= batch_size for batch in batches) and sum(map(list, batches), []) == list(range(done))
    assert done == total or (total - done < world_size and (batch_size == 1 or total < world_size))


def test_a_trillion_clips_are_shuffled_with_no_memory():
    found = Clips(np.zeros(1000, np.int64), np.full(1000, 10**9), ClipRules(1, 1), training=True)
    rows, firsts = np.array([(clip.row, *clip.frames) for clip in found.at(range(2000), 1, shuffled=True)]).T
    assert found.total == 10**12 and len(set(rows)) > 800 and firsts.max() > 0.99e9


def dalis_reader(rows, shards=1, **options):
    pipeline = Pipeline(1, 1, None)
    with pipeline:
        form = {"file_list_format": "frames", "file_list_include_end": False, "enable_frame_num": "scalar"}
        reader = fn.experimental.readers.video(file_list=rows, name="reader", num_shards=shards, **form, **options)
        pipeline.set_outputs(*reader)
    meta = pipeline.reader_meta("reader")
    return meta, [[np.array(each[0]) for each in pipeline.run()] for _ in range(meta["epoch_size"])]


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_length": 5, "step": 1},
        {"sequence_length": 4},
        {"sequence_length": 3, "step": 7},
        *({"sequence_length": 6, "pad_mode": mode} for mode in ("constant", "edge", "reflect_1001", "reflect_101")),
    ],
    ids=str,
)
def test_the_same_clips_labels_frames_and_meta_as_dalis_reader(options):
    first, second = videos(30, 22)
    end = 22 if "pad_mode" in options else 20  # Past a row's end, DALI's reader goes on into the file.
    rows = file_list([(first, 3, 2, 30), (second, 0, 0, end), (first, 7, -10, 30)])
    meta, expected = dalis_reader(rows, **options)
    data = module(rows, batch_size=1, random_shuffle=False, file_list_frame_num=True, **options)
    assert data.reader_meta("train") == meta
    for batch, (frames, label, frame_num) in zip(data.train_dataloader(), expected, strict=True):
        assert (batch["label"].item(), batch["frame_num"].item()) == (label.item(), frame_num.item())
        assert np.array_equal(batch["frames"][0], frames)


def test_meta_for_several_shards(monkeypatch):
    monkeypatch.setattr(host, "rank_and_world_size", lambda: (0, 2))
    rows = file_list([(videos(21)[0], 0, 0, 21)])
    assert (
        module(rows, file_list_frame_num=True).reader_meta("train")
        == dalis_reader(rows, shards=2, sequence_length=4)[0]
    )


def test_a_list_that_was_written_for_dali_works_as_it_stands():
    first, second = videos(30, 22)
    rows = file_list([(first, 0, 0, 10), (second, 1, 5, 12)])
    flags = {"file_list_frame_num": True, "file_list_include_preceding_frame": True}
    loader = module(rows, sequence_length=5, step=1, random_shuffle=True, **flags).train_dataloader()
    one, two = (sum(clips(loader), []) for _ in range(2))
    assert one != two and sorted(one) == sorted(two) == [f"v0.mp4:{k}" for k in range(6)] + [
        f"v1.mp4:{k}" for k in (5, 6, 7)
    ]


def frames_in(path, start, end, **options):
    data = module([(path, 0, start, end)], sequence_length=1, random_shuffle=False, batch_size=99, **options)
    firsts = next(iter(data.train_dataloader()))["frame_num"].tolist()
    return firsts[0], firsts[-1] + 1


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
@pytest.mark.parametrize(
    ("start", "end", "inwards", "outwards"),
    [
        (0.1, 0.7, (3, 21), (3, 21)),
        (0.11, 0.69, (4, 20), (3, 21)),
        (0.5, 0, (15, 40), (15, 40)),
        (-0.51, -0.11, (25, 36), (24, 37)),
    ],
)
def test_ranges_in_seconds(name, start, end, inwards, outwards):
    path = write(name, rate=30)
    assert frames_in(path, start, end) == inwards
    assert frames_in(path, start, end, file_list_include_preceding_frame=True) == outwards


def test_seconds_follow_the_timestamps_where_the_rate_varies_or_is_a_fraction():
    path = write("a.mp4", 20, "libx264", times=[*range(10), *range(10, 50, 4)])
    assert frames_in(path, 0.2, 1.04) == (5, 14) and frames_in(path, 0.41, 1.0) == (11, 13)
    assert frames_in(path, 0.41, 1.0, file_list_include_preceding_frame=True) == (10, 14)
    assert frames_in(write("b.mkv", rate=Fraction(30000, 1001)), 0.1001, 1.001) == (3, 30)


def test_fractions_of_frames_round_inwards_whatever_the_flag():
    flags = {"file_list_frame_num": True, "file_list_include_preceding_frame": True}
    assert frames_in(videos(30)[0], 2.5, 9.5, **flags) == (3, 9)


def test_padding_stays_inside_the_row():
    (path,) = videos(30)
    data = module([(path, 0, 3, 8)], stride=2, pad_mode="reflect", file_list_frame_num=True)
    assert np.array_equal(next(iter(data.train_dataloader()))["frames"][0], plain(path)[[3, 5, 7, 5]])


def test_clips_per_video_are_new_each_epoch_and_evenly_spaced_in_evaluation():
    paths = videos(60, 60, 5)
    data = module(paths, paths, step=1, clips_per_video=3)
    one, two = (sum(clips(data.train_dataloader()), []) for _ in range(2))
    assert set(one) != set(two) and len(set(one)) == 8 and data.reader_meta("train")["epoch_size"] == 9
    assert set(collections.Counter(name[:2] for name in one).values()) == {3}
    assert sum(clips(data.val_dataloader()), [])[3:] == ["v1.mp4:9", "v1.mp4:28", "v1.mp4:47", "v2.mp4:0", "v2.mp4:1"]


def test_one_seed_gives_one_order_whatever_the_threads():
    paths = videos(60, 45)
    first = next(iter(module(paths, seed=1).train_dataloader()))
    assert list(first) == ["frames", "label", "frame_num", "path"] and first["label"].dtype == torch.int64
    orders = [
        clips(module(paths, seed=seed, num_threads=threads).train_dataloader())
        for seed, threads in ((1, 1), (1, 5), (2, 1))
    ]
    assert orders[0] == orders[1] != orders[2]
