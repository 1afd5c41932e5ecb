"""`fps`, `sampling` and `eval_transform`."""

import collections
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from nvidia.dali import fn

from lightning_dataperf.video.loading import pyav
from lightning_dataperf.video.planning.clips import ClipRules
from lightning_dataperf.video.planning.sampling import SampledClips
from tests.video.support import clips, file_list, fit, module, plain, videos, write

RATES = st.sampled_from([Fraction(25), Fraction(30000, 1001), Fraction(12), Fraction(60)])
FPS = st.sampled_from([Fraction(1), Fraction(15, 2), Fraction(10), Fraction(25), Fraction(48)])


@st.composite
def timed_rows(draw):
    """One row, and the exact time of each frame of its video and of the end."""
    rate, steady = draw(RATES), draw(st.booleans())
    gaps = draw(st.lists(st.just(1) if steady else st.integers(1, 9), min_size=1, max_size=60))
    times = [sum(gaps[:number]) / rate for number in range(len(gaps) + 1)]
    start = draw(st.integers(0, len(gaps) - 1))
    end = draw(st.integers(start + 1, len(gaps)))
    rows = SimpleNamespace(starts=np.array([start]), ends=np.array([end]), times=times, start=start, end=end)
    rows.rates, rows.times_s = lambda: np.array([float(rate) * steady]), lambda row: np.array(times, float)
    return rows


def on_screen(rows, time):
    return max(number for number, shown in enumerate(rows.times) if shown <= time)


def every(rows, rules, training):
    found = SampledClips(rows, rules, training)
    return [clip.frames for clip in found.at(range(found.total), 7)] if found.total else []


@given(timed_rows(), st.integers(1, 6), FPS, st.sampled_from(["grid", "random"]), st.booleans())
def test_frame_k_is_the_one_on_screen_k_over_fps_later(rows, length, fps, sampling, training):
    def clip(first):
        return [on_screen(rows, rows.times[first] + k / fps) for k in range(length)]

    whole = [first for first in range(rows.start, rows.end) if clip(first)[-1] < rows.end]
    rules = {"sampling": sampling, "fps": float(fps)}
    assert sorted(every(rows, ClipRules(length, 1, **rules), training)) == list(map(clip, whole))
    due = [rows.times[rows.start] + number * length / fps for number in range(math.ceil(rows.times[-1] * fps) + 1)]
    grid = sorted({on_screen(rows, time) for time in due} & set(whole))
    found = every(rows, ClipRules(length, None, **rules), training)
    assert found == [clip(frames[0]) for frames in found] and {frames[0] for frames in found} <= set(whole)
    assert len(found) == len(grid) and (sampling == "random" or [frames[0] for frames in found] == grid)


@given(timed_rows(), st.integers(1, 9))
def test_uniform_takes_a_frame_from_each_equal_part(rows, length):
    begin, part = rows.times[rows.start], (rows.times[rows.end] - rows.times[rows.start]) / length
    rules = ClipRules(length, length, sampling="uniform")
    assert every(rows, rules, False) == [
        [on_screen(rows, begin + part * Fraction(2 * k + 1, 2)) for k in range(length)]
    ]
    for k, frame in enumerate(every(rows, rules, True)[0]):
        assert rows.times[frame] < begin + (k + 1) * part and rows.times[frame + 1] > begin + k * part


@given(
    timed_rows(), st.integers(1, 12), st.sampled_from([("uniform", None), ("random", None), ("random", 5), ("grid", 5)])
)
def test_evaluation_has_exactly_so_many_views_inside_the_row(rows, views, how):
    found = every(rows, ClipRules(4, None if how[1] else 4, 1, "edge", views, sampling=how[0], fps=how[1]), False)
    assert len(found) == views and found == sorted(found) and np.shape(found) == (views, 4)
    assert rows.start <= np.min(found) and np.max(found) < rows.end


