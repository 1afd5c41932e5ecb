"""File lists with class names, no labels, several labels, durations, clock times, titles or no paths."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.cli.main import main
from lightning_dataperf.video.input import cells, rows, sources
from lightning_dataperf.video.input.columns import ListFormat
from tests.support import warned
from tests.video.support import module, videos

KINETICS = "label,youtube_id,time_start,time_end,split\nair drumming,-x_1,17,27,train\nabseiling,0042,5,15,train\n"
PATTERN = "{split}/{label}/{youtube_id}_{time_start:06d}_{time_end:06d}.mp4"


def saved(text, name="list.txt"):
    Path(name).write_text(text)
    return name


def read(text, columns=None, pattern=None):
    """Each row's path, label as written, start and end; and the lines of bad rows."""
    found = sources.read("files", saved(text), ListFormat.checked(columns, pattern))
    names, texts, table = list(found.names), list(found.label_texts), zip(*[iter(found.numbers)] * 5, strict=True)
    good = [(names[int(file)], texts[int(label)] if texts else label, *span) for file, label, _, *span in table]
    return good + [line for line, _, _ in found.faults]


def labels(data, split="train"):
    return [label for batch in getattr(data, f"{split}_dataloader")() for label in batch["label"].tolist()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("my a.mp4 air drumming 2 4.5", ("my a.mp4", "air drumming", 2, 4.5)),
        ('"a, b.MP4","run, fast",2,4,,', ("a, b.MP4", "run, fast", 2, 4)),
        ("a.mp4;run;0,5;1,5", ("a.mp4", "run", 0.5, 1.5)),
        ("a.mp4\tcatch 22\t2", ("a.mp4", "catch 22", 2, 0)),
        ("a.mp4 3d printing 2", ("a.mp4", "3d printing", 2, 0)),
        ('a.mp4 "printing 3d" 2', ("a.mp4", "printing 3d", 2, 0)),
        ("File,Category\na.mp4,run", ("a.mp4", "run", 0, 0)),
        ("path label\nmy a.mp4 air drumming", ("my a.mp4", "air drumming", 0, 0)),
        ("my a.mp4", ("my a.mp4", 0, 0, 0)),
        ("path\na.mp4", ("a.mp4", 0, 0, 0)),
        ("id,video_path\n7,a.mp4", ("a.mp4", 0, 0, 0)),
        ("path,start,end\na.mp4,1,2", ("a.mp4", 0, 1, 2)),
        ("path,label\na.mp4,", ("a.mp4", 0, 0, 0)),
        ("path,label,start,duration\na.mp4,3,2,1.5", ("a.mp4", 3, 2, 3.5)),
        ("path label start duration\nmy a.mp4 3 2 1.5", ("my a.mp4", 3, 2, 3.5)),
        ("path,label,start_ms,duration_ms\na.mp4,3,2000,1500", ("a.mp4", 3, 2, 3.5)),
        ("path label start_ms end_ms\nmy a.mp4 3 2000 3500", ("my a.mp4", 3, 2, 3.5)),
        ("path,label,start,duration\na.mp4,3,2,", ("a.mp4", 3, 2, 0)),
        ("path,label,start,end,duration\na.mp4,3,2,3,99", ("a.mp4", 3, 2, 3)),
        ("path,label,duration\na.mp4,3,9.9", ("a.mp4", 3, 0, 0)),
        ("a.mp4 3 01:00:02.5 1:00:04", ("a.mp4", 3, 3602.5, 3604)),
        ("a.mp4;3;00:02,5;75:00", ("a.mp4", 3, 2.5, 4500)),
        ("a.mp4,run,0:02,0:04", ("a.mp4", "run", 2, 4)),
        ("a.mp4 0:02 0:04", ("a.mp4", 0, 2, 4)),
        ("Dataset 2024\nVideo list, first split\n\na.mp4,3", ("a.mp4", 3, 0, 0)),
        ("Video labels\nExported 12/03/2024\nlabel,clip_path\n3,a.mp4", ("a.mp4", 3, 0, 0)),
        ("Dataset 2024,,\nlabel,path\n3,a.mp4", ("a.mp4", 3, 0, 0)),
        ("a.mp4,3,,2", ("a.mp4", 3, 0, 2)),
        ("File name, Class, Start (s)\na.mp4, 3, 1.5", ("a.mp4", 3, 1.5, 0)),
        ("sep=;\na.mp4;3", ("a.mp4", 3, 0, 0)),
        ('path,note,label\na.mp4,"one\n\nb.mp4,x,4\ntwo",3', ("a.mp4", 3, 0, 0)),
        ("path,label\nvideo_a,class_b", ("video_a", "class_b", 0, 0)),
    ],
)
def test_a_list_of_one_row(text, expected):
    assert read(text) == [expected]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("a.mp4 0 2 4", None, ("a.mp4", 0, 2, 4)),
        ("my a.mp4 0 2 4 7", "path labels", ("my a.mp4", ("0", "2", "4", "7"), 0, 0)),
        ("a.mp4 0 2 4", "path label start duration", ("a.mp4", 0, 2, 6)),
        ("a.mp4 300 5", ["path", "frames", "label"], ("a.mp4", 5, 0, 0)),
        ("run;a.mp4", "label,path", ("a.mp4", "run", 0, 0)),
        ("path,labels\na.mp4,2 4", "path labels", ("a.mp4", ("2", "4"), 0, 0)),
        ("tags,clip,end\nrun|jump,a.mp4,9", {"path": "Clip", "labels": "tags"}, ("a.mp4", ("run", "jump"), 0, 9)),
        ("path,label_1,label_2\na.mp4,2,4", "path labels", ("a.mp4", ("2", "4"), 0, 0)),
    ],
)
def test_columns_names_them(text, columns, expected):
    assert read(text, columns) == [expected]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("path,start,end,verb_class,noun_class\na.mp4,2,3,0,7", {"path": "path", "label": "noun_class"}),
        ("path,start,duration,verb_class,noun_class\na.mp4,2,1,0,7", {"label": "noun_class"}),
        ("clip,label,start,end\na.mp4,7,2,3", {"path": "clip"}),
        ("path,label,onset,end\na.mp4,7,2,3", {"start": "onset"}),
        ("path,label,onset,duration\na.mp4,7,2,1", {"start": "onset"}),
        ("path,label,start,end,length\na.mp4,7,2,99,1", {"duration": "length"}),
        ("path,label,start,end,duration\na.mp4,7,2,3,99", {"duration": None}),
        ("path,label,start_time,stop_time,start_frame,stop_frame\na.mp4,7,0,1,2,3", {"start": "start_frame"}),
        ("path,label,start_time,start_frame,end_frame,end_time\na.mp4,7,2,50,75,3", None),
        ("path,label,start,end\na.mp4,7,2,3", "path label"),
        ("path,start,end,verb,noun\na.mp4,2,3,0,7", "path a b c label"),
        ("path,start_ms,end_ms,noun\na.mp4,2000,3000,7", "path start end label"),
        ("a.mp4 2 3 7", "path start_time stop_time label"),
    ],
)
def test_naming_some_columns_keeps_the_others_and_their_units(text, columns):
    assert read(text, columns) == [("a.mp4", 7, 2, 3)]


