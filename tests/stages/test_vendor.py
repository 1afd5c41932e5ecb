import csv
import math
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf import StageReport
from lightning_dataperf.stages import csv_import
from tests import support
from tests.stages.support import profile

PUBLIC = support.ROOT.parent / "shared/data/tenstorrent"
HEADING = "OP CODE,OP TYPE,DEVICE ID,DEVICE KERNEL DURATION [ns]\n"
CLEAN = HEADING + "start,signpost,,\nMatmul,tt_dnn_device,0,1500000\nHalo,tt_dnn_device,0,500000\n"


def read(content, *args, **options):
    Path("ops.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return StageReport.from_csv({"neck": "ops.csv"}, *args, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nYOLO, attempt 3\n\n" + CLEAN.replace(",", ";").replace("1500000", "1.500.000") + ";;;\n",
        CLEAN.lower().replace(",", " , "),
        CLEAN.replace("1500000", '"1,500,000"').replace("500000", "5.0E+05"),
        CLEAN.replace("1500000", "1.5 ms").replace("500000", "500µs"),
        CLEAN.replace("Halo", HEADING + "Hâlo").encode("cp1252"),
        CLEAN.encode("utf-8-sig").replace(b"Halo", b"H\xe2lo\x81"),
        CLEAN + "Total,,,2000000\ntorch.add,python_fallback,,\n",
        CLEAN + "Halo,tt_dnn_device,1,400000\nMatmul,tt_dnn_device,1,1000000\n",
    ],
)
def test_a_file_as_people_save_it(content):
    report = read(content)
    assert [(row.fps_matmul_conv, row.fps_other, row.fps_all) for row in report.rows] == [
        pytest.approx((2000 / 3, 2000, 500))
    ]
    assert ("Left out 2 rows" in str(report)) == (isinstance(content, str) and "Total" in content)


@pytest.mark.parametrize("users_limit", [100, 131_072])
def test_a_huge_cell_is_read_and_the_users_csv_limit_stays(users_limit):
    before = csv.field_size_limit(users_limit)
    try:
        assert read(f"OP CODE,ATTRIBUTES,time_ns\nMatmul,{'x' * 1_000_000},500000\n").rows[0].fps_all == 2000
        assert csv.field_size_limit() == users_limit
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Name,Time\nconv1,2000000\n", {"time_column": "time"}),
        ("Name,Time\nconv1,2\n", {"time_column": "Time", "time_unit": "ms"}),
        ("Name;Time (µs)\nconv1;1999,5\nconv2;0,5\n", {"time_column": "Time (µs)"}),
        ("Name;t_us\nconv1;2.000\n", {"time_column": "t_us", "decimal": ","}),
        *(
            (f"Name,{heading}\nconv1,{figure}\n".encode("cp1252"), {"time_column": heading})
            for heading, figure in {
                "Duration (milliseconds)": 2,
                "t [msec]": 2,
                "DurationMs": 2,
                "Time/ms": 2,
                "Self time (sec)": 0.002,
                "ms avg": 2,
                "Duration (µs)": 2000,
                "Times": 2000000,
                "Self durations": "2 msec",
            }.items()
        ),
        *(
            (f"Name,t_ms\nconv1,1.5\nDense_2,0.5\n{total},2\n", {"time_column": "t_ms"})
            for total in ("Sum", "Total time", "conv Total", "Gesamtergebnis")
        ),
        ("Name,t_ms,kind\n/a/conv1/Relu,5,\n/a/b/Conv,1,\nmine,1,matmul_conv\nconv,3,Other\n", {"time_column": "t_ms"}),
        ("Name,t_ms\nconv1,24\n", {"time_column": "t_ms", "batch_size": 4, "passes": 3}),
    ],
)
def test_other_vendors(content, options):
    assert read(content, "name", **options).rows[0].fps_matmul_conv == pytest.approx(500)


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", {}, "It is empty"),
        (HEADING, {}, "no op with a time"),
        (b"PK\3\4\0\0", {}, "Save it as CSV"),
        ("Name,Time\nconv,1\n", {}, "Its columns are: 'Name, Time'. Pass `op_column`"),
        *(
            (CLEAN + f"Add,tt_dnn_device,0,{time}\n", {}, "ops.csv, line 5: the time")
            for time in ("", "-1", "nan", "1e999", "x")
        ),
        (CLEAN + "Add,tt_dnn_device,0,1,500\n", {}, "line 5: it has 5 cells"),
        (CLEAN + ",tt_dnn_device,0,1\n", {}, "line 5: the op has no name"),
        (CLEAN.replace(",", ";") + "Add;;0;1.500\n", {}, "line 5: 1.500 could be"),
        (CLEAN, {"time_unit": "ms"}, "Leave `time_unit` out"),
        (CLEAN, {"time_unit": "hours"}, "`time_unit` must be"),
        *((f"op,{heading}\na,1\n", {"time_column": heading}, "no unit of time") for heading in ("Time (%)", "cycles")),
        ('op,time_ns\n"a,1\nb,2\n', {}, "line 2: "),
        ("op,time_ns,time_ns\na,1,2\n", {}, "more than one column"),
    ],
)
def test_bad_files(content, options, words):
    with pytest.raises(ValueError, match=words):
        read(content, **options)


