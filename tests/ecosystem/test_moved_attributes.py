"""A later Lightning may move any of its internals. Here our side looks for each under a name that is not there."""

import ast
import inspect
import warnings

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_dataperf.compat import lightning
from lightning_dataperf.util.log import FallbackWarning
from tests.ecosystem.support import KINDS, callbacks, fit

SOURCE = inspect.getsource(lightning)
PRIVATE = {node.attr for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Attribute)}
PRIVATE = {name for name in PRIVATE if name[0] == "_" and name[1] != "_"} - {"_getframe", "_torn_down", "_iterator"}
UNDOCUMENTED = {
    "epoch_loop",
    "val_loop",
    "batch_progress",
    "max_batches",
    "flattened",
    "launcher",
    "process_dataloader",
}
UNDOCUMENTED |= {
    "setup_data",
    "on_run_start",
    "advance",
    "_on_before_fetch",
    "_evaluation_step",
    "update_train_step_metrics",
}


class Moved(ast.NodeTransformer):
    def __init__(self, name):
        self.name = name

    def visit_Attribute(self, node):
        node.attr += "_moved" * (node.attr == self.name)
        return self.generic_visit(node)

    def visit_Constant(self, node):
        return ast.Constant(f"{self.name}_moved") if node.value == self.name else node


def move(monkeypatch, name):
    tree, changed = ast.fix_missing_locations(Moved(name).visit(ast.parse(SOURCE))), {}
    exec(compile(tree, lightning.__file__, "exec"), changed)
    for key, value in vars(lightning).items():
        if inspect.isfunction(value) and value.__module__ == lightning.__name__:
            monkeypatch.setattr(lightning, key, changed[key])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_run_goes_on_with_the_same_batches(kind, monkeypatch):
    def whole_and_resumed(folder, make_callbacks):
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
        options = {"enable_checkpointing": True, "logger": CSVLogger(folder), "max_steps": 5, "val_check_interval": 3}
        return [
            fit(kind, *make_callbacks(), saving, resume=resume, **options) for resume in (None, f"{folder}/step=4.ckpt")
        ]

    expected, warned = whole_and_resumed("plain", list), set()
    for name in sorted(PRIVATE | UNDOCUMENTED):
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            move(patch, name)
            assert whole_and_resumed(name, callbacks) == expected, name
        warned |= {name for each in caught if each.category is FallbackWarning and name in str(each.message)}
    assert warned >= {"epoch_loop", "_logger_connector", "batch_progress", "setup_data", "advance"}
