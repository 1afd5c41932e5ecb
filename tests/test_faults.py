"""Seeded faults, with everything of ours switched on. Each run is held against one with no fault and no callback."""

import contextlib
import gc
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
from torch.utils.data import DataLoader, get_worker_info

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader.sources import no_workers
from lightning_dataperf.process import checking
from lightning_dataperf.report.files import load
from tests import interpreter, support
from tests.ecosystem.support import EVERY_KIND, KINDS, callbacks, fit

pytestmark = pytest.mark.filterwarnings("ignore:.*Checkpoint directory")
SEEDS = range(3)


class Killing(pl.Callback):
    def __init__(self, seed):
        self.draw, self.killed = random.Random(seed), 0
        self.steps = self.draw.sample(range(1, 11, 3), 2)

    def on_train_batch_start(self, trainer, *args):
        """If the last one killed has no successor yet, a later step does it."""
        if self.killed < sum(trainer.global_step >= step for step in self.steps) and (running := support.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.draw.choice(running).kill()
                self.killed += 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["loader", "speech"])
def test_workers_are_killed(kind, seed):
    killing = Killing(seed)
    assert fit(kind, *callbacks(), killing) == fit(kind) and killing.killed == 2


class Troubled(support.Features):
    """One sample fails once, half-way through its batch."""

    def __init__(self, seed, fault):
        super().__init__()
        self.bad, self.fault = random.Random(seed).randrange(len(self)), fault

    def sample(self, index):
        if index == self.bad and self.fault == "raises":
            raise LookupError(index)
        if index == self.bad and get_worker_info() and not checking.active and not os.path.exists("happened"):
            os.mkdir("happened")  # A file would keep this loader out of the workers.
            time.sleep(600) if self.fault == "hangs" else os.kill(os.getpid(), signal.SIGKILL)
        return super().sample(index)


def train_on(dataset, *given):
    support.seed()
    model = support.Net()
    with pytest.raises(LookupError) if getattr(dataset, "fault", None) == "raises" else contextlib.nullcontext():
        support.trainer(*given, max_epochs=2).fit(model, DataLoader(dataset, 4, shuffle=True))
    return model.seen, support.weights(model)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", ["dies", "hangs"])
@pytest.mark.slow
def test_a_sample_kills_or_hangs_its_worker(fault, seed, monkeypatch):
    monkeypatch.setattr(no_workers, "PATIENCE_S", 0.5)
    assert train_on(Troubled(seed, fault), *callbacks()) == train_on(support.Features()) and os.path.exists("happened")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sample_raises(seed):
    assert train_on(Troubled(seed, "raises"), *callbacks()) == train_on(Troubled(seed, "raises"))
    assert load("dataperf.json").status == "failed"


class CtrlC:
    """A real SIGINT, so many lines into the code that starts workers, stops them and takes their batches."""

    def __init__(self, lines, places=("/executors/", "process/child")):
        self.lines, self.places, self.pid = lines, places, os.getpid()

    def __call__(self, frame, event, argument):
        place = f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
        if os.getpid() != self.pid or not any(part in place for part in self.places):
            return None
        self.lines -= event == "line"
        if not self.lines:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return self


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_ctrl_c_during_a_handover(seed, monkeypatch):
    support.retune(monkeypatch, every=1)
    draw, whole = random.Random(seed), list(range(48))
    gc.collect()
    descriptors = psutil.Process().num_fds()
    for lines in draw.sample(range(1, 900), 20):
        seen = []
        with TunedLoader(DataLoader(support.Numbers(), 2)) as loader:
            sys.settrace(CtrlC(lines))
            try:
                with pytest.raises(KeyboardInterrupt):
                    seen.extend(index for batch in loader for index in batch.tolist())
            finally:
                sys.settrace(None)
            assert seen == whole[: len(seen)] and support.column(loader) == whole, lines
        assert not support.children(), lines
    del loader
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors + 1


