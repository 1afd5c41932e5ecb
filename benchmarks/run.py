"""Runs every benchmark and prints the tables in docs/performance.md. Exits with 1 if a target is missed."""

import argparse
import functools
import os
import platform
import sys
import tempfile
from pathlib import Path

import cache
import checks
import diagnosis
import lightning
import loading
import monitor
import scale
import soak
import speech
import speech_formats
import stages
import torch
import video
import video_h264
import workloads
from harness import apart, print_table


def main():
    everything = [*workloads.WORKLOADS, "monitor", "diagnosis", "peers", "cache", "speech", "video", "stages"]
    everything += ["speech-formats", "checks", "soak", "scale"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--seconds", type=float, default=30, help="length of each measured run (default: 30)")
    parser.add_argument("--screen-seconds", type=float, default=4, help="length of each screening run (default: 4)")
    parser.add_argument("--repeats", type=int, default=3, help="measured runs of each setting (default: 3)")
    parser.add_argument(
        "--libraries-only", action="store_true", help="in loading, leave out the stock DataLoader and ours from 16"
    )
    options = parser.parse_args()
    if min(options.seconds, options.screen_seconds, options.repeats) <= 0:
        parser.error("--seconds, --screen-seconds and --repeats must be above 0")
    print(
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, lightning {lightning.__version__}"
    )
    met, fewer = True, (options.repeats + 1) // 2  # For the parts whose runs are long.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(workloads.write_images, folder)
        if names := [name for name in workloads.WORKLOADS if name in options.only]:
            header = ["Workload", "Best stock workers", "Its steps/s", "Steady, from 0", "Steady, from 16"]
            header += ["Whole run, from 0", "Whole run, from 16", "Workers chosen"]
            compare = functools.cache(lambda name: loading.compare(name, folder, options))
            if not options.libraries_only:
                met &= print_table(header, (loading.stock_row(name, compare(name)) for name in names))
            print_table(loading.LIBRARIES_HEADER, (loading.libraries_row(name, compare(name)) for name in names))
        if "checks" in options.only:
            met &= print_table(checks.INSPECTION_HEADER, checks.inspection_rows(folder, options.repeats))
            met &= print_table(["Figure", "Result", "Target"], checks.rows(folder, options))
        if "monitor" in options.only:
            met &= print_table(["Monitor", "Result", "Target"], monitor.rows(folder))
        if "diagnosis" in options.only:
            met &= print_table(["Loading", "Cost to a 60 s run"], diagnosis.cost_rows(folder, fewer))
        if "cache" in options.only:
            header = ["Pictures", "Figure", "Ours", "Peer", "Result", "Target"]
            met &= print_table(header, cache.rows(folder, options.repeats))
        if "speech" in options.only:
            header = ["Cuts", "Figure", "Ours", "The recipe", "Result", "Target"]
            met &= print_table(header, speech.rows(folder, options.repeats))
        if "speech-formats" in options.only:
            met &= print_table(speech_formats.HEADER, speech_formats.rows(folder, options.repeats))
        if "video" in options.only:
            header = ["Videos", "Figure", "Ours", "DALI's reader", "Result", "Target"]
            met &= print_table(header, video.rows(folder, options.repeats))
            met &= print_table(video_h264.HEADER, video_h264.rows(folder, options.repeats))
        if "stages" in options.only:
            met &= print_table(["Stages of a ResNet-50", "Result", "Target"], stages.rows(options.repeats))
        if "soak" in options.only:
            met &= print_table(["Soak", "Second tenth", "Last tenth"], soak.rows(folder))
        if "scale" in options.only:
            met &= print_table(["Job", "From", "Time", "Peak memory"], scale.rows(folder, fewer))
        if "peers" in options.only:
            met &= print_table(["Tool", "Cost a step"], diagnosis.step_cost_rows(folder, options.repeats))
            header = ["Planted", "Our first finding", "SimpleProfiler's longest action", "TraceML's verdict"]
            met &= print_table(header, diagnosis.verdict_rows(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
