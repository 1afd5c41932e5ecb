"""`dataperf run` on each library's own training loop, with no edit to the script."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.libraries.case import ScriptCase
from tests.libraries.cases import params

SCRIPTS = Path(__file__).parent / "scripts"
STEPS = 12
"""Each script trains for two epochs of six batches, and writes what it saw to `seen.txt`."""


def run_stock(script, data):
    """In a forked process, which saves the imports."""
    sys.argv = [str(SCRIPTS / script), str(data)]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return Path("seen.txt").read_text()


def run_command(script, data, options):
    command = [Path(sys.executable).with_name("dataperf"), "run", *options, SCRIPTS / script, data]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "2"}, check=True)  # As many as the stock run has.
    return Path("seen.txt").read_text(), json.loads(Path("dataperf.json").read_text())


@pytest.fixture
def report_of(case, data, shared):
    """Runs the command with these options, and gives its report if the script saw the stock run's data."""

    def report_of(*options):
        seen, report = shared.once(f"{case.script} run {options}", run_command, case.script, data, options)
        if seen != (stock := shared.once(f"{case.script} stock", run_stock, case.script, data)):
            pytest.fail(f"the script saw {seen}, and not {stock}")  # No known fault may hide this.
        return report

    return report_of


@pytest.mark.parametrize("case", params(ScriptCase, "measured"))
def test_run_counts_the_steps(report_of):
    # A step has no known end if the script never asks for another batch, and is then left out.
    assert report_of()["loops"]["train"]["steps"] in (STEPS - 1, STEPS)


@pytest.mark.parametrize("case", params(ScriptCase, "tuned"))
def test_run_with_tune_tunes(case, report_of):
    report = report_of("--tune")
    assert report["tuned"] and report["loops"]["train"]["steps"] in (STEPS - 1, STEPS)
    assert report["placements"][0]["loader"] == ("train[1]" if "torchio" in case.script else "train")
    assert report["placements"][0]["placement"] == case.placement