@pytest.mark.parametrize("function", ["launchers.py:close", "processes.py:close", "processes.py:_adjust_workers"])
@pytest.mark.forks
@pytest.mark.slow
def test_ctrl_c_at_any_line_of_stopping_a_worker_leaves_none(function, monkeypatch):
    support.retune(monkeypatch, every=1)
    for lines in range(1, 25):
        with TunedLoader(DataLoader(support.Numbers(), 2)) as loader:
            sys.settrace(CtrlC(lines, [function]))
            try:
                with pytest.raises(KeyboardInterrupt):
                    list(loader)
            finally:
                sys.settrace(None)
        assert not support.children(), lines


@pytest.mark.forks
def test_ctrl_c_inside_a_fork_leaves_no_worker(monkeypatch):
    def interrupted_fork():
        if pid := fork():
            signal.raise_signal(signal.SIGINT)
        return pid

    fork = os.fork
    monkeypatch.setattr(os, "fork", interrupted_fork)
    with pytest.raises(KeyboardInterrupt):
        list(TunedLoader(DataLoader(support.Numbers(), 2), min_workers=1))
    assert not support.children()


def ended(kind, step, devices):
    command = support.script_command("faulty.py", "ends", kind, step, devices)
    assert interpreter.run(command[1:], support.script_environment()).returncode
    ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(devices)]
    family = []
    for pid in sum((rank["family"] for rank in ranks), []):
        with contextlib.suppress(psutil.NoSuchProcess):
            family.append(psutil.Process(pid))
    assert not support.survivors(family) and load("dataperf.json").status != "finished"
    return [batch for together in zip(*(rank["seen"][:step] for rank in ranks), strict=True) for batch in together]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_parent_is_killed_in_a_step(kind):
    step = random.Random(kind).randrange(2, 11)
    before, whole = ended(kind, step, 1), fit(kind)[0]
    if kind == "loader":  # A stock sampler cannot resume. The cache that was being filled must still be right.
        assert before == whole[:step] and fit(kind, *callbacks())[0] == whole
    else:
        assert before + fit(kind, *callbacks(), resume="last.ckpt")[0] == whole


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.slow
def test_one_rank_stops_early(kind):
    whole = sum(fit(kind, max_epochs=4)[0], [])
    before = sum(ended(kind, random.Random(kind).randrange(2, 3 + 3 * (kind == "speech")), 2), [])
    together = before + sum(fit(kind, *callbacks(), resume="last.ckpt")[0], [])
    assert len(together) > len(before) > 0 and together == whole[: len(together)]


MOUNTS = {
    "few descriptors": "true",
    "small shared memory": "mount -t tmpfs -o size=256k tmpfs /dev/shm",
    "a full disk": "mount -t tmpfs -o size=4k tmpfs disk && head -c 4096 /dev/zero > disk/filler",
    "a read-only disk": "mount -t tmpfs -o ro tmpfs disk",
}


@pytest.mark.parametrize("fault", MOUNTS)
@pytest.mark.slow
def test_256_descriptors_and_little_else(fault):
    """The logs, the cache and the indexes are all on `disk`. The mounts are private to the run."""
    os.mkdir("disk")
    private = [] if fault == "few descriptors" else ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(shlex.join([*private, "sh", "-c", MOUNTS[fault]]), shell=True).returncode:
        pytest.skip("needs `unshare` and user namespaces")
    expected = {kind: list(fit(kind)) for kind in EVERY_KIND} | {"large": [list(range(48)), 8]}
    script = shlex.join(support.script_command("faulty.py", "starved", "disk/logs"))
    settings = "PYTHONWARNINGS=always LIGHTNING_DATAPERF_CACHE_DIR=disk/cache"
    done = support.run([*private, "sh", "-c", f"{MOUNTS[fault]} && {settings} {script}"])
    assert json.loads(Path("seen.json").read_text()) == expected
    assert ("lightning-dataperf: " in done.stderr) == ("disk" in fault)
