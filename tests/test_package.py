import ast
import graphlib
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import support

LAYERS = ["cli", "callbacks", "speech", "video", "render", "loading", "cache", "stages", "diagnosis", "timing", "core"]


def test_names_load_on_first_use_and_no_extra_loads():
    code = """
import logging, sys
import lightning_dataperf
assert "torch" not in sys.modules
lightning_dataperf.TunedLoader
assert "lightning" not in sys.modules
import lightning.pytorch
from lightning_utilities.core import rank_zero
logger = rank_zero.log
from lightning_dataperf import *
assert rank_zero.log is logger
assert not {"skimage", "lhotse", "av", "nvidia.dali"} & set(sys.modules)
print("fine")
"""
    assert support.run([sys.executable, "-c", code]).stdout == "fine\n"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_those_below_it(layer):
    source = "".join(path.read_text() for path in (support.ROOT / "src/lightning_dataperf" / layer).rglob("*.py"))
    assert set(re.findall(r"from lightning_dataperf\.(\w+)", source)) <= set(LAYERS[LAYERS.index(layer) :])


def test_modules_import_each_other_one_way():
    imports = {}
    for path in (support.ROOT / "src").rglob("*.py"):
        name = ".".join(path.relative_to(support.ROOT / "src").with_suffix("").parts)
        found = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        imports[name] = {node.module for node in found}
        imports[name] |= {f"{node.module}.{each.name}" for node in found for each in node.names}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("lightning_dataperf.core.log") < order.index("lightning_dataperf.cli.main")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed_outside_the_checkout(source):
    """The new environment borrows this one's libraries. A plain folder on the path brings no editable install along."""
    shutil.copytree(support.ROOT / "src", "copy/src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(support.ROOT / name, "copy")
    support.run([sys.executable, "-m", "venv", "--without-pip", "new"])
    site = Path(sysconfig.get_path("purelib", vars={"base": Path("new").absolute()}))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip, options = ["new/bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        support.run([*pip, "wheel", *options, "./copy"])
        target = str(next(Path().glob("*.whl")))
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test commit --message=copy"):
            support.run(["git", "-C", "copy", *words.split()])
        target = f"git+{Path('copy').absolute().as_uri()}"
    support.run([*pip, "install", *options, "--ignore-installed", target])
    shutil.rmtree("copy")
    found = support.run(["new/bin/python", "-c", "import lightning_dataperf; print(lightning_dataperf.__path__[0])"])
    assert found.stdout.strip() == str(site / "lightning_dataperf")
    assert {"py.typed", "render/page.css", "cli/run/site/sitecustomize.py"} <= {
        os.path.relpath(path, found.stdout.strip()) for path in site.rglob("*")
    }
    assert "cached" in support.run(["new/bin/dataperf", "demo", "--seconds", "1"]).stdout