def test_a_range_is_never_taken_for_more_labels_and_goes_only_when_asked():
    text = "path,label,start,end\na.mp4,7,2,3"
    assert read(text, "path labels") == [("a.mp4", ("7",), 2, 3)]
    assert read(text, {"start": None, "end": None}) == read(text, "path label _ _") == [("a.mp4", 7, 0, 0)]
    assert read(KINETICS, {"label": "label"}, PATTERN) == read(KINETICS, None, PATTERN)
    assert read(KINETICS, {"label": "label"}, "{youtube_id}.mp4")[1] == ("0042.mp4", "abseiling", 5, 15)
    with pytest.raises(ValueError, match="line 1: its range mixes frames and seconds"):
        read("path,start_frame,end_time\na.mp4,2,3")
    with pytest.raises(ValueError, match="Pass `file_list_frame_num=True`"):
        module(saved("path,start_frame,end_frame\na.mp4,2,3"), columns="path start end").setup()


@pytest.mark.parametrize(
    ("shown", "written", "start"), [("0,5", "1.250", 1250), ("0.5", "1,250", 1250), ("0.5", "1.250", 1.25)]
)
def test_other_rows_say_whether_a_mark_is_for_thousands(shown, written, start):
    assert [row[2] for row in read(f"path;label;start\na.mp4;0;{written}\nb.mp4;0;{shown}")] == [start, 0.5]


