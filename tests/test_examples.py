"""Every example, every config and every snippet in the README, as a reader would type them."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests import support
from tests.ecosystem.support import data

EXAMPLES = support.ROOT / "examples"
TUNED = r"use DataLoader\(\.\.\., num_workers=[1-9]"
LEARNED = r"accuracy: (0\.[89]|1\.0)"
SHOWS = {
    "cached_pairs.py": r"num_workers=.*hits=[1-9]",
    "cached_photographs.py": r"num_workers=.*hits=[1-9]",
    "clip_classifier.py": LEARNED,
    "ddp_loop.py": rf"{TUNED}.*100 steps on each rank",
    "fabric_loop.py": rf"{TUNED}.*100 steps on each rank",
    "language_id.py": LEARNED,
    "mmengine_runner.py": rf"{TUNED}.*\[200/200\]",
    "plain_loop.py": TUNED,
    "trainer.py": TUNED,
    "yolo_stages.py": r"(bfloat16 [^\n]*× [^\n]* 0\.99\d+.*){9}",
    "configs/auto_pin_memory.yaml": "AutoPinMemory|pinn",
    "configs/data_time_monitor.yaml": r"io_bound: .*train\.py:\d+ __getitem__",
    "configs/speech.yaml": r"en +400 +[\d.]+ +50\.0%.*max_epochs=2` reached",
    "configs/stage_profiler.yaml": r"\nfeatures .*\nhead ",
    "configs/video.yaml": r"288 clips.*max_epochs=3` reached",
    "configs/worker_tuner.yaml": TUNED,
}
RUN_BY_THE_OTHERS = {"cli.py", "made_up_speech.py", "made_up_videos.py", "train.py"}
README = (support.ROOT / "README.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def checkout(isolated):
    shutil.copytree(EXAMPLES, "examples")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def shell(commands):
    done = support.run(["bash", "-ec", "\n".join(commands)])
    assert "lightning-dataperf: " not in done.stderr
    return done.stderr + done.stdout


def test_no_example_is_left_out():
    assert {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.*") if path.suffix != ".pyc"} == {
        *SHOWS,
        *RUN_BY_THE_OTHERS,
    }


@pytest.mark.parametrize("name", SHOWS)
def test_an_example_shows_what_it_is_for(name):
    if name in ("clip_classifier.py", "configs/video.yaml") and not support.HAS_VIDEO:
        pytest.skip("needs the video extra")
    commands = re.findall(r"^(?:# |(?=torchrun))((?:python|torchrun) .*)", (EXAMPLES / name).read_text(), re.MULTILINE)
    assert re.search(SHOWS[name], shell(commands or [f"python examples/{name}"]), re.DOTALL)


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_readmes_commands():
    """.ci/run runs the two that set everything up."""
    setting_up, *others = snippets("bash")
    for line in setting_up.splitlines():
        assert " ".join(shlex.split(line, comments=True)) in (support.ROOT / ".ci/run").read_text()
    said = shell(others)
    assert "io_bound" in said and "No regression" in said and "<svg" in Path("run.html").read_text()


@pytest.mark.skipif(not support.HAS_VIDEO, reason="needs the video extra")
def test_the_readmes_code():
    """The names that it leaves to the reader are given here."""
    data("speech"), data("video")
    given = """
import sys
sys.path.insert(0, "examples")
import torch
from lightning import Trainer
from train import Classifier, Data
from lightning_dataperf import *
model, train_loader, example_input = Classifier(), Data().train_dataloader(), torch.ones(1, 3, 32, 32)
model.forward = model.net.forward
loader, photos, random_crop, paths = train_loader, [torch.ones(2)], torch.neg, ["list.txt"]
"""
    inline = re.findall(r"`((?:\w+ = )?\w+\([^`]+\))`", README.partition("## Speed")[0])
    assert len(inline) >= 5
    Path("snippets.py").write_text("\n".join([given, *snippets("python"), *inline]))
    assert re.search(TUNED, shell(["python snippets.py"]))


@pytest.mark.parametrize(
    "page", [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))], ids=os.path.basename
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
