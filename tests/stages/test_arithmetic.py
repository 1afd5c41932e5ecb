from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf import compare_stages
from lightning_dataperf.stages import events, rows
from lightning_dataperf.stages.attribution import FORWARD, STAGE, ProfilerEvent, attribute
from lightning_dataperf.stages.correlation import pcc
from lightning_dataperf.stages.rows import is_matmul_conv
from tests.stages.support import scripted

NAMES = ["aten::conv2d", "aten::to", "aten::relu", "aten::lstm", "aten::mm", "mine", f"{STAGE}a", f"{STAGE}b"]
trees = st.recursive(
    st.just([]), lambda inner: st.lists(st.tuples(st.sampled_from(NAMES), st.integers(1, 9), inner), max_size=3)
)


def laid_out(name, own_ns, children, start=0):
    found, end = [], start + own_ns
    for child in children:
        found += (inner := laid_out(*child, end))
        end = inner[0].end_ns
    return [ProfilerEvent(name, 1, start, end), *found]


def nanoseconds(found):
    return {(key[1], op.op): round(op.time_s * 1e9) for key, ops in attribute(found).items() for op in ops}


@given(trees, st.randoms())
def test_every_nanosecond_is_counted_once(children, draw):
    found = laid_out(FORWARD, 1, children)
    wall_ns, found = (
        found[0].end_ns,
        [*found, ProfilerEvent("aten::before", 1, -9, -1), ProfilerEvent("aten::aside", 2, 0, 5)],
    )
    draw.shuffle(found)
    assert sum(nanoseconds(found).values()) == wall_ns


def test_helpers_join_their_op_and_other_work_stands_apart():
    conv = (
        "aten::conv2d",
        1,
        [("aten::to", 2, [("aten::copy_", 4, [])]), ("aten::_convolution", 8, [("aten::empty", 16, [])])],
    )
    lstm = ("aten::lstm", 32, [("aten::mm", 64, []), ("aten::tanh", 128, [])])
    assert nanoseconds(laid_out(FORWARD, 3, [(f"{STAGE}a", 5, [conv]), lstm])) == {
        ("a", "aten::conv2d"): 25,
        ("a", "aten::to"): 6,
        ("a", "(between ops)"): 5,
        ("(outside)", "aten::lstm"): 32,
        ("(outside)", "aten::mm"): 64,
        ("(outside)", "aten::tanh"): 128,
        ("(outside)", "(between ops)"): 3,
    }


def test_on_a_device_only_kernels_count():
    def raw(name, start, length, own=0, linked=0, device="CPU", annotation=False):
        fields = {"name": name, "start_ns": start, "duration_ns": length, "device_type": SimpleNamespace(name=device)}
        fields |= {"correlation_id": own, "linked_correlation_id": linked, "is_user_annotation": annotation}
        fields |= {"start_thread_id": 1, "end_thread_id": 1, "fwd_thread_id": 0, "sequence_nr": -1, "is_async": False}
        fields |= {"shapes": [], "dtypes": []}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in fields.items()})

    trace = [raw("cudaDeviceSynchronize", 1, 1, 3), raw(FORWARD, 0, 100, 1), raw(f"{STAGE}a", 5, 50, 2)]
    trace += [raw("aten::mm", 10, 9, 3), raw("cudaLaunchKernel", 11, 2, 4, 3), raw("aten::relu", 60, 9, 4)]
    trace += [
        raw("gemm", 500, 70, 9, 3, "CUDA"),
        raw("reduce", 570, 7, 10, 3, "CUDA"),
        raw("max", 600, 5, 11, 4, "CUDA"),
    ]
    trace.append(raw("stage", 500, 77, 0, 2, "CUDA", annotation=True))
    assert nanoseconds(events.plain(trace, True)) == {("a", "aten::mm"): 77, ("(outside)", "aten::relu"): 5}
    trace += [raw("nccl:all_gather", 30, 5, 20), raw("ncclDevKernel_AllGather_RING_LL", 700, 900, 21, 20, "CUDA")]
    assert nanoseconds(events.plain(trace, True)) == {
        ("a", "aten::mm"): 77,
        ("(outside)", "aten::relu"): 5,
        ("(communication)", "nccl:all_gather"): 900,
    }


