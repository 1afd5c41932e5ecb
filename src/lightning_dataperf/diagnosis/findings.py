"""What a loop's timings alone can show."""

from lightning_dataperf.core.log import duration
from lightning_dataperf.core.report import Finding, LoopReport

HEALTHY_FRACTION = 0.05


def main_loop(loops: dict[str, LoopReport]) -> str | None:
    """The loop that lost the most time to data."""
    return max(loops, key=lambda name: loops[name].data_s, default=None)


def data_is_fine(loops: dict[str, LoopReport]) -> bool:
    return sum(loop.data_s for loop in loops.values()) < HEALTHY_FRACTION * sum(loop.wall_s for loop in loops.values())


def findings(loops: dict[str, LoopReport]) -> list[Finding]:
    """Largest loss first."""
    if data_is_fine(loops):
        return [Finding("compute_bound", "Data is not the bottleneck.", "Faster loading would not speed up this run.")]
    stalls = []
    for name, loop in loops.items():
        lost_s = loop.epoch_start_s - loop.epochs * loop.data_time.p50_s
        if loop.epochs > 1 and lost_s > loop.data_s / 2 and loop.data_fraction >= HEALTHY_FRACTION:
            message = (
                f"Most of the {name} wait is for the first batch of each pass: "
                f"{duration(loop.epoch_start_s / loop.epochs)} on average, {loop.epochs} times."
            )
            advice = "Keep the workers between epochs, and look for slow work in the sampler's `__iter__`."
            stalls.append((lost_s, Finding("epoch_start", message, advice)))
    return [finding for _, finding in sorted(stalls, key=lambda stall: -stall[0])]
