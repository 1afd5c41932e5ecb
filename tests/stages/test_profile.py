import copy
import pickle
import random
import sys
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from lightning_dataperf import compare_stages, profile_stages
from lightning_dataperf.stages import samples, selection
from lightning_dataperf.util import generators
from tests import support
from tests.stages.support import STAGES, Detector, calls, frames, profile


def test_each_op_is_in_one_stage_and_the_columns_add_up():
    report = profile()
    assert calls(report.rows) == {
        "stem": {"conv2d": 1, "batch_norm": 1, "relu": 1},
        "blocks.0": {"conv2d": 1},
        "blocks.1": {"dropout": 1, "tanh": 1},
        "head": {"linear": 1},
        "(outside)": {"sin": 1},
    }
    for row in (*report.rows, report.total):
        assert 1 / row.fps_all == pytest.approx(1 / row.fps_matmul_conv + 1 / row.fps_other)
        assert row.fps_all == pytest.approx(2 / sum(op.time_s for op in row.ops))
    (conv,) = (op for op in report.rows[0].ops if op.matmul_conv)
    assert (conv.op, conv.shapes, conv.dtype) == ("aten::conv2d", "2x3x16x16 8x3x3x3 8", "float32")
    assert report.rows[2].fps_matmul_conv == float("inf")


@pytest.mark.parametrize(
    ("stages", "convolutions"),
    [
        ("stem", {"stem": 1, "(outside)": 1}),
        (["blocks.*"], {"blocks.0": 1, "blocks.1": 0, "(outside)": 1}),
        (["blocks"], {"blocks": 1, "(outside)": 1}),
        (["stem", "stem.0"], {"stem.0": 1, "stem": 0, "(outside)": 1}),
        ({"body": ["stem", "blocks.*"], "top": "h*"}, {"body": 2, "top": 0, "(outside)": 0}),
    ],
)
def test_chosen_stages(stages, convolutions):
    found = calls(profile(None, None, stages).rows)
    assert [(stage, ops.get("conv2d", 0)) for stage, ops in found.items()] == list(convolutions.items())


@dataclass
class Boxes:
    corners: torch.Tensor
    more: dict


class Nested(nn.Module):
    def forward(self, x):
        return Boxes(x.exp(), {"a": [x > 0, None, "text"], "b": (x.to_sparse(), x.sum(), x[:0], x * 1j)})


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.unused, self.twice = Nested(), nn.Linear(4, 4), nn.Linear(4, 4)
        self.alias, self.by_hand, self.iterated = self.twice, nn.Sigmoid(), nn.Sequential(nn.ReLU(True), nn.Tanh())

    def forward(self, x, scale=1):
        for layer in self.iterated:
            x = layer(x)
        return self.last(self.by_hand.forward(self.alias(self.twice(x))) * scale)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, 2), lambda x: {"x": x, "scale": 2}])
def test_stages_that_are_shared_iterated_unused_or_nested(form):
    given = -torch.ones(3, 4)
    report = profile(Awkward(), form(given))
    found = calls(report.rows)
    assert list(found) == ["iterated", "twice", "by_hand", "last", "unused", "(outside)"]
    assert [found[name] for name in list(found)[:3]] == [{"relu_": 1, "tanh": 1}, {"linear": 2}, {"sigmoid": 1}]
    assert [sample.shape for sample in report.outputs["last"]] == [[3, 4], [3, 4], [3, 4], [], [0, 4], [3, 4]]
    assert "'unused'" in report.notes[0] and report.rows[0].batch_size == 3 and given.max() == -1
    assert [row.pcc for row in compare_stages(report, report)] == [1, 1, 1, 1, None, 1]


def test_a_wrapper_is_looked_through():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.loss = Detector(), nn.MSELoss()

        def forward(self, batch):
            return self.loss(self.net(batch["frames"]), torch.zeros(2, 8, 16, 5))

    assert list(calls(profile(Task(), {"frames": frames()}).rows)) == [
        *(f"net.{k}" for k in STAGES[:-1]),
        "loss",
        STAGES[-1],
    ]


def test_fused_attention_is_matmul_and_stays_fused():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    ops = profile(nn.Sequential(layer, nn.Identity()), torch.randn(2, 5, 16)).rows[0].ops
    kinds = {op.op: op.matmul_conv for op in ops}
    assert kinds["aten::_native_multi_head_attention"] and not kinds["aten::_transformer_encoder_layer_fwd"]
    assert not kinds["aten::layer_norm"]


def test_autocasts_copies_are_not_convolution():
    with torch.autocast("cpu", cache_enabled=False):
        ops = profile().rows[0].ops
    assert {op.op for op in ops if op.matmul_conv} == {"aten::conv2d"} and "aten::to" in {op.op for op in ops}


