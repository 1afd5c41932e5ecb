"""`dataperf run` on shell scripts, and on programs of other environments."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from lightning_dataperf.report import files
from tests.cli.test_run import DATAPERF, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")


def write(name, text, mode=0o755):
    Path(name).write_text(text)
    Path(name).chmod(mode)


@pytest.fixture
def other():
    """The Python of an environment that lacks us."""
    venv.create("other", symlinks=True)
    return Path("other/bin/python").absolute()


def run_elsewhere(*words):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ours = f"import sys; sys.path[:0] = {sys.path!r}; from lightning_dataperf.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", ours, "run", *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "first_line", "mode"),
    [
        (["sh", "go.sh"], "", 0o644),
        (["go.sh"], "", 0o644),
        (["go.sh"], "#!/bin/sh", 0o644),
        (["./go.sh"], "#!/bin/sh", 0o755),
    ],
)
def test_a_shell_script_keeps_its_output_and_exit_code_and_its_helpers_are_silent(words, first_line, mode):
    write("go.sh", f'{first_line}\nyes | head -n 1\n"{sys.executable}" -c "print(\'$1\')"\nexit 5', mode)
    done = run("--fast", "--cache", *words, "a b")
    assert (done.returncode, done.stdout, done.stderr) == (5, "y\na b\n", "")


def test_python_may_be_named():
    write("train.py", "import sys; print(sys.argv)")
    done = run("python", "train.py", "x", env={"PATH": str(Path(DATAPERF).parent)})
    assert done.stdout == "['train.py', 'x']\n"


def test_a_spawned_child_can_return_the_scripts_own_objects():
    start = "import multiprocessing\nclass Mine: pass\nif __name__ == '__main__':\n"
    pool = "    with multiprocessing.get_context('spawn').Pool(1) as pool: print(pool.apply_async(Mine).get(100))"
    write("train.py", start + pool)
    assert "Mine object" in run("--fast", "--cache", "train.py").stdout


def test_a_program_that_cannot_start_is_refused():
    write("go", "#!/nowhere/sh\n")
    assert (done := run("go")).returncode == 2 and "`#!` line" in done.stderr


def test_a_program_of_another_environment_runs_there_with_one_line(other):
    write(
        "train-it", f"#!{other}\nimport subprocess, sys\nsubprocess.run([sys.executable, '-c', ''])\nprint(sys.prefix)"
    )
    done = run_elsewhere("train-it")
    assert done.stdout == f"{other.parents[1]}\n" and done.stderr.count("\n") == done.stderr.count("unmeasured") == 1


@pytest.mark.slow
def test_a_child_in_another_environment_is_told_only_if_it_trains(other):
    steps = "optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)]); optimiser.step(); optimiser.step()"
    write("train.py", f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); import torch; {steps}")
    done = run_elsewhere("sh", "-c", f"'{other}' -c 'import json'; '{other}' train.py; true")
    assert done.stderr.count("unmeasured") == done.stderr.count("train.py runs unmeasured") == 1


@pytest.mark.slow
def test_only_the_child_that_trains_reports_and_on_standard_error_whatever_logging_is_set_to():
    start = "import logging, sys, torch\nlogging.basicConfig(stream=sys.stdout)\n"  # As Hydra does.
    start += "loader = torch.utils.data.DataLoader(torch.zeros(8), 2)\n"
    write("look.py", start + "next(iter(loader))")
    write("train.py", start + "from lightning_dataperf.util.log import say\nsay('a line of ours')\nlist(loader)")
    done = run("sh", "-c", f"'{sys.executable}' look.py; '{sys.executable}' train.py; true")
    assert done.stdout == "" and done.stderr.count("Report:") == done.stderr.count("a line of ours") == 1
    assert files.load("dataperf.json").loops["train"].steps == 4
