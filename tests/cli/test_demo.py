import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_dataperf.cli.main import main
from tests import support


@pytest.mark.slow
def test_the_demo_compares_its_runs_on_everyday_pictures_and_on_large_photographs():
    done = support.run([str(Path(sys.executable).with_name("dataperf")), "demo", "--seconds", "4"])
    assert "Speed-up: " in done.stdout and "data time a step" in done.stdout
    assert done.stdout.count("same samples in the same order, and ended with the same weights") == 2
    assert re.search(r"stock +--fast --cache\n", done.stdout)
    assert re.search(r"Culprit: \S+photographs.py:\d+ decode, in PIL\.\S+ \(cpu_bound", done.stdout)
    assert "x cached" in done.stdout and "the decode cache had" in done.stderr
    assert not list(Path("home").rglob("decoded-*"))
    assert "DataLoader(..., num_workers=" in done.stderr


def picture(path, mode="RGB", size=(90, 60)):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).integers(0, 255, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(path)


def test_pictures_as_people_keep_them(tmp_path, capsys):
    picture(tmp_path / "IMG 1.JPG")
    picture(tmp_path / "été" / "grey.png", "L")
    picture(tmp_path / "print.jpeg", "CMYK")
    picture(tmp_path / "dot.png", "RGBA", (1, 1))
    (tmp_path / "._IMG 1.JPG").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").touch()
    assert main(["demo", "--images", str(tmp_path), "--seconds", "0.3"]) == 0
    output = capsys.readouterr().out
    assert "4 pictures" in output and "Leaving out 2 files" in output and "same samples" in output


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2]], ids=["empty", "cut short"])
def test_a_broken_picture_is_named(tmp_path, capsys, damage):
    picture(tmp_path / "broken.png")
    (tmp_path / "broken.png").write_bytes(damage((tmp_path / "broken.png").read_bytes()))
    assert main(["demo", "--images", str(tmp_path)]) == 2
    assert f"cannot read {tmp_path / 'broken.png'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "does not exist"), (".", "hold no file"), (__file__, "not a folder")]
)
def test_a_wrong_folder_is_refused(capsys, name, message):
    assert main(["demo", "--images", name]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("seconds", ["0", "nan", "soon"])
def test_a_wrong_length_is_refused(capsys, seconds):
    with pytest.raises(SystemExit):
        main(["demo", "--seconds", seconds])
    assert "--seconds: must be a number above 0" in capsys.readouterr().err