class Own(nn.Sequential):
    def forward(self, x):  # In place, torch compiles none of its own classes.
        return self[2](self[1](self[0](x)))


needs_torchscript = pytest.mark.skipif(
    not all(hasattr(getattr(torch, "jit", None), name) for name in ("script", "trace")),
    reason="This torch has no TorchScript.",
)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "way", ["stage", "in place", pytest.param("script", marks=needs_torchscript), "whole", "inductor"]
)
@pytest.mark.slow
def test_compiled(way):
    torch.compiler.reset()
    model = Detector()
    if way == "whole":
        model = torch.compile(model, backend="aot_eager")
    elif way == "in place":
        model.stem = Own(*model.stem)
        model.stem.compile(backend="aot_eager")
    elif way == "script":
        model.stem = torch.jit.script(model.stem)
    else:
        model.stem = torch.compile(model.stem, backend="inductor" if way == "inductor" else "aot_eager")
    report = profile(model, warmup=1)
    assert list(calls(report.rows)) == STAGES and report.rows[0].matmul_conv_s > 0 == report.rows[-1].matmul_conv_s
    assert way == "script" or "(compiled code)" in {op.op for op in report.rows[0].ops}
    assert min(row.pcc for row in compare_stages(profile(), report)) > 0.9999


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_is_one_script_says_so():
    report = profile(torch.jit.trace(Detector().eval(), frames()))
    assert list(calls(report.rows)) == ["(outside)"] and "compiled as a whole" in report.notes[0]


def test_stages_are_found_without_torchscript(monkeypatch):
    monkeypatch.delattr("torch.jit.ScriptModule", raising=False)
    assert list(selection.select(Detector(), None)) == STAGES[:-1]


class Restless(nn.Module):
    def __init__(self, fail_at=None):
        super().__init__()
        self.body, self.table = Detector(), nn.Embedding(4, 4, max_norm=0.1)
        self.register_buffer("seen", torch.zeros(1))
        self.register_buffer("latest", torch.zeros(1))
        self.calls, self.fail_at, self.generator = 0, fail_at, torch.Generator()
        self.memory, self.recent, self.total = {"tracks": ([0], set())}, deque([0], 2), torch.zeros(1)

    def forward(self, x):
        self.seen += 1
        self.total += 1
        self.memory[self.calls] = x
        self.memory["tracks"][0].append(x)
        self.memory["tracks"][1].add(self.calls)
        self.recent.append(x)
        self.calls, self.latest = self.calls + 1, torch.rand(2, generator=self.generator)
        if self.calls == self.fail_at:
            raise KeyError("the user's")
        return self.body(x + torch.rand(1) + random.random() + np.random.rand()), self.table(torch.arange(4))


