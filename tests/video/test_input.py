import os
import shutil
import unicodedata
from pathlib import Path

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf import DALIVideoDataModule
from lightning_dataperf.video.input import sources
from lightning_dataperf.video.input.columns import ListFormat
from lightning_dataperf.video.input.rows import parse_numbered
from tests.video.support import add_sound, file_list, module, videos, write


def rows_of(files, split="train", **options):
    data = module(**{f"{split}_files": files}, random_shuffle=False, file_list_frame_num=True, batch_size=99, **options)
    (batch,) = getattr(data, f"{split}_dataloader")()
    return list(
        zip(map(os.path.relpath, batch["path"]), batch["label"].tolist(), batch["frame_num"].tolist(), strict=True)
    )


ODD = "clips/café day 2, take 1.mp4"
SAVED_AS = {
    "clean": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines and comments": lambda text: ("\n# the clips\n" + text.replace("\n", "  \n \n")).encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "quotes": lambda text: text.replace(ODD, f'"{ODD}"').encode(),
    "header": lambda text: f"Path|Label|Start|End\n{text}".encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("separator", [" ", "\t", "   ", ",", ";", ", "])
def test_a_list_as_people_save_it(form, separator):
    shutil.copy(videos(8, folder="data/clips")[0], f"data/{ODD}")
    Path("data/list").write_bytes(
        SAVED_AS[form](f"{ODD}|3|4|8\nclips/v0.mp4|0\n").replace(
            *(
                ("|".encode("utf-16-le"), separator.encode("utf-16-le"))
                if form == "utf-16"
                else (b"|", separator.encode())
            )
        )
    )
    assert rows_of("data/list") == [(f"data/{ODD}", 3, 4), ("data/clips/v0.mp4", 0, 0), ("data/clips/v0.mp4", 0, 4)]


@pytest.mark.parametrize(
    "text",
    [
        "café.mp4;3;0,16;0,32",
        "café.mp4\t3\t0,16\t0,32",
        ",path,label,start,end\n0,café.mp4,3,0.16,0.32",
        "\tEnd (s)\tStart (s)\tClass\tFile name\n7\t0,32\t0,16\t3\tcafé.mp4",
        'video_id,video_path,label_name,label,start_time,end_time,remarks\n9,café.mp4,cat,3,0.16,,"a, b"',
        'sep=,\nOur clips,,,\npath,label,start,end\ncafé.mp4,3,"0,16",',
    ],
)
def test_a_list_from_a_spreadsheet(text):
    os.rename(videos(8)[0], "café.mp4")
    Path("list.csv").write_text(text, "cp1252")
    (batch,) = module("list.csv").train_dataloader()
    assert (batch["label"].tolist(), batch["frame_num"].tolist()) == ([3], [4])


@pytest.mark.parametrize("row", ['a.mp4,3,,"1,250.5"', "a.mp4;3;0;1.250,5", "a.mp4\t3\t0\t1\xa0250,5"])
def test_thousands_under_a_header(row):
    rows = sources.read("files", file_list([[row[5].join(["path", "label", "start", "end"])], [row]]), ListFormat())
    assert list(rows.names) == ["a.mp4"] and list(rows.numbers) == [0, 3, 2, 0, 1250.5]


def test_a_comma_that_could_mark_thousands_or_decimals_is_not_guessed():
    for header in ("path,label,start,end", "path,label,end,start"):
        with pytest.raises(ValueError, match=r"list\.txt, line 2"):
            module(file_list([[header], [f'{videos(40)[0]},3,0,"1,250"']])).setup()


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("other", ["日本à".encode(), "сад".encode(), "動画、".encode("shift_jis"), b"th\xe9"])
def test_a_list_in_several_encodings_finds_names_by_their_bytes(mark, other):
    shutil.copy(video := videos(8)[0], "café.mp4")
    os.rename(video, os.fsdecode(other + b".mp4"))
    Path("list.txt").write_bytes(mark + other + b".mp4 1\ncaf\xe9.mp4 2\n")
    found = {(name, label) for name, label, _ in rows_of("list.txt")}
    assert found == {(os.fsdecode(other + b".mp4"), 1), ("café.mp4", 2)}


def test_a_header_in_another_unit_and_a_folder_with_no_classes_are_named():
    with pytest.raises(ValueError, match="Pass `file_list_frame_num=True`"):
        module(file_list([["path,label,start_frame,end_frame"], [videos(40, folder="flat")[0], 0, 0, 1]])).setup()
    with pytest.warns(UserWarning, match="`val_files` has no class folders"):
        module(val_files="flat").setup()


numbers = st.floats(-1e6, 1e6) | st.integers(-99, 99)


@given(
    st.from_regex(r"[\w(][\w ,.;()-]*\.mp4", fullmatch=True),
    st.integers(0, 999),
    st.lists(numbers, max_size=2),
    st.sampled_from(" \t,;"),
)
def test_any_row_reads_back(name, label, span, separator):
    assert parse_numbered(separator.join(map(str, (name, label, *span)))) == (name, label, *[*span, 0, 0][:2])


@pytest.mark.parametrize("text", ["a.mp4", "a.mp4 cat", "a.mp4 -1", "a.mp4 1.5", "a.mp4 -1 3", "a.mp4 0 nan", "7"])
def test_what_is_no_row(text):
    assert parse_numbered(text) is None


def test_paths_from_the_working_directory_work_as_in_dali():
    videos(4, folder="clips")
    os.mkdir("lists")
    assert rows_of(file_list([("clips/v0.mp4", 1), ("../clips/v0.mp4", 2)], "lists/a.txt")) == [
        ("clips/v0.mp4", k, 0) for k in (1, 2)
    ]


def test_folders_and_lists_of_paths(said):
    for folder in ("train/walk", "train/run/more", "val/walk", "flat"):
        videos(4, folder=folder)
    os.rename("train/walk/v0.mp4", "train/walk/V0.MP4")
    for other in ("train/walk/notes.txt", "train/walk/._V0.MP4"):
        Path(other).touch()
    os.symlink("..", "train/run/back")
    assert rows_of("train") == [("train/run/more/v0.mp4", 0, 0), ("train/walk/V0.MP4", 1, 0)] and said(
        "Left out 1 file"
    )
    assert rows_of("val", "val", train_files="train") == [("val/walk/v0.mp4", 1, 0)]
    assert rows_of("flat") == rows_of("flat/v0.mp4") == rows_of([Path("flat/v0.mp4")]) == [("flat/v0.mp4", 0, 0)]
    assert [row[1] for row in rows_of(["flat/v0.mp4", ("flat/v0.mp4", 9), "val/walk/v0.mp4"])] == [0, 9, 2]
    with pytest.raises(ValueError, match="classes that the training folder lacks: 'run'"):
        module("val", "train").setup()


def bad_list():
    good = write("good.mp4")
    Path("empty.mp4").touch()
    Path("noise.mp4").write_bytes(b"not a video\n" * 99)
    with av.open("sound.mp4", "w") as container:
        add_sound(container, 1)
    cut = {"end.mp4": {}, "start.mp4": {"muxing": {"movflags": "faststart"}}, "a.webm": {}, "a.avi": {"codec": "mjpeg"}}
    cut |= {"a.flv": {"codec": "libx264"}, "a.wmv": {"codec": "wmv2"}}
    for name, more in cut.items():
        os.truncate(write(name, **more), os.path.getsize(name) * 2 // 3)
    faults = {
        "gone\x1b.mp4 0": "gone\\x1b.mp4 does not exist",
        "empty.mp4 0": "is empty",
        "noise.mp4 0": "cannot be read",
        "sound.mp4 0": "has only audio",
        ". 0": "is not a file",
        **{f"{name} 0": "is truncated" for name in cut},
        "good.mp4 cat": "is not a row",
        "good.mp4 1 0 1 5": "at most a label, a start and an end",
        "good.mp4 0 0 30": "has 40 frames (1.6 s), so no range from 0 to 30 s. If these are frames",
        "good.mp4 0 1 0.5": "no range from 1 to 0.5",
        "good.mp4 0 -2 0": "no range from -2",
    }
    return file_list([(good, 0), *([row] for row in faults)]), list(faults.values())


def test_every_bad_row_is_named_with_its_line_in_one_error():
    rows, faults = bad_list()
    with pytest.raises(ValueError, match=f"has {len(faults)} bad rows") as raised:
        module(rows).setup()
    for line, (message, fault) in enumerate(zip(str(raised.value).splitlines()[1:], faults, strict=True), 2):
        assert f"list.txt, line {line}: " in message and fault in message


def test_or_is_skipped_and_reported(said):
    rows, faults = bad_list()
    data = module(rows, on_error="skip")
    assert data.reader_meta()["epoch_size"] == 10 and len(data.skipped) == len(said("skipped")) == len(faults)


def test_rows_too_short_for_a_clip_are_reported():
    paths = videos(8, 3)
    with pytest.warns(UserWarning, match="1 row too short for a clip of 4 frames, as in .*item 1: .*v1.mp4"):
        module(paths).setup()
    with pytest.raises(ValueError, match="gives no clips: no row has the 16 frames"):
        module(paths, sequence_length=16).setup()


def test_sources_that_are_not_there_or_hold_nothing():
    Path("binary").write_bytes(b"\0\1")
    for files, error, words in [
        ("nowhere", FileNotFoundError, "train_files"),
        (file_list([]), ValueError, "names no usable video"),
        ([], ValueError, "names no usable video"),
        ("binary", ValueError, "not a text file"),
        ({"a": 1}, TypeError, "train_files"),
        (["a.txt", "b.txt"], ValueError, "holds the file list a.txt"),
        ([".", ".."], ValueError, "holds folders"),
        ([3], ValueError, "item 0: 3 is not a path"),
    ]:
        with pytest.raises(error, match=words):
            module(files).setup()


@pytest.mark.parametrize(
    "options",
    [
        *({name: 0} for name in ("sequence_length", "step", "stride", "batch_size", "clips_per_video", "num_threads")),
        *({"size": 224}, {"size": (0, 1)}, {"transform": 3}, {"pad_mode": "zero"}, {"device": "tpu"}),
        *({"random_shuffle": "false"}, {"on_error": "warn"}),
        *({"fps": 0}, {"fps": "5"}, {"fps": 5, "stride": 2}, {"sampling": "dense"}, {"eval_transform": 3}),
        *({name: 2, "sampling": "uniform"} for name in ("fps", "stride", "step")),
        *({"columns": each} for each in (3, "label", "path end duration", {"path": "a", "file": "b"})),
        *({"path_pattern": each} for each in ("a.mp4", "{}.mp4", "{id.mp4", 3)),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DALIVideoDataModule("never read", **options)
