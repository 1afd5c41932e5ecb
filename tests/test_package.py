import re
import sys

import pytest

from tests import support

LAYERS = ["cli", "callbacks", "speech", "video", "render", "loading", "cache", "stages", "diagnosis", "timing", "core"]
LEARNERS = ["clip_classifier.py", "language_id.py"]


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


@pytest.mark.parametrize("example", sorted((support.ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_examples_run_and_learn_or_get_tuned(example):
    done = support.run([sys.executable, str(example)])
    assert "FallbackWarning" not in done.stderr
    if example.name in LEARNERS:
        assert float(re.search(r"accuracy: ([\d.]+)", done.stdout)[1]) > 0.8
    elif example.name == "yolo_stages.py":
        assert len(re.findall(r"bfloat16 .*× .* 0\.99\d+", done.stdout)) == 9
    else:
        assert "num_workers=" in done.stderr
    assert not example.name.startswith("cached") or re.search(r"hits=[1-9]", done.stdout)
