import ast
import graphlib
import re
import sys

import pytest

from tests import support

LAYERS = [
    *("cli", "callbacks", "speech", "video", "stages", "datamodule", "fast", "loader", "kernels", "cache"),
    *("report", "measure", "introspect", "process", "compat", "util"),
]


@pytest.mark.slow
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
    assert order.index("lightning_dataperf.util.log") < order.index("lightning_dataperf.cli.main")