@pytest.mark.parametrize(
    ("separator", "heading", "written"),
    [(";", "start_ms", "1.250"), ("\t", "start_ms", "1,250"), (";", "start_frame", "1.250"), (",", "start", '"1,250"')],
)
def test_a_mark_that_no_row_explains_is_not_guessed(separator, heading, written):
    text = f"path|label|{heading}\na.mp4|0|{written}\nb.mp4|0|500".replace("|", separator)
    ((line, _, fault),) = sources.read("files", saved(text), ListFormat()).faults
    assert line == 2 and "250, which could be thousands or a fraction" in fault


SPLITS = "path,label,Split\nv0.mp4,0,Test\nv0.mp4,1,training\nv0.mp4,2,validation\nv0.mp4,3,train\nv0.mp4,4,\n"


@pytest.mark.parametrize("columns", [None, {"label": "label"}, "path label", {"split": "split"}], ids=str)
def test_a_split_column_gives_each_argument_its_own_rows(columns, said):
    videos(4)
    data = module(*[saved(SPLITS)] * 4, columns=columns, random_shuffle=False, sampling="uniform")
    assert [labels(data, split) for split in ("train", "val", "test", "predict")] == [[1, 3], [2], [0], [0, 1, 2, 3, 4]]
    assert next(iter(data.train_dataloader()))["row"].tolist() == [1, 3]
    assert said("Left out 3 rows whose `Split` is '', 'test', 'validation'")


def test_a_list_is_whole_if_its_split_column_does_not_part_it():
    videos(4)
    assert labels(module(None, saved(SPLITS), columns={"split": None}), "val") == [0, 1, 2, 3, 4]
    assert labels(module(None, saved("path,label,split\nv0.mp4,0,test\nv0.mp4,1,test")), "val") == [0, 1]
    unlabelled_tests = saved("path,label,subset\nv0.mp4,5,train\nv0.mp4,,test\nv0.mp4,,test")
    assert labels(module(unlabelled_tests)) == [5]
    with pytest.raises(ValueError, match="no row for `val_files`: its `subset` holds 'test', 'train'"):
        module(None, unlabelled_tests).setup()


@pytest.mark.parametrize(("first", "second"), [(0, 1), ("te", "tr")])
def test_splits_with_unknown_names_are_refused(first, second):
    videos(4)
    both = saved(f"path,label,split\nv0.mp4,0,{first}\nv0.mp4,1,{second}")
    with pytest.raises(ValueError, match=f"no row for `train_files`: its `split` holds '{first}', '{second}'"):
        module(both, both).setup()


@pytest.mark.parametrize("text", ["a.mp4 3 1 2", "a.mp4,3,1,2", "path label start end\na.mp4 3 1 2"])
def test_a_column_is_ignored_with_or_without_a_header(text):
    assert read(text, {"start": None, "end": None}) == [("a.mp4", 3, 0, 0)]
    assert read(text, {"end": None}) == [("a.mp4", 3, 1, 0)]
    assert read(text, {"label": None}) == [("a.mp4", 0, 1, 2)]


