"""Every example and every config, as a reader would type them. test_installs.py runs the README's snippets."""

import os
import re
import shlex
import shutil
import sys

import pytest

from tests import interpreter, support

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
    "configs/decode_cache.yaml": "the decode cache writes to",
    "configs/exact_resume.yaml": r"max_steps=20` reached(?!.*not exact).*Restored all states.*max_steps=30` reached",
    "configs/fast_loading.yaml": "no kernel",
    "configs/nemo.yaml": r"en\.json +400 +[\d.]+ +50\.0%.*cy\.json +20 +[\d.]+ +12\.5%.*max_epochs=1` reached",
    "configs/speech.yaml": r"en +400 +[\d.]+ +50\.0%.*max_epochs=2` reached",
    "configs/stage_profiler.yaml": r"\nfeatures .*\nhead ",
    "configs/video.yaml": r"288 clips.*max_epochs=3` reached",
    "configs/worker_tuner.yaml": TUNED,
}
RUN_BY_THE_OTHERS = {"cli.py", "input_cfg.yaml", "made_up_speech.py", "made_up_videos.py", "train.py"}
README = (support.ROOT / "README.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def checkout(isolated):
    shutil.copytree(EXAMPLES, "examples")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def shell(commands):
    said = ""
    for command in commands:
        if command.startswith("python "):
            done = support.succeeded(interpreter.run(shlex.split(command)[1:], support.script_environment()))
        else:
            done = support.run(["bash", "-ec", command])
        assert "lightning-dataperf: " not in done.stderr
        said += done.stderr + done.stdout
    return said


def test_no_example_is_left_out():
    assert {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.*") if path.suffix != ".pyc"} == {
        *SHOWS,
        *RUN_BY_THE_OTHERS,
    }


@pytest.mark.parametrize("name", SHOWS)
@pytest.mark.slow
def test_an_example_shows_what_it_is_for(name):
    if name in ("clip_classifier.py", "configs/video.yaml") and not support.HAS_VIDEO:
        pytest.skip("needs the video extra")
    commands = re.findall(
        r"^(?:# |(?=torchrun|dataperf run --tune examples/mm))((?:python|torchrun|dataperf) .*)",
        (EXAMPLES / name).read_text(),
        re.MULTILINE,
    )
    assert re.search(SHOWS[name], shell(commands or [f"python examples/{name}"]), re.DOTALL)


def test_ci_runs_the_readmes_two_commands():
    for line in re.search(r"```bash\n(.*?)```", README, re.DOTALL)[1].splitlines():
        assert " ".join(shlex.split(line, comments=True)) in (support.ROOT / ".ci/run").read_text()


@pytest.mark.parametrize(
    "page", [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))], ids=os.path.basename
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