@pytest.mark.parametrize(
    "options", [{"fps": 10}, {"sampling": "uniform", "clips_per_video": 3}, {"sampling": "random"}], ids=str
)
@pytest.mark.parametrize(
    "times", [list(range(40)), [number + number // 3 * 2 for number in range(40)]], ids=["steady", "varying"]
)
def test_a_batch_says_which_frames_it_holds(options, times):
    path = write("a.mp4", codec="libx264", times=times)
    expected, data = plain(path), module(*[[(path, 0, 0.2), (path, 1)]] * 2, **options)
    for batch in [*data.train_dataloader(), *data.val_dataloader()]:
        numbers = batch["frame_nums"]
        assert np.array_equal(batch["frames"], expected[numbers]) and torch.equal(batch["frame_num"], numbers[:, 0])
        assert batch["timestamps"].numpy() == pytest.approx(np.array(times)[numbers] / 25)
        assert torch.equal(batch["row"], batch["label"]) and batch["view"].shape == batch["row"].shape


def test_matroska_s_rounded_timestamps_do_not_move_frames():
    (batch,) = module(None, [write("a.mkv", rate=30)], fps=15, sequence_length=10).val_dataloader()
    assert batch["frame_nums"].flatten().tolist() == list(range(0, 40, 2))


def test_random_clips_of_a_short_video_start_anywhere_and_views_span_it():
    data = module(*[videos(7)] * 2, sampling="random")
    loader = data.train_dataloader()
    assert {clips(loader)[0][0] for _ in range(30)} == {f"v0.mp4:{first}" for first in range(4)}
    assert clips(module(None, videos(30), sampling="random", clips_per_video=1).val_dataloader()) == [["v0.mp4:13"]]
    (batch,) = module(None, videos(30), sampling="random", clips_per_video=3).val_dataloader()
    assert batch["frame_num"].tolist() == [0, 13, 26]


def test_row_counts_the_list_s_rows_whatever_is_skipped():
    short, long = videos(5, 40)
    rows = file_list([["path label"], [short, 0], ["gone.mp4", 0], ["# note"], [long, "x"], [long, 1]])
    batches = list(module(None, rows, sampling="random", clips_per_video=10, on_error="skip").val_dataloader())
    found = [pair for batch in batches for pair in zip(batch["row"].tolist(), batch["view"].tolist(), strict=True)]
    assert found == [(row, view) for row in (0, 3) for view in range(10)]


def test_padding_at_a_frame_rate_and_a_row_that_is_too_short():
    (batch,) = module(videos(8), fps=5, pad_mode="constant").train_dataloader()
    assert batch["frame_nums"].tolist() == [[0, 5, -1, -1]] and not batch["frames"][0, 2:].any()
    assert batch["timestamps"].isnan().tolist() == [[False, False, True, True]]
    with pytest.raises(ValueError, match=r"no row has the 0\.6 s .* raise `fps`"):
        module(videos(8), fps=5).setup()


def test_a_sparse_clip_decodes_only_the_groups_of_its_frames(monkeypatch):
    path, read, by_time = write("a.mp4", 90, "libx264", (16, 16)), [], pyav.by_time
    monkeypatch.setattr(pyav, "by_time", lambda stream, some, *more: read.extend(some) or by_time(stream, some, *more))
    (batch,) = module(None, [path], sampling="uniform", sequence_length=2).val_dataloader()
    assert np.array_equal(batch["frames"][0], plain(path)[[22, 67]]) and 2 <= len(read) <= 20


@pytest.mark.filterwarnings("ignore:.*(Checkpoint directory|when using `ckpt_path`|dirpath has changed)")
@pytest.mark.parametrize("options", [{"sampling": "uniform"}, {"sampling": "random", "fps": 12.5}], ids=str)
def test_a_resume_is_exact_and_ranks_are_disjoint(options, monkeypatch):
    paths = videos(60, 45, 50)

    def data(**more):
        return module(paths, clips_per_video=4, **options | more)

    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(data(), saving, max_epochs=2, enable_checkpointing=True).seen
    assert whole[:3] != whole[3:] and fit(data(), resume="step=2.ckpt", max_epochs=2).seen == whole[2:]
    with pytest.warns(UserWarning, match="the clip settings changed"):
        fit(data(sampling="random", fps=10), resume="step=2.ckpt", max_epochs=2)
    together = collections.Counter()
    for rank in (0, 1):
        monkeypatch.setattr("lightning_dataperf.process.host.rank_and_world_size", lambda rank=rank: (rank, 2))
        together.update(sum(clips(data().train_dataloader()), []))
    assert together == collections.Counter(sum(whole[:3], []))


def centre_crop(frames):
    return fn.crop_mirror_normalize(fn.resize(frames, resize_shorter=9), crop=(8, 8), output_layout="CFHW")


def flip_at_random(frames):
    return fn.flip(frames, horizontal=fn.random.coin_flip())


@pytest.mark.parametrize("split", ["val", "test", "predict"])
def test_eval_transform_serves_every_split_but_training(split, recwarn):
    paths = videos(4)

    def frames(loader, **options):
        return next(iter(getattr(module(*[paths] * 4, **options), f"{loader}_dataloader")()))["frames"][0]

    whole, upside_down = plain(paths[0]), {"eval_transform": lambda frames: fn.flip(frames, horizontal=0, vertical=1)}
    assert np.array_equal(frames(split, transform=fn.flip), whole[:, :, ::-1])
    assert frames(split, transform=centre_crop).shape == (3, 4, 8, 8)
    assert np.array_equal(frames(split, transform=flip_at_random, eval_transform=None), whole)
    assert np.array_equal(frames(split, transform=flip_at_random, **upside_down), whole[:, ::-1])
    assert np.array_equal(frames("train", **upside_down), whole)
    assert not [each for each in recwarn if "random" in str(each.message)]


@pytest.mark.parametrize("transform", [flip_at_random, lambda frames: fn.random_resized_crop(frames, size=(8, 8))])
def test_random_operators_in_evaluation_get_one_warning(transform, recwarn):
    data = module(*[videos(4)] * 3, transform=transform)
    fit(data, max_epochs=2)
    data.test_dataloader()
    (warning,) = (str(each.message) for each in recwarn if "random operators" in str(each.message))
    assert "Pass an `eval_transform`" in warning
