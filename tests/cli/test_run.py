"""`dataperf run` on scripts that know nothing of us."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_dataperf.cli.main import main
from lightning_dataperf.report import files as report_files
from tests import support

DATAPERF = str(Path(sys.executable).with_name("dataperf"))
SCRIPT = support.script_command("unedited.py")[1]


def run(*words, **options):
    environment = {**support.script_environment(), **options.pop("env", {})}
    return subprocess.run([DATAPERF, "run", *words], env=environment, capture_output=True, text=True, **options)


def saved(version=0):
    return report_files.load(f"lightning_logs/version_{version}/dataperf.json")


def functions(part):
    """Those that were seen in a phase of start-up, or in a loop. How they rank depends on the machine."""
    return {site.where.split()[1] for site in part.sites if site.where}


def slow_rank(report):
    return next((each.evidence["rank"], each.evidence["cause"]) for each in report.findings if each.code == "slow_rank")


@pytest.mark.slow
def test_the_script_keeps_its_arguments_output_and_exit_code_and_is_diagnosed():
    done = run(SCRIPT, "scan", "--tune", "--", "a b", "-m")
    assert (done.returncode, done.stdout) == (7, "['scan', '--tune', '--', 'a b', '-m'] ['DataTimeMonitor']\n")
    report = saved()
    assert "scan" in functions(report.startup.details["dataset"]) and "read" in functions(report.profiles["train"])
    assert report.findings[0].verdict in " ".join(done.stderr.split())
    assert list(report.startup.phases)[:2] == ["imports", "dataset"]
    assert {site.call for site in report.startup.details["imports"].sites} >= {"import torch"}


@pytest.mark.slow
def test_tune_adds_the_tuner_to_a_module():
    done = run("--tune", "--dirpath", "out", "-m", "tests.scripts.unedited", "fit")
    assert done.stdout == "['fit'] ['DataTimeMonitor', 'WorkerTuner', 'AutoPinMemory']\n"
    assert report_files.load("out/dataperf.json").decisions[-1].workers > 0


@pytest.mark.slow
def test_being_installed_changes_no_run():
    code = "import sys, lightning; lightning.Trainer(); print([name for name in sys.modules if 'dataperf.t' in name])"
    assert support.run([sys.executable, "-c", code]).stdout == "[]\n"
    assert not [each for each in support.trainer().callbacks if "dataperf" in type(each).__module__]


@pytest.mark.slow
def test_the_scripts_own_monitor_is_not_doubled():
    assert run(SCRIPT, "own").stdout.endswith("['DataTimeMonitor']\n")
    assert [str(path) for path in Path().rglob("dataperf*.json")] == ["mine/dataperf.json"]


@pytest.mark.slow
def test_under_ddp_the_ranks_compare_their_loaders_and_steps():
    assert run(SCRIPT, "ddp").returncode == 0
    by_data, by_step = saved(0), saved(1)
    assert slow_rank(by_data) == (1, "io_bound") and by_data.ranks[1].cause.where.endswith(" read")
    assert [rank.rank for rank in by_step.ranks] == [0, 1] and by_step.ranks[0].step_where.endswith(" log_images")
    assert by_step.ranks[0].sync_share < by_step.ranks[1].sync_share


@pytest.mark.slow
def test_spawned_ranks_report_the_launchers_start_up_too():
    done = run(SCRIPT, "spawn")
    assert done.returncode == 0 and "Warning: lightning-dataperf" not in done.stderr
    assert slow_rank(saved()) == (1, "io_bound") and "scan" in functions(saved().startup.details["dataset"])


@pytest.mark.slow
def test_a_script_with_no_trainer_gets_start_up_data_time_and_cause():
    done = run("--tune", SCRIPT, "plain")
    assert (done.returncode, done.stdout) == (0, "validated 160 True\n")
    report = report_files.load("dataperf.json")
    assert "scan" in functions(report.startup.details["dataset"]) and "read" in functions(report.profiles["train"])
    assert {name: loop.samples for name, loop in report.loops.items()} == {"train": 160, "val": 160}
    assert [(each.loader, each.placement) for each in report.placements] == [("train", "elastic"), ("val", "elastic")]
    assert "train: elastic placement" in done.stderr and "WorkerTuner" not in done.stderr


@pytest.mark.slow
def test_tune_gives_workers_to_each_rank_of_a_fabric_loop_and_to_loaders_that_are_built_anew():
    ranks = ("torchrun", "--standalone", "--nproc-per-node", "2", "--local-addr", "127.0.0.1")
    done = run("--tune", *ranks, SCRIPT, "fabric")
    assert done.returncode == 0 and "lightning-dataperf: " not in done.stderr, done.stderr
    assert done.stdout.count("the stock order") == 2
    for report in map(report_files.load, ("dataperf.json", "dataperf.rank1.json")):
        assert [(each.loader, each.placement) for each in report.placements] == [("train", "elastic")]
        assert report.decisions[0].workers > 0 and report.loops["train"].samples == 3 * 80


@pytest.mark.slow
def test_a_pass_before_training_is_start_up_zipped_loaders_are_one_step_and_an_exit_code_is_a_failure():
    assert run(SCRIPT, "untidy").returncode == 3
    report = report_files.load("dataperf.json")
    assert "read" in functions(report.startup.details["script"])
    assert (report.status, report.loops["train"].steps, report.loops["train"].samples) == ("failed", 40, 40 * 8)


@pytest.mark.slow
def test_a_loader_with_its_own_iter_is_measured_and_a_raised_exit_is_a_failure():
    assert run(SCRIPT, "subclassed").returncode == 4
    report = report_files.load("dataperf.json")
    assert (report.status, report.loops["train"].steps, report.loops["train"].samples) == ("failed", 10, 160)


@pytest.mark.slow
def test_an_iterator_that_is_never_used_costs_no_step():
    assert run(SCRIPT, "prefetching").returncode == 0
    assert report_files.load("dataperf.json").loops["train"].steps == 10


@pytest.mark.slow
def test_a_peek_costs_no_step_accumulated_batches_share_their_compute_and_rebuilt_loaders_keep_their_name():
    assert run("--tune", SCRIPT, "accumulating").returncode == 0
    report = report_files.load("dataperf.json")
    assert (report.loops["train"].steps, [each.loader for each in report.placements]) == (40, ["train", "val"])
    timeline = report.loops["train"].timeline
    assert all(step_s - data_s > 0.009 for step_s, data_s in zip(timeline.step_s, timeline.data_s, strict=True))


@pytest.mark.slow
def test_a_new_iterator_in_each_step_is_named():
    assert run(SCRIPT, "restarting").returncode == 0
    assert any("`iter(loader)` for each batch" in each.detail for each in report_files.load("dataperf.json").findings)


@pytest.mark.slow
def test_plain_ranks_under_torchrun():
    done = run("torchrun", "--standalone", "--nproc-per-node", "2", "--local-addr", "127.0.0.1", SCRIPT, "plain-ranks")
    assert done.returncode == 0 and "no report" not in done.stderr, done.stderr
    assert slow_rank(report_files.load("dataperf.json")) == (1, "io_bound")
    assert sorted(path.name for path in Path().glob("*.json")) == ["dataperf.json", "dataperf.rank1.json"]


def test_python_looks_as_it_does_without_us(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.theirs = 'ran'")
    Path("show.py").write_text(
        "import sys\nprint(theirs, __name__, sys.argv, sys.path, 'torch' in sys.modules, input())\nraise KeyError(1)"
    )
    options = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "input": "typed"}
    ours = run("show.py", "x", **options)
    options["env"] = {**os.environ, **options["env"]}
    plain = subprocess.run([sys.executable, "show.py", "x"], capture_output=True, text=True, **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)
    assert plain.stdout.startswith("ran __main__")


@pytest.mark.slow
def test_ctrl_c_in_a_long_start_up_says_where_it_was():
    Path("stuck.py").write_text(
        "import time, torch\ndef scan():\n    time.sleep(2)\n    print(flush=True)\n    time.sleep(200)\nscan()"
    )
    with subprocess.Popen([DATAPERF, "run", "stuck.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        assert b"stuck.py:3 scan" in job.communicate()[1]
    assert job.returncode == -signal.SIGINT
    assert json.loads(Path("dataperf.json").read_text())["status"] == "interrupted"


def test_a_script_that_loads_nothing_is_told_so():
    Path("idle.py").write_text("print('hello')")
    done = run("idle.py")
    assert done.stdout == "hello\n" and "used no DataLoader" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["-m"], "needs a script"),
        (["trian.py"], "trian.py does not exist"),
        (["--dirpath", SCRIPT, SCRIPT], "--dirpath must be a folder"),
    ],
)
def test_a_wrong_command_is_refused(capsys, words, message):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_that_takes_no_step_still_gets_a_report_of_its_start_up():
    Path("train.py").write_text("import torch")
    assert "no step was timed" in support.succeeded(run("train.py")).stderr
    report = report_files.load("dataperf.json")
    assert report.status == "finished" and not report.loops and "imports" in report.startup.phases