def test_guesses_are_noted():
    notes = read("op,Time\na,1\nb,2\nc,3\n", time_column="Time").notes
    assert "read as ns" in notes[0] and "Line 4, 'c', is the sum" in notes[1]


@pytest.mark.parametrize(
    ("rows", "calls"),
    [
        ("a;1.5;20\nb;2.0E+00;10\n", [1.5, 2]),
        ("a;1,5;20\nb;1\u00a0200;10\n", [1.5, 1200]),
        ("a;1.200;20,5\nb;2;10\n", [1200, 2]),
        ("a;3;20\nb;n/a;10\n", [3, 1]),
    ],
)
def test_calls_are_read_with_the_files_decimal_sign(rows, calls):
    report = read("op;calls;time_ns\n" + rows)
    assert [op.calls for op in report.rows[0].ops] == calls
    assert ("Line 3: `calls` is 'n/a'" in str(report)) == ("n/a" in rows)


def test_bad_paths():
    with pytest.raises(FileNotFoundError, match=r"no file a\.csv"):
        StageReport.from_csv({"a": "a.csv"})
    with pytest.raises(TypeError, match="`paths` must be"):
        StageReport.from_csv(["a.csv"])


@given(st.integers(0, 10**12), st.sampled_from(["{:.2f}", "{:,.2f}", "{:.13e}"]))
def test_numbers_read_back_with_either_decimal_sign(cents, form):
    text = form.format(cents / 100)
    assert (
        csv_import.number(text, ".") == csv_import.number(text.translate(str.maketrans(".,", ",.")), ",") == cents / 100
    )


def test_our_own_op_files_read_back():
    report = profile()
    files = sorted((report.save("saved") / "ops").iterdir())
    again = StageReport.from_csv({row.stage: path for row, path in zip(report.rows, files, strict=True)}, batch_size=2)
    for ours, theirs in zip(report.rows, again.rows, strict=True):
        assert (theirs.fps_matmul_conv, theirs.fps_other) == pytest.approx((ours.fps_matmul_conv, ours.fps_other), 1e-3)


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs Tenstorrent's public profiles")
@pytest.mark.parametrize(
    ("name", "note"),
    [("bh_p100_dlv3", ""), ("bh_8xp150_deepseek_v3_d_p", "8 devices"), ("bh20_oft_integral_image_trace", "passes=3")],
)
def test_tenstorrents_files(name, note):
    devices = defaultdict(list)
    with open(PUBLIC / f"{name}.csv") as file:
        for line in csv.DictReader(file):
            if line["OP TYPE"] != "signpost":
                devices[line["DEVICE ID"]].append((int(line["DEVICE KERNEL DURATION [ns]"]) / 1e9, line["OP CODE"]))
    slowest = list(map(max, zip(*devices.values(), strict=True)))
    report = StageReport.from_csv({"all": PUBLIC / f"{name}.csv"})
    (row,) = report.rows
    assert row.time_s == pytest.approx(math.fsum(time for time, _ in slowest))
    assert row.matmul_conv_s == pytest.approx(sum(time for time, op in slowest if op[:4] in ("Matm", "Conv", "Ring")))
    assert sum(op.calls for op in row.ops) == len(slowest) and row.ops[0].shapes.count("x") >= 3
    assert note in " ".join(report.notes) and bool(note) == bool(report.notes)
