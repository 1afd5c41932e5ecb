"""The logic of `scripts/gpu_check.sh`, on the simulated device."""

import sys

import pytest
import torch

from benchmarks import gpu_check, gpu_parts
from lightning_dataperf.loader import pinning
from lightning_dataperf.measure.clock import StepClock
from tests import support
from tests.simulated_cuda import SimulatedGpu


@pytest.fixture
def gpu(cuda):
    return SimulatedGpu(cuda)


def verdicts(rows):
    return [row[-1] for row in rows]


def test_the_wait_agrees_with_the_trace_and_the_hosts_own_clock_would_not(gpu, monkeypatch):
    rows = gpu_parts.wait(gpu)
    assert [row[1] for row in rows] == ["67% reported, 66% idle in the trace", "0% reported, 0% idle in the trace"]
    assert verdicts(rows) == ["ok", "ok"]
    monkeypatch.setattr(
        StepClock, "__init__", lambda self, on_step, device=None, inner=StepClock.__init__: inner(self, on_step)
    )
    assert verdicts(gpu_parts.wait(gpu)) == ["FAILED", "FAILED"]


def test_overlapping_kernels_and_those_outside_the_steps_count_once():
    assert gpu_parts.idle_share(
        [(-9, -8.9), (0, 2), (1, 3), (1, 1.1), (5, 5.5), (8, 10), (11, 11.1)], 1
    ) == pytest.approx(0.45)


def test_each_way_of_copying_is_timed_and_a_copy_that_is_not_waited_for_fails(gpu, cuda, monkeypatch):
    rows = gpu_parts.pinning(gpu, (2, 2), 8)
    assert [row[1] for row in rows] == ["10.0 ms"] * 3 and verdicts(rows) == ["ok"] * 3
    monkeypatch.setattr(cuda, "claim", lambda batch, copied: None)
    assert verdicts(gpu_parts.pinning(gpu, (2, 2), 8)) == ["ok", "ok", "FAILED"]


@pytest.mark.parametrize("leaks", [False, True])
def test_memory_is_level_unless_batches_are_kept(gpu, monkeypatch, leaks):
    def keeping(pinner, *arguments, inner=pinning.Pinner.finish):
        batch = inner(pinner, *arguments)
        kept.extend([batch] * leaks)
        return batch

    kept = []
    monkeypatch.setattr(pinning.Pinner, "finish", keeping)
    assert verdicts(gpu_parts.memory(gpu, (2, 2), epochs=4)) == ["FAILED" if leaks else "ok", "ok"]


def test_stage_times_are_set_beside_the_unprofiled_pass(gpu):
    ratio, whole = gpu_parts.stages(gpu, (1, 2, 8, 8))
    assert float(ratio[1].rstrip("×")) > 0 and whole[1].endswith("ms unprofiled")


@pytest.mark.parametrize(
    ("code", "result", "verdict"),
    [
        ('open(\'rows.json\', \'w\').write(\'[["a", "b | c", "d", "ok"]]\')', "b \\| c", "ok"),
        ("raise ValueError('broken')", "ValueError: broken", "FAILED"),
        ("import os; os.abort()", "exit code -6", "FAILED"),
        ("import os, signal; os.fork(); signal.pause()", "over its limit of 1 s", "FAILED"),
    ],
)
def test_a_part_that_crashes_or_hangs_gets_a_row_and_the_others_go_on(monkeypatch, capsys, code, result, verdict):
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: ("A GPU.", None))
    monkeypatch.setattr(gpu_check, "command_for", lambda name: [sys.executable, "-c", code])
    monkeypatch.setitem(gpu_check.PARTS, "wait", gpu_check.Part("Wait", 1 if "pause" in code else 60))
    monkeypatch.setitem(gpu_check.PARTS, "resnet", gpu_check.Part("ResNet", 1, ("no_such_module",)))
    assert gpu_check.main(["--only", "wait", "resnet"]) == (verdict == "FAILED")
    *_, first, second = capsys.readouterr().out.splitlines()
    assert f"| {result} |" in first and first.endswith(f"| {verdict} |")
    assert second == "| ResNet | not installed: no_such_module |  | skipped |"


def test_every_part_exists_and_the_limits_add_up_to_under_eight_minutes():
    assert all(callable(getattr(gpu_parts, name)) for name in gpu_check.PARTS.keys() - {"tests"})
    assert sum(part.limit_s for part in gpu_check.PARTS.values()) <= 460


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_with_no_gpu_each_part_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    done = support.run(["bash", str(support.ROOT / "scripts/gpu_check.sh")])
    assert done.stdout.count("| torch finds no CUDA device |  | skipped |") == len(gpu_check.PARTS)
    [[_, result, _, verdict]] = gpu_check.rows_of("tests", None)
    assert verdict == "skipped" and "needs a CUDA device" in result
