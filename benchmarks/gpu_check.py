"""Runs the CUDA tests and a short benchmark, each part in a process of its own. Exits with 1 if any fails."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parents[1]


class Part(NamedTuple):
    title: str
    limit_s: int
    needs: tuple[str, ...] = ()


PARTS = {
    "tests": Part("CUDA tests", 150, ("pytest", "hypothesis")),
    "wait": Part("Reported wait", 45),
    "pinning": Part("Pinning", 35),
    "memory": Part("Memory", 70),
    "stages": Part("Stage times", 35),
    "resnet": Part("ResNet-50", 120, ("torchvision", "PIL")),
}
"""The limits add up to under eight minutes. But for `tests`, each is a function of `gpu_parts.py`."""


def describe_machine():
    """The heading of the table, and why nothing can run, if so."""
    import torch

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning"))
    found = torch.cuda.is_available()
    device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if found else "No GPU"
    heading = f"{device}; {len(os.sched_getaffinity(0))} cores; Python {platform.python_version()}, {versions}."
    return heading, None if found else "torch finds no CUDA device"


def run_limited(command, limit_s, folder):
    """Its exit code, or `None` if it ran out of time, and its output. No process of it is left."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, start_new_session=True)
        try:
            code = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return code, output.read()


def command_for(name):
    if name == "tests":
        return [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", str(ROOT / "tests/gpu")]
    return [sys.executable, str(ROOT / "benchmarks/gpu_parts.py"), name]


def rows_of(name, obstacle):
    """Each is a title, a result, what is expected, and "ok", "FAILED" or "skipped"."""
    part = PARTS[name]
    missing = [module for module in part.needs if not importlib.util.find_spec(module)]
    if reason := obstacle or (missing and f"not installed: {', '.join(missing)}"):
        return [[part.title, reason, "", "skipped"]]
    print(f"{part.title}...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        code, output = run_limited(command_for(name), part.limit_s, folder)
        written = Path(folder, "rows.json")
        if code == 0 and written.exists():
            return json.loads(written.read_text())
    lines = output.strip().splitlines() or [f"exit code {code}"]
    if code == 0 and name == "tests":
        reasons = dict.fromkeys(re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.MULTILINE))
        return [
            [part.title, "; ".join([lines[-1], *reasons]), "none fails", "ok" if "passed" in lines[-1] else "skipped"]
        ]
    print(output, file=sys.stderr)
    return [[part.title, f"over its limit of {part.limit_s} s" if code is None else lines[-1][:200], "", "FAILED"]]


def table(rows):
    cells = [["Check", "Result", "Expected", "Verdict"], ["---"] * 4, *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    names, (heading, obstacle) = parser.parse_args(arguments).only, describe_machine()
    rows = [row for name in names for row in rows_of(name, obstacle)]
    print(f"\n{heading}\n\n{table(rows)}")
    return int(any(row[-1] == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