@pytest.mark.parametrize("fail_at", [None, 1, 3])
def test_profiling_changes_nothing(fail_at):
    model = Restless(fail_at)
    model.body.head.eval()
    model.body(frames()).sum().backward()
    pending = model.body(frames()).sum()
    state, drawn = copy.deepcopy(model.state_dict()), generators.save_all([model.generator])
    gradient, attributes = model.body.head.weight.grad.clone(), [set(vars(module)) for module in model.modules()]
    if fail_at:
        with pytest.raises(KeyError, match="the user's"):
            profile(model)
    else:
        profile(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not generators.moved_since(drawn) and torch.equal(model.body.head.weight.grad, gradient)
    assert [module for module in model.modules() if not module.training] == [model.body.head] and model.calls == 0
    assert [set(vars(module)) for module in model.modules()] == attributes and pickle.dumps(model)
    assert (model.memory, model.recent, model.total) == ({"tracks": ([0], set())}, deque([0]), 0)
    pending.backward()
    assert profile().rows


def test_a_loss_of_precision_is_pinned_to_its_stage():
    model = Detector()
    model.blocks[0].register_forward_hook(lambda module, inputs, output: output.round())
    compared = compare_stages(profile(), profile(model))
    assert compared.first_drift == "blocks.0" and compared[0].pcc == 1 and compared[1].pcc < 0.9
    assert "first drifts at blocks.0" in str(compared)


def test_a_planted_op_is_found_in_its_stage():
    model = Detector()
    model.head.register_forward_pre_hook(lambda module, inputs: torch.rand(100).sort() and None)
    assert [stage for stage, ops in calls(profile(model).rows).items() if "sort" in ops] == ["head"]


def test_dtype_and_memory_format_are_no_change_of_input():
    to = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    compared = compare_stages(profile(None, frames(batch=9)), profile(Detector().to(**to), frames(batch=9).to(**to)))
    assert all(0.999 < row.pcc < 1 for row in compared) and not [note for note in compared.notes if "differs" in note]


@pytest.mark.parametrize(
    ("other", "words", "pccs"),
    [
        (lambda: profile(None, frames(1)), "input differs", 0),
        (lambda: profile(None, frames(batch=3)), "shape 3×3×16×16", 0),
        (lambda: profile(None, None, ["stem", "head"]), "lacks blocks.0, blocks.1", 3),
    ],
)
def test_nothing_unlike_is_compared_silently(other, words, pccs):
    with pytest.warns(UserWarning, match=words):
        compared = compare_stages(profile(), other())
    assert words in str(compared) and sum(row.pcc is not None for row in compared) == pccs


def test_other_weights_are_named():
    model = Detector()
    nn.init.ones_(model.stem[0].weight)
    assert "weights differ" in str(compare_stages(profile(), profile(model)))


def test_samples_are_bounded():
    kept = samples.extend([], [torch.full((5000,), float(number)) for number in range(100)])
    assert [sample.values[0] for sample in kept] == [*range(16), *range(84, 100)] and len(kept[0].values) == 4096


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"stages": ["haed"]}, "Did you mean 'head'"),
        ({"stages": ["zzz"]}, "children are: stem, blocks, head"),
        ({"stages": []}, "`stages` must be"),
        ({"stages": [nn.ReLU()]}, "`stages` must be"),
        ({"stages": {"a": "stem", "b": "s*"}}, "in both 'a' and 'b'"),
        ({"passes": 0}, "`passes`"),
        ({"model": len}, "`model` must be"),
        ({"model": nn.LazyLinear(3)}, "lazy weights"),
        ({"model": nn.Linear(3, 3, device="meta")}, "from_csv"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        profile_stages(**{"model": Detector(), "example_input": frames(), **arguments})


def test_a_running_profiler_is_left_alone():
    with torch.profiler.profile() as theirs, pytest.raises(RuntimeError, match="only one"):
        profile()
    assert theirs.events()


@pytest.mark.slow
def test_it_prints_nothing():
    code = "from tests.stages.support import profile; profile()"
    assert support.run([sys.executable, "-c", code]).stderr == ""


def test_one_new_nan_in_a_large_output_is_a_drift():
    class Spoiling(nn.Module):
        def forward(self, values):
            return values.index_fill(0, torch.tensor([12_345]), torch.nan)

    values = torch.rand(100_000)
    compared = compare_stages(
        *(profile(nn.Sequential(nn.Tanh(), last), values) for last in (nn.Identity(), Spoiling()))
    )
    assert "first drifts at 1, with new NaN" in str(compared) and compared.rows[1].pcc == 0


def test_a_stage_that_is_called_again_is_not_blamed_for_what_it_was_given():
    class Twice(nn.Module):
        def __init__(self, middle):
            super().__init__()
            self.outer, self.middle = nn.Tanh(), middle

        def forward(self, values):
            return self.outer(self.middle(self.outer(values)))

    assert compare_stages(profile(Twice(nn.Identity())), profile(Twice(nn.ReLU()))).first_drift == "middle"


def test_a_list_of_pictures_is_a_batch_of_them():
    class Stacking(Detector):
        def forward(self, pictures):
            return super().forward(torch.stack(pictures))

    assert profile(Stacking(), list(frames(batch=8))).total.batch_size == 8


def test_a_misspelt_argument_and_a_tolerance_in_percent_are_named():
    with pytest.raises(TypeError, match="and also 'msk'"):
        profile(given={"frames": frames(), "msk": None})
    with pytest.raises(ValueError, match="`tolerance` is a fraction"):
        compare_stages("a", "b", tolerance=10)


def test_rows_name_their_modules_class():
    report = profile(stages={"first": ["stem", "blocks.0"], "last": "head"})
    assert [row.module for row in report.rows] == ["Sequential, Conv2d", "Linear", ""]
    assert str(report).splitlines()[3].split()[:2] == ["last", "Linear"]
    assert "blocks.0 (Conv2d)" in str(compare_stages(profile(), profile()))


@pytest.mark.parametrize(
    ("stages", "stage", "expected"),
    [
        (None, "stem", ["stem.*", "blocks.*", "head"]),
        (["stem", "blocks.1"], "blocks.1", ["stem", "blocks.1.*"]),
        ({"a": ["stem", "head"], "b": "blocks.0"}, "a", {"b": ["blocks.0"], "stem": ["stem"], "head": ["head"]}),
        (None, "head", None),
    ],
)
def test_the_stages_that_open_one(stages, stage, expected):
    model = Detector()
    assert selection.opening(model, selection.select(model, stages), stage) == expected