@pytest.mark.parametrize(
    ("text", "columns", "line"),
    [
        ("a.mp4 0\nb.mp4 run", None, 2),
        ("a.mp4 0\nb.mp4", None, 2),
        ("label,path\n2 4,b.mp4\n1,a.mp4", None, 2),
        ("a.mp4 run\nb.mp4", None, 2),
        ("path,label,start,duration\na.mp4,0,1,1\nb.mp4,0,1,0", None, 3),
        ("label,path,start\n0,a.mp4,1\n0,b.mp4,1:75", None, 3),
        ('label,path,note\nx,b.mp4,"never closed\n0,a.mp4,', None, 2),
        ('label,path,note\n0,a.mp4,"two\nlines"\n-1,b.mp4,', None, 4),
        ("a.mp4 0\nb.mp4 0 2", "path label", 2),
        *[(f"a.mp4 run 1 3\nb.mp4 {rest}", None, 2) for rest in ("run 1 3s", "run 0:01-0:03", "run 0:75", "0:01-0:03")],
    ],
)
def test_a_bad_row_among_good_ones_has_its_line(text, columns, line):
    good, bad = read(text, columns)
    assert good[0] == "a.mp4" and bad == line


@given(
    st.from_regex(r"[\w(][\w ,.;()-]*\.mp4", fullmatch=True),
    st.from_regex(r"[a-h]{2,6}( [a-h(][a-h')]{0,5}){0,2}", fullmatch=True),
    st.lists(st.integers(0, 99_999), max_size=2),
    st.sampled_from(" \t,;"),
)
def test_any_row_with_a_class_name_and_clock_times_reads_back(name, label, span, separator):
    times = [f"{each // 3600}:{each // 60 % 60:02}:{each % 60:02}" for each in span]
    assert rows.parse_named(separator.join([name, label, *times])) == rows.ListRow(name, label, *span)
    assert list(map(cells.time, times)) == span


def test_class_names_are_numbered_by_the_training_split():
    videos(4)
    train, val = saved("v0.mp4 walk\nv0.mp4 7\nv0.mp4 run"), saved("v0.mp4 walk", "val.txt")
    data = module(train, val, saved("v0.mp4 7", "test.txt"), [("v0.mp4", "run")], random_shuffle=False)
    assert data.classes == ["7", "run", "walk"]
    assert [labels(data, split) for split in ("train", "val", "test", "predict")] == [[2, 0, 1], [2], [0], [1]]
    for name in ("run", "walk"):
        videos(4, folder=f"folder/{name}")
    assert labels(module("folder", val), "val") == [1] and labels(module(train, "folder"), "val") == [1, 2]
    assert module("folder").classes == ["run", "walk"] and module("test.txt").classes is None
    with pytest.raises(ValueError, match="classes that the training list lacks: '7', 'run'"):
        module(val, train).setup()
    with pytest.raises(ValueError, match="same kind of label"):
        module("test.txt", val).setup()
    with pytest.raises(ValueError, match=r"test\.txt has numbers as labels.*same kind of label"):
        module(val, "test.txt").setup()


def test_names_that_look_the_same_are_one_class_and_similar_ones_get_a_warning():
    videos(4)
    Path("list.txt").write_text("v0.mp4,café noir\nv0.mp4,cafe\u0301\xa0noir\nv0.mp4,Run\nv0.mp4,run.", "utf-8")
    with pytest.warns(UserWarning, match="'Run', 'run.' as separate classes"):
        assert labels(module("list.txt", random_shuffle=False)) == [1, 1, 0, 2]


def test_several_labels_are_a_float_for_each_class_and_set_up_says_how_it_read_them(said):
    videos(4, 150)
    data = module(
        saved("v0.mp4 0 2 4\nv0.mp4 1"), saved("v0.mp4 1 2", "val.txt"), columns="path labels", random_shuffle=False
    )
    assert labels(data) == [[1, 0, 1, 0, 1], [0, 1, 0, 0, 0]] and labels(data, "val") == [[0, 1, 1, 0, 0]]
    assert len(data.classes) == 5 and said("Read the columns as path, labels.")
    module(saved("v1.mp4 0 2 4")).setup()
    assert len(said("Read the columns as path, label, start, end; ranges in seconds. `columns` can")) == 1


def test_no_labels_get_a_warning_except_in_prediction(recwarn):
    assert labels(module(predict_files=saved(videos(4)[0])), "predict") == [0] and not warned(recwarn)
    with pytest.warns(UserWarning, match="`train_files` has no labels.*`columns`"):
        module("list.txt").setup()


