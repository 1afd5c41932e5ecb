"""Runs every benchmark and prints the tables in docs/performance.md. Exits with 1 if a target is missed."""

import argparse
import itertools
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

import cache
import diagnosis
import lightning
import monitor
import speech
import stages
import torch
import video
import workloads
from harness import apart, mark, print_table

STOCK = [(0, False)] + [(workers, persistent) for workers in (1, 2, 4, 8, 16) for persistent in (False, True)]
STEADY_TARGETS = {"large": 3.0, "jpeg": 1.5}
STEADY_TARGET, WHOLE_TARGET, COST_TARGET_S = 0.95, 0.85, 50e-6
FINALISTS = 2


def timed(name, folder, seconds, workers, persistent=False, tuned=False):
    return workloads.measure(workloads.WORKLOADS[name](folder), folder, seconds, workers, persistent, tuned)


def compare(name, folder, options):
    """Screen every stock setting, then run the best two and ours in turn."""
    screened = {setting: apart(timed, name, folder, options.screen_seconds, *setting)["whole"] for setting in STOCK}
    print(f"{name}, screening:", {setting: round(rate, 1) for setting, rate in screened.items()}, file=sys.stderr)
    finalists = sorted(STOCK, key=screened.get, reverse=True)[:FINALISTS]
    entrants = [(*setting, False) for setting in finalists] + [(0, False, True), (16, False, True)]
    runs = {entrant: [] for entrant in entrants}
    for repeat in range(options.repeats):
        for entrant in entrants[repeat % len(entrants) :] + entrants[: repeat % len(entrants)]:
            runs[entrant].append(apart(timed, name, folder, options.seconds, *entrant))
            print(f"{name}, {entrant}: {runs[entrant][-1]}", file=sys.stderr)
    return runs


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def loading_row(name, runs):
    stock = {entrant: results for entrant, results in runs.items() if not entrant[2]}
    best = max(stock, key=lambda entrant: median(stock[entrant], "steady"))
    cells = [name, f"{best[0]}{', persistent' if best[1] else ''}", f"{median(stock[best], 'steady'):.1f}"]
    met = True
    for figure, target in (("steady", STEADY_TARGETS.get(name, STEADY_TARGET)), ("whole", WHOLE_TARGET)):
        peer = max(median(results, figure) for results in stock.values())
        for start in (0, 16):
            ours = runs[start, False, True]
            ratios = sorted(run[figure] / peer for run in ours)
            ratio = median(ours, figure) / peer
            met &= ratio >= target
            cells.append(f"{ratio:.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f}){mark(ratio >= target)}")
    cells.append(" / ".join(f"{median(runs[start, False, True], 'workers'):g}" for start in (0, 16)))
    return cells, met


def monitor_rows(folder):
    for loader, delay_s in itertools.product(monitor.LOADERS, monitor.DELAYS_S):
        seen = apart(monitor.accuracy, folder, delay_s, loader)
        error_s = seen["reported_s"] - seen["injected_s"]
        met = abs(error_s) <= max(0.03 * seen["injected_s"], 0.0005)
        result = f"{seen['reported_s'] * 1e3:.2f} ms ({error_s * 1e3:+.2f} ms){mark(met)}"
        yield [f"{seen['injected_s'] * 1e3:.2f} ms injected into {loader}", result, "within 3% or 0.5 ms"], met
    seen = apart(monitor.cost, folder)
    met = seen["cost_s"] <= COST_TARGET_S
    result = f"{seen['cost_s'] * 1e6:.0f} µs, on an empty step of {seen['empty_step_s'] * 1e6:.0f} µs"
    yield ["Cost a step", result + mark(met), "50 µs or less"], met


def main():
    everything = [*workloads.WORKLOADS, "monitor", "diagnosis", "peers", "cache", "speech", "video", "stages"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--seconds", type=float, default=30, help="length of each measured run (default: 30)")
    parser.add_argument("--screen-seconds", type=float, default=4, help="length of each screening run (default: 4)")
    parser.add_argument("--repeats", type=int, default=3, help="measured runs of each setting (default: 3)")
    options = parser.parse_args()
    if min(options.seconds, options.screen_seconds, options.repeats) <= 0:
        parser.error("--seconds, --screen-seconds and --repeats must be above 0")
    print(
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, lightning {lightning.__version__}"
    )
    met = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(workloads.write_images, folder)
        if names := [name for name in workloads.WORKLOADS if name in options.only]:
            header = ["Workload", "Best stock workers", "Its steps/s", "Steady, from 0", "Steady, from 16"]
            header += ["Whole run, from 0", "Whole run, from 16", "Workers chosen"]
            met &= print_table(header, (loading_row(name, compare(name, folder, options)) for name in names))
        if "monitor" in options.only:
            met &= print_table(["Monitor", "Result", "Target"], monitor_rows(folder))
        if "diagnosis" in options.only:
            met &= print_table(["Loading", "Cost to a 60 s run"], diagnosis.cost_rows(folder, options.repeats))
        if "peers" in options.only:
            met &= print_table(["Tool", "Cost a step"], diagnosis.step_cost_rows(folder, options.repeats))
            header = ["Planted", "Our first finding", "SimpleProfiler's longest action", "TraceML's verdict"]
            met &= print_table(header, diagnosis.verdict_rows(folder))
        if "cache" in options.only:
            header = ["Pictures", "Figure", "Ours", "Peer", "Result", "Target"]
            met &= print_table(header, cache.rows(folder, options.repeats))
        if "speech" in options.only:
            header = ["Cuts", "Figure", "Ours", "The recipe", "Result", "Target"]
            met &= print_table(header, speech.rows(folder, options.repeats))
        if "video" in options.only:
            header = ["Videos", "Figure", "Ours", "DALI's reader", "Result", "Target"]
            met &= print_table(header, video.rows(folder, options.repeats))
        if "stages" in options.only:
            met &= print_table(["Stages of a ResNet-50", "Result", "Target"], stages.rows(options.repeats))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