MATMULS = (
    "aten::conv_transpose2d aten::addmm aten::bmm aten::_scaled_mm aten::linear aten::convolution_backward "
    "aten::_scaled_dot_product_flash_attention_for_cpu quantized::conv2d_relu onednn::qlinear_pointwise Matmul "
    "OptimizedConvNew Conv2dDeviceOperation RingJointSDPADeviceOperation ampere_sgemm_64x64 MatMul triton_tem_fused_mm"
)
OTHERS = (
    "aten::upsample_bilinear2d aten::upsample_linear1d aten::linalg_norm aten::cummax aten::gamma ConvertToCHW "
    "HaloDeviceOperation NlpCreateHeadsDeviceOperation triton_poi_fused_convolution_0 aten::_softmax"
)


def test_kinds():
    assert [name for name in f"{MATMULS} {OTHERS}".split() if is_matmul_conv(name)] == MATMULS.split()


def test_outlying_passes_are_left_out_and_rare_ones_are_not():
    def row(times, sizes):
        return rows.averaged("a", [[rows.Op("x", False, "", "", 1, time)] * bool(time) for time in times], sizes)

    assert row([0.1, 2, 2, 90], [4] * 4).fps_all == 2
    assert row([0, 0, 0, 8], [4] * 4).time_s == 2
    assert row([1, 2, 3, 6], [1, 2, 3, 6]).fps_all == 1


@given(st.lists(st.integers(-99, 99), min_size=3, unique=True), st.floats(0.1, 9), st.floats(-9, 9))
def test_pcc_ignores_scale_and_shift(values, scale, shift):
    values = np.array(values, float)
    assert (pcc(values, values * scale + shift), pcc(values, -values)) == pytest.approx((1, -1))


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ([1, 2, 3], [1, 3, 2], 0.5),
        ([0, 0, 0], [0, 0, 0], 1),
        ([1, 2, 3], [0, 0, 0], 0),
        ([1, 2, 3, 4], [1, 2, 3, np.nan], 0),
        ([1, 2, 3, -np.inf], [1, 3, 2, -np.inf], 0.5),
        ([5], [9], 0),
        ([], [], 1),
    ],
)
def test_pcc_where_it_is_awkward(one, other, expected):
    assert pcc(np.array(one, float), np.array(other, float)) == pytest.approx(expected)


BASE = {"ds2": {"conv": 4, "mish": 1}, "neck": {"conv": 2, "cat": 1}, "tiny": {"add": 0.01}}


def test_a_slow_op_is_pinned_to_its_stage():
    later = {"ds2": {"conv": 1.5, "mish": 1}, "neck": {"conv": 2.1, "cat": 1, "sort": 56.9}, "tiny": {"add": 0.05}}
    compared = compare_stages(scripted(BASE, 0.03), scripted(later, 0.04), scripted(BASE))
    assert [(row.stage, row.attempt) for row in compared if row.regressed] == [("neck", "attempt 2")]
    assert [row.speedup for row in compared] == pytest.approx([2, 0.05, 0.2, 1, 1, 1])
    assert compared[1].ops == [("sort", pytest.approx(0.0569))] and compared[1].noise == pytest.approx(0.05)
    assert compared[0].improved and "Regression: neck in attempt 2, at 0.05× the speed: sort +56.9 ms." in str(compared)


@pytest.mark.parametrize(
    ("before", "after", "tolerance", "regressed"),
    [
        ({}, {}, 0.1, True),
        ({}, {}, 0.6, False),
        ({"spread": 0.5}, {}, 0.1, False),
        ({"yardstick_s": [1.0]}, {"yardstick_s": [1.5]}, 0.1, False),
        ({"yardstick_s": [1.0], "threads": 2}, {"yardstick_s": [1.5], "threads": 1}, 0.1, True),
        ({}, {"batch_size": 2}, 0.1, False),
    ],
)
def test_what_counts_as_a_regression(before, after, tolerance, regressed):
    attempts = scripted({"a": {"conv": 2}}, **before), scripted({"a": {"conv": 3}}, **after)
    assert compare_stages(*attempts, tolerance=tolerance).regressed is regressed
