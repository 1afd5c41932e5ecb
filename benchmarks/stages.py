"""The stage profiler on a ResNet-50: how true its times are, what it finds, and what it costs beside torch's own.

The input is 1x3x224x224. An attempt has 20 passes, in a process of its own. The sum's target is for every attempt, and
the planted rows compare each of those with two changed ones.
"""

import statistics
import time

import torch
from harness import apart, mark
from torch import nn

from lightning_dataperf import compare_stages, profile_stages

PASSES, PAIRS = 20, 4


def conv(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = conv(inputs, width, 1), conv(width, width, 3, stride), conv(width, 4 * width, 1)
        self.path = nn.Sequential(layers[0], nn.ReLU(True), layers[1], nn.ReLU(True), layers[2])
        self.skip = conv(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, features):
        return (self.path(features) + self.skip(features)).relu_()


def resnet():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(), 64
    model.stem = nn.Sequential(conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    for number, depth in enumerate((3, 4, 6, 3)):
        width = 64 << number
        rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
        model.add_module(f"layer{number + 1}", nn.Sequential(Bottleneck(inputs, width, 1 + bool(number)), *rest))
        inputs = 4 * width
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    return model.eval(), torch.randn(1, 3, 224, 224)


def sort(module, inputs, output):
    output.flatten().repeat(4).sort()


def round_off(module, inputs, output):
    return (output / output.abs().max() * 4).round() * output.abs().max() / 4


def attempt(planted=None):
    model, frames = resnet()
    if planted:
        model.layer3.register_forward_hook(planted)
    began = time.perf_counter()
    return profile_stages(model, frames, passes=PASSES), time.perf_counter() - began


@torch.no_grad()
def torchs_own():
    """The same passes, with a table of ops by shape and no stages."""
    model, frames = resnet()
    began = time.perf_counter()
    for _ in range(3):
        model(frames)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(PASSES):
            model(frames)
    profiler.key_averages(group_by_input_shape=True).table()
    return time.perf_counter() - began


def rows(repeats):
    """Each attempt has a process of its own, as in CI."""
    plain, spent = zip(*(apart(attempt) for _ in range(PAIRS * repeats + 1)), strict=True)
    ratios = sorted(report.total.time_s / report.unprofiled_s for report in plain)
    met = ratios[0] >= 0.9 and ratios[-1] <= 1.1
    result = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f}){mark(met)}"
    yield ["The stages' sum, against the unprofiled pass", result, "0.9 to 1.1"], met
    alarms = [compare_stages(one, other).regressed for one in plain for other in plain if one is not other]
    yield (
        ["Regressions between identical attempts", f"{sum(alarms)} of {len(alarms)}{mark(not any(alarms))}", "0"],
        not any(alarms),
    )

    def slow_op(compared):
        return [(row.stage, row.ops[0][0]) for row in compared if row.regressed] == [("layer3", "aten::sort")]

    for title, planted, found in (
        ("A planted sort: its stage alone, and the op", sort, slow_op),
        ("Planted rounding: its stage is the first to drift", round_off, lambda each: each.first_drift == "layer3"),
    ):
        later = [apart(attempt, planted)[0] for _ in range(repeats)]
        hits = [found(compare_stages(one, other)) for one in plain for other in later]
        yield [title, f"{sum(hits)} of {len(hits)}{mark(all(hits))}", "all"], all(hits)
    ours, peer = statistics.median(spent), statistics.median(apart(torchs_own) for _ in range(repeats))
    yield ["Time to a table, against `torch.profiler`'s own", f"{ours:.2g} s against {peer:.2g} s", ""], True
