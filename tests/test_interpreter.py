"""The shared interpreter must not hide a script's failure, or carry anything from one script to the next."""

import os
import signal
from pathlib import Path

import pytest

from tests import interpreter, support

pytestmark = pytest.mark.slow
SCRIPT = """
import atexit, os, sys, torch
atexit.register(print, "exited")
print(__name__, sys.argv[1:], os.environ["WORD"], hasattr(torch, "mark"), "lightning_dataperf" in sys.modules)
sys.stdout.flush()
torch.mark = 1
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_a_script_runs_as_in_a_new_interpreter(ending, code):
    Path("script.py").write_text(SCRIPT)
    os.environ["WORD"] = str(code)
    done = interpreter.run(["script.py", ending], support.script_environment())
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (code, code == 1)
    assert done.stdout == f"__main__ {[ending]} {code} False False\n" + "exited\n" * (code >= 0)
