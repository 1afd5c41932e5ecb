"""Each way in which a script can end. These interpreters import no torch, and so start at once."""

import subprocess
import sys

import pytest

from lightning_dataperf.cli.run.exit_code import ExitCode
from lightning_dataperf.process.patches import Patches

WATCH = """
import atexit, sys
from lightning_dataperf.cli.run.exit_code import ExitCode
from lightning_dataperf.process.patches import Patches
atexit.register(lambda watch=ExitCode(Patches()): print(watch.failed))
"""


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "sys.exit()",
        "sys.exit(3)",
        "sys.exit('')",
        "sys.exit(0.0)",
        "from sys import exit; exit(2)",
        "raise SystemExit",
        "raise SystemExit(0)",
        "raise SystemExit(1)",
        "raise SystemExit('out of data')",
        "quit(1)",
        "import argparse; argparse.ArgumentParser().error('no')",
        "try: sys.exit(1)\nexcept SystemExit as error: error.code",
        "try: sys.exit(1)\nexcept SystemExit as error: error.code = 0; raise",
        "import threading; threading.Thread(target=sys.exit, args=(1,)).start()",
    ],
)
def test_it_agrees_with_the_real_exit_code(ending):
    ours, stock = (
        subprocess.run([sys.executable, "-c", start + ending], capture_output=True, text=True)
        for start in (WATCH, "import sys\n")
    )
    assert (ours.returncode, ours.stderr, ours.stdout) == (
        stock.returncode,
        stock.stderr,
        f"{bool(stock.returncode)}\n",
    )


def test_removing_it_restores_python():
    before = sys.exit, SystemExit.code, vars(SystemExit)["code"]
    with Patches() as patches:
        ExitCode(patches)
    assert (sys.exit, SystemExit.code, vars(SystemExit)["code"]) == before
