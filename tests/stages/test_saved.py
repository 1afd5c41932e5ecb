import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from lightning_dataperf import StageReport, compare_stages
from lightning_dataperf.cli.main import main
from tests import support
from tests.stages.fake_quota import limit_files_to
from tests.stages.support import STAGES, Detector, frames, profile, scripted


def table(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_saved_report_opens_whole():
    report = profile(name="first")
    again = StageReport.load(report.save("a/b"))
    assert again.rows == report.rows and str(again) == str(report)
    assert [(row.speedup, row.pcc) for row in compare_stages(report, "a/b")] == [(1, 1)] * 5
    summary = table("a/b/summary.csv")
    assert [row["stage"] for row in summary] == [*STAGES, "(total)"]
    assert float(summary[0]["fps_all"]) == pytest.approx(report.rows[0].fps_all)
    ops = table("a/b/ops/forward-01-stem.csv")
    assert sum(int(op["time_ns"]) for op in ops) == pytest.approx(int(summary[0]["time_ns"]), abs=len(ops))


def test_a_quota_that_is_reported_late_leaves_the_earlier_report_whole(monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("saved").rglob("*") if path.is_file()}

    profile(name="first").save("saved")
    before, later = files(), profile(name="second")
    limit_files_to(max(map(len, before.values())) // 2, monkeypatch)
    with pytest.raises(OSError, match="quota"):
        later.save("saved")
    assert files() == before


def test_the_stored_format_opens():
    stored = StageReport.load(shutil.copytree(support.ROOT / "tests/stored/stages-0.3.0", "stored"))
    assert [row.stage for row in stored.rows] == STAGES and stored.rows[0].fps_all == pytest.approx(15757.820)
    assert [row.pcc for row in compare_stages(stored, profile(None, frames(batch=9)))] == pytest.approx([1] * 5)


def test_the_stored_classes_and_rows_open():
    stored = StageReport.load(support.ROOT / "tests/stored/stages-0.4.0")
    assert [row.module for row in stored.rows] == ["Proposals", "Linear", "Linear", ""]
    assert stored.outputs["proposals"][0].rows.shape == (100, 4)


def test_saving_again_replaces_only_what_is_ours():
    profile().save("a")
    Path("a/ops/mine.csv").touch()
    scripted({"only": {"conv": 1}}).save("a")
    assert sorted(path.name for path in Path("a/ops").iterdir()) == ["forward-01-only.csv", "mine.csv"]
    Path("summary.csv").write_text("mine")
    with pytest.raises(ValueError, match="not ours"):
        profile().save(".")


def test_names_stay_text(capsys):
    scripted({"=1+1/../../x": {"@op\x1b[31m": 1}, "=1+1/../../X": {"conv": 1}}).save("a")
    assert len(files := sorted(Path("a/ops").iterdir())) == 2 and table(files[0])[0]["op"] == r"'@op\x1b[31m"
    assert table("a/summary.csv")[0]["stage"] == "'=1+1/../../x"
    assert main(["report", "a"]) == 0 and "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("stages.json", lambda data: data[:99], "truncated"),
        ("stages.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "Upgrade"),
        ("stages.json", lambda data: json.dumps(json.loads(data) | {"rows": []}).encode(), "needs `rows`"),
        ("stages.json", lambda data: data.replace(b'"time_s": ', b'"time_s": -'), r"rows\[0\].ops\[0\].time_s"),
        ("samples.npz", lambda data: data[:-9], "samples.npz"),
    ],
)
def test_damage_is_named(name, damage, words):
    path = profile().save("a") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=words):
        StageReport.load("a")


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("base base --fail-on-regression", 0, "No regression."),
        ("base slow", 0, "Regression: neck in slow"),
        ("base base slow/summary.csv --fail-on-regression", 1, "Regression: neck in slow"),
        ("base slow --fail-on-regression --tolerance 400", 0, "No regression."),
        ("base renamed", 0, "It lacks neck"),
        ("base renamed --fail-on-regression", 2, "It lacks neck"),
        ("base base --min-pcc 0.99", 2, "no PCC"),
        ("base nowhere", 2, "nowhere does not exist"),
    ],
)
def test_the_gate_on_speed(words, code, said, capsys):
    for name, stage, ms in (("base", "neck", 2), ("slow", "neck", 8), ("renamed", "collar", 2)):
        scripted({stage: {"conv": ms}}).save(name)
    assert main(["compare", *words.split()]) == code and said in "".join(capsys.readouterr())


def test_the_gate_on_outputs(capsys):
    model = Detector()
    model.head.register_forward_hook(lambda module, inputs, output: output.round())
    for name, report in {"base": profile(), "rough": profile(model), "other": profile(None, frames(1))}.items():
        report.save(name)
    assert [main(["compare", "base", name, "--min-pcc", "0.99"]) for name in ("base", "rough", "other")] == [0, 1, 2]
    assert "first drifts at head" in capsys.readouterr().out
    assert main(["compare", "base", "rough", "--min-pcc", "0.1"]) == 0


def test_the_command_needs_no_torch():
    scripted({"neck": {"conv": 1}}).save("a")
    code = "import sys; from lightning_dataperf.cli.main import main; main(['compare', 'a', 'a']); print(*sys.modules)"
    assert {"torch", "numpy"} & set(support.run([sys.executable, "-c", code]).stdout.split()) == {"numpy"}


def test_a_log_folder_stands_for_its_stages_and_noise_is_not_called_fine(capsys):
    for version, time in enumerate((10, 18)):
        scripted({"neck": {"sort": time}}, spread=0.8).save(f"logs/version_{version}/stages")
    compared = compare_stages("logs/version_0", "logs/version_1")
    assert not compared.regressed and "Too noisy to tell: neck, (total) may be slower in version_1/stages" in str(
        compared
    )
    os.utime("logs/version_0/stages/stages.json", (0, 0))
    assert main(["report", "logs"]) == 0 and capsys.readouterr().out.startswith("version_1/stages")
