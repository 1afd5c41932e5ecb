"""Each way in which a script can end. These interpreters import no torch, and so start at once."""

import subprocess
import sys
from pathlib import Path

import pytest

from lightning_dataperf.cli.run import script

START = """
import atexit, os, sys
if "WATCH" in os.environ:
    from lightning_dataperf.cli.run import boot
    atexit.register(lambda: open("code.txt", "w").write(repr(boot.exit_code)))
print(sys.argv, sys.orig_argv[1:], sys.path, __name__, __file__, getattr(__spec__, "name", None), type(__loader__))
print(sys.modules["__main__"].__dict__ is globals())
"""


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("pass", None, ["train.py", "-m", "x"]),
        ("sys.exit(3)", 3, ["./train.py"]),
        ("sys.exit(3)", 3, ["-m", "train", "x"]),
        ("raise SystemExit('out of data')", "out of data", ["train.py"]),
        ("try: sys.exit(1)\nexcept SystemExit: pass", None, ["train.py"]),
        ("import threading; threading.Thread(target=sys.exit, args=(1,)).start()", None, ["train.py"]),
        ("raise KeyError(1)", None, ["-m", "train"]),
        ("raise KeyboardInterrupt", None, ["train.py"]),
        ("not Python at all", None, ["train.py"]),
    ],
)
def test_it_ends_as_under_python_itself_and_the_code_is_known(ending, code, words, monkeypatch):
    Path("train.py").write_text(START + ending)
    Path("code.txt").write_text("None")
    stock = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    monkeypatch.setenv("WATCH", "1")
    ours = subprocess.run([sys.executable, script.__file__, *words], capture_output=True, text=True)
    assert (ours.stdout, ours.stderr) == (stock.stdout, stock.stderr)
    assert (ours.returncode, Path("code.txt").read_text()) == (stock.returncode, repr(code))
