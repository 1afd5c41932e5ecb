"""The built wheel in a new environment, with no extra and with each one alone, running what the README shows for it.

The `dev` extra brings packages that hide a missing requirement, so nothing here may come from this environment.
"""

import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests import interpreter, support

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.xdist_group("installs")]
README = (support.ROOT / "README.md").read_text(encoding="utf-8")
SNIPPETS = dict(re.findall(r"^\| `([\w-]+)` \|[^|]+\| `([^`]+)` \|$", README.partition("## Extras")[2], re.MULTILINE))
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ON_DATAMODULE = """
import lightning, torch
from lightning_dataperf import *

class Model(lightning.LightningModule):
    def training_step(self, batch):
        print("step", {{name: value.ndim for name, value in batch.items() if torch.is_tensor(value)}})

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

if __name__ == "__main__":
    lightning.Trainer(accelerator="cpu", max_steps=2, callbacks=[DataTimeMonitor()]).fit(Model(), {snippet})
"""
SHOWS = {
    "demo": "same samples in the same order",
    "fast": "these kernels ran, with the libraries' exact results: resize",
    "ray": "elastic placement",
    "speech": r"step {.*'audio': 2",
    "video": "48 videos with 1,152 frames",
    "video-cuda12": r"step {.*'frames': 5",
    "video-cuda13": r"step {.*'frames': 5",
    "benchmarks": "Stages of a ResNet-50",
}
SHORTER = {"demo": " --seconds 2", "benchmarks": " --repeats 1"}


def pip(environment, *words):
    command = [environment / "bin/python", "-m", "pip", "install", "-c", support.ROOT / "scripts/constraints.txt"]
    support.run([*command, *words], env=CLEAN, timeout=1000)


def run_in(environment, command):
    settings = {**CLEAN, "PATH": f"{environment / 'bin'}:{os.defpath}", "XDG_CACHE_HOME": str(Path("home").absolute())}
    done = support.run(["bash", "-ec", command], env=settings, timeout=600)
    assert "lightning-dataperf: " not in done.stderr
    return done.stderr + done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, as an installer does."""
    folder = tmp_path_factory.mktemp("wheel")
    support.run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder], cwd=support.ROOT)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    support.run([*build, *folder.glob("*.tar.gz")], cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory, wheel):
    support.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("bare")], env=CLEAN)
    pip(folder, "torch")
    pip(folder, wheel)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def environment(bare, tmp_path):
    """A copy of the bare one without our package. It is hard links, which pip replaces and never edits."""
    shutil.copytree(bare, folder := tmp_path / "environment", symlinks=True, copy_function=os.link)
    support.run([folder / "bin/python", "-m", "pip", "uninstall", "--yes", "lightning-dataperf"], env=CLEAN)
    yield folder
    shutil.rmtree(folder)


def write_inputs(extra):
    """The files that the README's snippets name, written by this environment."""
    if extra == "speech" or extra.startswith("video"):
        example = support.ROOT / f"examples/made_up_{'speech' if extra == 'speech' else 'videos'}.py"
        support.succeeded(interpreter.run([str(example)], support.script_environment()))
    if extra == "speech":
        shutil.copy("made_up/speech/train.jsonl.gz", "cuts.jsonl.gz")
    elif extra.startswith("video"):
        Path("train.txt").write_text("".join(f"{path} 0\n" for path in sorted(Path().glob("made_up/*/train/*/*.mp4"))))
    elif extra == "fast":
        Path("train.py").write_text("from PIL import Image\nImage.new('RGB', (90, 70)).resize((40, 40))")
    elif extra == "ray":  # Too short a loop to ask for remote workers, so it joins no cluster.
        Path("train.py").write_text("import ray, torch\nlist(torch.utils.data.DataLoader(range(3), num_workers=1))")
    elif extra == "benchmarks":
        for name in ("benchmarks", "tests"):
            os.symlink(support.ROOT / name, name)


def test_every_extra_has_a_snippet():
    assert (
        set(SNIPPETS) == set(SHOWS) == set(metadata.metadata("lightning-dataperf").get_all("Provides-Extra")) - {"dev"}
    )


def test_no_extra(bare):
    shutil.copytree(support.ROOT / "examples", "examples")
    given = """
import torch
from lightning import Trainer
from train import Classifier, Data
from lightning_dataperf import *
model, train_loader, example_input = Classifier(), Data().train_dataloader(), torch.ones(1, 3, 32, 32)
model.forward = model.net.forward
loader, photos, random_crop, paths = train_loader, [torch.ones(2)], torch.neg, [__file__]
"""
    inline = re.findall(r"`((?:\w+ = )?\w+\([^`]+\))`", README.partition("## Extras")[0])
    assert len(inline) >= 3
    code = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    Path("examples/snippets.py").write_text("\n".join([given, *code, *inline]))
    assert re.search(r"use DataLoader\(\.\.\., num_workers=[1-9]", run_in(bare, "python examples/snippets.py"))
    _, headline, *others = re.findall(r"```bash\n(.*?)```", README, re.DOTALL)
    said = run_in(bare, f"cd examples && {headline}")
    assert "'.[fast]'" in said and "the decode cache writes to" in said and "lightning-dataperf: " not in said
    shutil.rmtree("lightning_logs")
    said = run_in(bare, "".join(others).replace(" --fail-on-regression", ""))
    assert (
        "num_workers=" in said and "io_bound" in said and "version_1" in said and "<svg" in Path("run.html").read_text()
    )


def test_a_missing_extra_gives_the_command_that_installs_it(bare):
    for extra in ("demo", "video"):
        assert f"pip install '.[{extra}]'" in run_in(bare, f"touch train.txt; ! {SNIPPETS[extra]}")
    attempts = (
        f"try: {SNIPPETS[extra]}\nexcept ImportError as error: print(error)" for extra in ("speech", "video-cuda13")
    )
    Path("attempts.py").write_text("\n".join(["from lightning_dataperf import *", *attempts]))
    assert re.search(r"'\.\[speech\]'.*'\.\[video-cuda13\]'", run_in(bare, "python attempts.py"), re.DOTALL)


@pytest.mark.parametrize("extra", SHOWS)
def test_one_extra_alone(extra, environment, wheel):
    if extra.startswith(("video", "benchmarks")) and not support.HAS_VIDEO:
        pytest.skip("needs Linux")
    pip(environment, f"{wheel}[{extra}]", *["pillow"] * (extra == "fast"))  # The script's own requirement.
    write_inputs(extra)
    command = SNIPPETS[extra] + SHORTER.get(extra, "")
    if extra == "benchmarks":
        command += " || [ $? = 1 ]"  # Runs this short may miss a target.
    elif "DataModule" in command:
        Path("train.py").write_text(ON_DATAMODULE.format(snippet=command))
        command = "python train.py"
    assert re.search(SHOWS[extra], run_in(environment, command), re.DOTALL)


def test_a_git_url(environment):
    for name in ("src", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        os.makedirs("clone", exist_ok=True)
        (shutil.copytree if name == "src" else shutil.copy)(support.ROOT / name, f"clone/{name}")
    for words in ("init", "add .", "-c user.name=test -c user.email=test commit --message=copy"):
        support.run(["git", "-C", "clone", *words.split()])
    pip(environment, f"git+{Path('clone').absolute().as_uri()}")
    shutil.rmtree("clone")
    (package,) = environment.glob("lib/*/site-packages/lightning_dataperf")
    assert all(
        (package / name).exists() for name in ("py.typed", "report/render/page.css", "cli/run/site/sitecustomize.py")
    )
    assert run_in(environment, "dataperf --version").strip() == metadata.version("lightning-dataperf")