def test_a_list_of_bare_paths_beside_a_split_with_labels_gets_a_warning(recwarn):
    paths = videos(4, 4)
    assert labels(module(paths, paths), "val") == [0, 1]
    assert labels(module(saved("v0.mp4 run"), predict_files=paths), "predict") == [0, 1] and not warned(recwarn)
    for train in ("list.txt", [(paths[0], 1)]):
        with pytest.warns(UserWarning, match="`val_files` holds only paths"):
            module(train, paths).setup()


def test_frame_counts_that_are_read_as_labels_get_a_warning(recwarn):
    videos(40, 50)
    saved("v0.mp4 40 1\nv1.mp4 50 0")
    assert set(labels(module("list.txt", columns="path frames label"))) == {0, 1} and not warned(recwarn)
    with pytest.warns(UserWarning, match='frame count. Pass `columns="path frames label"`'):
        module("list.txt").setup()


def test_times_with_units_are_never_classes():
    assert read("a.mp4 0 1s 3s\nb.mp4 1 00:00:01:15 00:00:03:00") == [1, 2]


def test_something_something():
    assert read("74225;Pushing something\n116;Holding it", pattern="{path}.webm")[1] == ("116.webm", "Holding it", 0, 0)
    assert read("74225\n116", pattern="{path}.webm")[1] == ("116.webm", 0, 0, 0)
    with pytest.raises(ValueError, match="is JSON, which is not read"):
        module(saved('[{"id": "116"}]', "train.json"), path_pattern="{id}.webm").setup()


def test_kinetics(said, capsys):
    (video,) = videos(8)
    for name in ("air drumming/-x_1_000017_000027.mp4", "abseiling/0042_000005_000015.mp4"):
        os.makedirs(os.path.dirname(f"train/{name}"))
        shutil.copy(video, f"train/{name}")
    with pytest.raises(ValueError, match=r"list\.txt, line 1: no column holds a path.*'youtube_id'.*path_pattern"):
        module(saved(KINETICS)).setup()
    data = module("list.txt", path_pattern=PATTERN, random_shuffle=False)
    assert labels(data) == [1, 1, 0, 0] and data.classes == ["abseiling", "air drumming"]
    assert said("label, youtube_id (in the path), time_start (in the path)")
    assert main(["index", "list.txt", "--path-pattern", PATTERN]) == 0 and "2 videos" in capsys.readouterr().out
    assert read(KINETICS, pattern="{youtube_id}.mp4")[1] == ("0042.mp4", "abseiling", 5, 15)
    assert read("17 3", pattern="all/{path}.webm") == read("17 9 3", "id frames label", "all/{id}.webm")
    for text in (KINETICS, "a.mp4 0"):
        with pytest.raises(ValueError, match=r"has no (column|header with) 'clip'"):
            read(text, pattern="{clip}.mp4")


def test_a_list_of_ids_is_told_of_path_pattern_and_is_read_again_once_fixed():
    videos(4)
    with pytest.raises(ValueError, match="no column holds a path"):
        module(saved("label,youtube_id\nrun,v0")).setup()
    data = module(saved("video_id,label\nv0,3"))
    with pytest.raises(ValueError, match=r"line 2: .*v0 does not exist.*`path_pattern`"):
        data.setup()
    saved("v0.mp4 3")
    assert labels(data) == [3]


def test_an_end_just_past_the_video_s_is_its_end(said):
    (path,) = videos(40)
    assert module([(path, 0, 0.8, 2)]).reader_meta()["epoch_size"] == 5 and said("the video's end for 1 row")
    assert module([(path, 0, 0, 41)], file_list_frame_num=True).reader_meta()["epoch_size"] == 10
    for span in ((0, 3), (1.7, 2)):
        with pytest.raises(ValueError, match="so no range"):
            module([(path, 0, *span)]).setup()


def test_clock_times_are_never_read_as_frames():
    with pytest.raises(ValueError, match="Pass `file_list_frame_num=False`"):
        module(saved(f"{videos(40)[0]} 0 0:00 0:20"), file_list_frame_num=True).setup()
