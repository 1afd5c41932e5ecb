"""Remote workers on a real Ray cluster, with a head that has no CPUs and nodes that have one each.

A scripted policy asks for the workers, and each test waits for what it needs to see, so none depends on speed.
"""

import contextlib
import importlib
import json
import os
import random
import re
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from lightning_dataperf import DecodeCache, ExactResume, FastLoading, TunedLoader, WorkerTuner
from lightning_dataperf.loader.remote import cluster as cluster_module
from lightning_dataperf.loader.remote import comparisons
from lightning_dataperf.loader.safety import leaves
from lightning_dataperf.loader.tuning.model import Adjustment, Setting
from lightning_dataperf.loader.tuning.policy import Policy
from tests import ray_cluster, support

pytestmark = pytest.mark.skipif(not ray_cluster.is_possible(), reason="needs a network namespace")
NODES = {None: 0, "a": 1, "b": 2}
OFFSET = 0
DATAPERF = str(Path(sys.executable).with_name("dataperf"))
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "gcs_rpc_server_reconnect_timeout_s": 5}


@pytest.fixture(scope="module")
def two_nodes():
    with contextlib.closing(ray_cluster.Cluster()) as started:
        started.ids = {name: started.add_node(name, 1, SHIFT="5") for name in "ab"}  # It is not set here.
        yield started


@pytest.fixture
def cluster(two_nodes):
    with two_nodes.entered():
        yield two_nodes
    until(lambda: not two_nodes.actors())


@pytest.fixture
def remote(monkeypatch):
    """A list that holds how many remote workers to ask for, beside one local worker."""
    wanted = [2]

    class Asking(Policy):
        waits_for_workers = True

        def observe(self, seen):
            if (setting := Setting(1, 2, wanted[0])) != self.setting:
                self.impose(setting)
                return Adjustment(setting, "the test says so")
            return None

    support.use_policy(Asking, monkeypatch.setattr)
    return wanted


def until(condition):
    while not condition():  # pytest-timeout ends a wait that is in vain.
        time.sleep(0.05)


def this_node():
    """By bytes, since a variable that the code names in text gets the training process's value."""
    return os.getenvb(b"NODE", b"").decode() or None


def origin():
    """With the process id in it, this is a leaf that no comparison can use. As text, it is a list in the batch."""
    return str(os.getpid() * 4 + NODES[this_node()])


def node_of(batch):
    return list(NODES)[int(batch[-1][0]) % 4]


class Sample(NamedTuple):
    picture: torch.Tensor
    draws: np.ndarray
    origin: str


class Augmented(Dataset):
    """Draws from every kind of generator, and reads a global, an attribute and a variable that the tests set."""

    def __init__(self, delay_s=0.02, fault=None):
        self.delay_s, self.fault, self.scale, self.generator = delay_s, fault, 1, np.random.default_rng(0)

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        extra = self.fault(index) if self.fault else 0
        draws = np.array([index, random.random(), np.random.rand(), self.generator.random()])
        shift = OFFSET + extra + float(os.environ.get("SHIFT", 0))
        return Sample(torch.rand(3, 40, 40) * self.scale + shift, draws, origin())


def tuned(dataset, address=None, workers=1, **options):
    support.seed()
    return TunedLoader(DataLoader(dataset, 2, shuffle=True, num_workers=workers, **options), ray_address=address)


def digest(batch):
    return type(batch), *(hash(part.numpy().tobytes()) for part in batch[:-1])


class Reader:
    """One pass, and what it has delivered."""

    def __init__(self, loader):
        self.batches, self.digests, self.nodes = iter(loader), [], []

    def read_until(self, condition):
        while not condition():
            self.digests.append(digest(batch := next(self.batches)))
            self.nodes.append(node_of(batch))
        return self

    def read(self, batches):
        end = len(self.nodes) + batches
        return self.read_until(lambda: len(self.nodes) == end)

    def read_from(self, nodes, each=3):
        start = len(self.nodes)
        return self.read_until(lambda: all(self.nodes[start:].count(node) >= each for node in nodes))

    def equals_a_local_run(self, workers=1):
        with tuned(Augmented(0), workers=workers) as loader:
            return self.digests == Reader(loader).read(len(self.digests)).digests


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


PROJECT = {
    "settings": """
import os, threading
KEY, LEVEL, UNUSED = "BY_A_GLOBAL", 0, threading.Lock()
BY_A_COMPUTED_NAME = 1
def level(): return LEVEL + float(os.environ[KEY]) + float(os.path.expandvars("${EXPANDED}"))
""",
    "state": "from . import loading\nopened = 0\ndef get(): return opened",
    "first_imported_by_a_sample": "from .settings import LEVEL",
    "loading": """
import operator
from . import state
def set_up(worker_id): state.opened = 1000
def extra(index):
    from . import first_imported_by_a_sample as late, settings
    assert not hasattr(settings, "OPTIONAL") and operator.attrgetter("by_a_computed_name".upper())(settings)
    return settings.level() + late.LEVEL + state.get()
""",
}


@pytest.fixture
def project(monkeypatch):
    """A namespace package of the user's own. Its modules import each other, some of them only as a sample loads."""
    os.mkdir("own_project")
    for name, text in PROJECT.items():
        Path(f"own_project/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(os.getcwd())
    yield [importlib.import_module(f"own_project.{name}") for name in ("loading", "settings")]
    for name in [name for name in sys.modules if name.startswith("own_project")]:
        del sys.modules[name]


@pytest.mark.parametrize("workers", [0, 1])
def test_each_pass_gives_a_local_runs_batches(cluster, remote, project, said, caplog, monkeypatch, workers):
    loading, settings = project
    options = {"worker_init_fn": loading.set_up} if workers else {}

    def two_passes(dataset, address, read):
        with tuned(dataset, address, workers, **options) as loader:
            for number in range(2):
                dataset.scale, dataset.fault, settings.LEVEL = 1 + number, loading.extra, 3 + number
                monkeypatch.setitem(globals(), "OFFSET", 10 * number)
                for variable in ("SHIFT", "BY_A_GLOBAL", "EXPANDED"):
                    monkeypatch.setenv(variable, str(100 * number))
                yield read(Reader(loader), number).digests
                holders.append(sorted(cluster.actors()))
        decisions.append(loader.report().to_dict()["decisions"][-1]["remote_workers"])

    holders, decisions = [], []
    passes = list(two_passes(Augmented(), cluster.address, lambda reader, _: reader.read_from("ab")))
    assert passes == list(two_passes(Augmented(0), None, lambda reader, number: reader.read(len(passes[number]))))
    assert holders[0] == holders[1] and [node for node, _ in holders[0]] == ["a", "b"]
    assert decisions[0] == 2 and said("0 -> 2 remote workers") and said("It also had up to 2 remote workers")
    assert not warnings_of(caplog) and "ray" not in sys.modules


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("collate", [default_collate, list])
def test_what_no_seed_decides_is_left_out_of_a_comparison_at_any_batch_size(collate, size):
    def paths(size, label, name):
        return leaves.digests(collate([(label, name)] * size))

    def compared(*sample):
        differing = leaves.differing(paths(size, "cat", "x"), paths(size, *sample))
        return [path for path in differing if not any(re.fullmatch(each, path) for each in patterns)]

    probed = paths(1, "cat", "x")
    patterns = leaves.in_any_batch(leaves.differing(probed, paths(1, "cat", "y")), probed)
    assert not compared("cat", "y") and compared("dog", "x")


def test_a_late_worker_sees_the_dataset_as_it_was_at_iter_and_workers_are_given_back(cluster, remote, caplog):
    remote[0], dataset = 0, Augmented()
    with tuned(dataset, "auto") as loader:
        reader = Reader(loader).read(5)
        assert not cluster.actors()
        dataset.scale, remote[0] = 7, 1
        reader.read_until(lambda: sum(map(bool, reader.nodes)) >= 3)
        remote[0] = 0
        reader.read_until(lambda: not cluster.actors()).read(10)
    assert reader.equals_a_local_run() and not warnings_of(caplog)


def differs_on_a_and_lacks_a_file_on_b(index):
    return len(Path("missing.txt").read_text()) if this_node() == "b" else bool(this_node())


class WritesOnAAndLacksAPackageOnB:
    def __call__(self, index):
        return Path("written.txt").write_text("") if this_node() else 0

    def __getstate__(self):
        return True

    def __setstate__(self, state):
        if this_node() == "b":
            import a_package_that_b_lacks  # noqa: F401


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        (differs_on_a_and_lacks_a_file_on_b, ["its `batch[0]` differs from a local worker's.", "'missing.txt'"]),
        (WritesOnAAndLacksAPackageOnB(), ["writes `written.txt`", "No module named 'a_package_that_b_lacks'"]),
    ],
)
def test_a_node_that_cannot_give_the_same_batch_delivers_none(cluster, remote, caplog, fault, causes):
    with tuned(Augmented(fault=fault), cluster.address) as loader:
        reader = Reader(loader).read_until(lambda: len(warnings_of(caplog)) >= 2)
        reader.read_until(lambda: not any(node for node, _ in cluster.actors()))
    assert len(lines := warnings_of(caplog)) == 2
    for node, cause in zip("ab", causes, strict=True):
        named = f"node {socket.gethostname()} ({cluster.ids[node][:8]}) of the Ray cluster is left out"
        assert any(named in line and cause in line for line in lines)
    assert not any(reader.nodes) and reader.equals_a_local_run() and not Path("written.txt").exists()


def turns_bad(index):
    """Once the test says so, node b raises, and node a gives other numbers."""
    node = this_node()
    if node == "b" and Path("b").exists():
        raise OSError("a stale handle")
    return node == "a" and Path("a").exists()


def test_a_node_that_turns_bad_is_found_later(cluster, remote, caplog, monkeypatch):
    monkeypatch.setattr(comparisons, "COMPARE_EVERY", 5)
    with tuned(Augmented(fault=turns_bad), cluster.address) as loader:
        reader = Reader(loader).read_from("ab")
        Path("b").touch()
        reader.read_until(lambda: warnings_of(caplog)).read(10)
        exact = list(reader.digests)
        Path("a").touch()
        reader.read_until(lambda: len(warnings_of(caplog)) == 2).read(10)
        assert set(reader.read(10).nodes[-10:]) == {None}
    raised, differed = warnings_of(caplog)
    assert "raised OSError: a stale handle" in raised and "some may have differed too" in differed
    reader.digests = exact
    assert reader.equals_a_local_run()


def raises_late(index):
    if index >= int(Path("first bad index").read_text()):
        raise KeyError(f"sample {index}")
    return 0


def test_the_users_exception_comes_in_its_turn(cluster, remote, caplog):
    remote[0] = 1
    Path("first bad index").write_text("1000000")
    with TunedLoader(DataLoader(Augmented(fault=raises_late), 2, num_workers=1), ray_address="auto") as loader:
        reader = Reader(loader)
        reader.read_until(lambda: any(reader.nodes))
        Path("next").write_text(str(bad := 2 * len(reader.nodes) + 40))
        Path("next").replace("first bad index")
        reader.read(20)
        for index in range(bad, bad + 20, 2):
            with pytest.raises(KeyError, match=f"sample {index}"):
                reader.read(1)
    assert not warnings_of(caplog)


def test_killed_and_frozen_workers_a_lost_node_and_a_lost_head(remote, caplog):
    with ray_cluster.running(**QUICK_TO_NOTICE) as cluster:
        ids = {name: cluster.add_node(name, 1)[:8] for name in "ab"}
        with tuned(Augmented(), cluster.address) as loader:
            reader = Reader(loader).read_from("ab")

            (frozen := psutil.Process(dict(cluster.actors())["a"])).suspend()
            reader.read(40)
            frozen.resume()
            reader.read_from("a")
            assert not warnings_of(caplog)

            left = frozen.children(recursive=True)
            frozen.kill()
            reader.read_until(lambda: warnings_of(caplog)).read(20).read_from("a")
            assert left and not support.survivors(left)

            cluster.kill_node("b")
            reader.read_until(lambda: len(warnings_of(caplog)) == 2).read_from("a")

            cluster.kill_node("head")
            reader.read_until(lambda: len(warnings_of(caplog)) == 3).read(20)
    killed, node, head = warnings_of(caplog)
    assert ids["a"] in killed and ids["b"] in node and "was lost" in killed and "was lost" in node
    assert "loading goes on without the Ray cluster" in head and reader.equals_a_local_run()


class HoldsALock:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, index):
        return 0


@pytest.mark.parametrize("fault", ["closed port", "silent port", "wrong token", "no pickle"])
def test_a_cluster_that_cannot_be_used_costs_one_line(cluster, remote, caplog, monkeypatch, fault):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{own.getsockname()[1]}" if "port" in fault else cluster.address
        if fault == "silent port":
            own.listen()
            monkeypatch.setattr(cluster_module, "CONNECT_PATIENCE_S", 2.0)
        elif fault == "wrong token":
            monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        with tuned(Augmented(fault=HoldsALock() if fault == "no pickle" else None), address) as loader:
            reader = Reader(loader).read_until(lambda: warnings_of(caplog)).read(10)
            reader.read_until(lambda: not cluster.actors())
    (line,) = warnings_of(caplog)
    causes = {"closed": "Connection refused", "silent": "did not answer", "wrong": "token", "no": "does not pickle"}
    assert causes[fault.split()[0]] in line and not any(reader.nodes) and reader.equals_a_local_run()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


class SharesAValue(Augmented):
    def __init__(self):
        super().__init__()
        self.epoch = torch.multiprocessing.Value("i", 0)


def test_a_loader_that_cannot_use_the_cluster_says_why(cluster, remote, caplog):
    with TunedLoader(DataLoader(Stream()), ray_address="auto") as loader:
        assert len(list(loader)) == 4
    with tuned(SharesAValue(), "auto") as loader:
        Reader(loader).read(10)
    stream, shared = warnings_of(caplog)
    assert "not loaded on the Ray cluster, because its dataset is an IterableDataset" in stream
    assert "not on the Ray cluster, because `SharesAValue.epoch`" in shared


class Photographs(Dataset):
    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        time.sleep(0.01)
        picture = (
            Image.open(f"{index % 4}.jpg").convert("RGB").resize((random.randint(50, 60), 50)).crop((0, 0, 48, 48))
        )
        kernels, cache = ("lightning_dataperf.kernels.resize", "lightning_dataperf.cache.decoders.adapters.pillow")
        if this_node() and not {kernels, cache} <= sys.modules.keys():
            raise RuntimeError("this node has no kernels, or no cache")
        return np.array(picture), origin()


def test_the_kernels_and_the_cache_work_on_remote_nodes(cluster, remote, caplog):
    remote[0] = 1
    for number in range(4):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (300, 400, 3), np.uint8)).save(f"{number}.jpg")
    with FastLoading(), DecodeCache("cache") as cache, tuned(Photographs(), cluster.address) as loader:
        reader = Reader(loader)
        reader.read_until(lambda: sum(map(bool, reader.nodes)) >= 40 or warnings_of(caplog))
    assert not warnings_of(caplog)
    stats, local = cache.stats(), reader.nodes.count(None)
    assert stats.hits + stats.misses >= 2 * (local + 40)  # On one machine, a remote worker's counts are shared too.
    with tuned(Photographs()) as loader:
        assert reader.digests == Reader(loader).read(len(reader.digests)).digests


def test_a_trainer_resumes_exactly_with_the_cluster_or_without(cluster, remote):
    def fit(address, enough, checkpoint=None):
        def step():
            trainer.should_stop = enough(model.batches)

        support.seed()
        model, trainer = support.Recorder(step), support.trainer(WorkerTuner(ray_address=address), ExactResume())
        trainer.callbacks.append(SavesAtTheEnd())
        data = CollatesItself(Augmented(0.01 if address else 0))
        trainer.fit(model, data, ckpt_path=checkpoint and shutil.copy("last.ckpt", "resumed.ckpt"))
        return list(map(digest, model.batches))

    def has_remote_ones(batches):
        return sum(node_of(batch) is not None for batch in batches) >= 3

    remote[0] = 1
    seen = fit(cluster.address, has_remote_ones)
    seen += fit(None, lambda batches: len(batches) == 5, checkpoint=True)
    seen += fit(cluster.address, has_remote_ones, checkpoint=True)
    assert seen == fit(None, lambda batches: len(batches) == len(seen))


class CollatesItself(support.pl.LightningDataModule):
    """Its loader holds it, and so the trainer."""

    def __init__(self, dataset):
        super().__init__()
        self.dataset = dataset

    def collate(self, samples):
        assert self.trainer.current_epoch == 0
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(self.dataset, 2, shuffle=True, num_workers=1, collate_fn=self.collate)


class SavesAtTheEnd(support.pl.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.should_stop:
            trainer.save_checkpoint("last.ckpt")


TYPES = """
import collections, torch
Sample = collections.namedtuple("Sample", "value index origin")
def as_tensor(index): return torch.tensor([float(index)])
"""


def command(mode):
    """The script is in a folder of its own, which no node has on its path."""
    os.mkdir("project")
    shutil.copy(support.ROOT / "tests/scripts/on_ray.py", "project/train.py")
    Path("project/on_ray_helper.py").write_text("from on_ray_types import as_tensor as value")
    Path("project/on_ray_types.py").write_text(TYPES)
    with open("large.bin", "wb") as file:
        file.truncate(2 << 30)
    words = ["run", "--tune", "--ray", "auto", "--dirpath", "report", "project/train.py", mode, "3"]
    return [DATAPERF, *words]


@pytest.mark.parametrize(("mode", "ranks"), [("plain", 1), ("ddp", 2)])
def test_the_command_with_the_real_policy(cluster, mode, ranks):
    said = support.run(command(mode)).stderr
    assert "with the local workers at their limit" in said and "It also had up to" in said
    for rank in range(ranks):
        indices = json.loads(Path(f"seen-{rank}.json").read_text())["indices"]
        assert len(set(indices)) == len(indices) and (ranks > 1 or indices == list(range(len(indices))))
    report = json.loads(Path("report/dataperf.json").read_text())
    assert max(each["remote_workers"] for each in report["decisions"]) >= 1
    support.run([DATAPERF, "report", "report", "--html", "page.html"])
    assert " + 1 remote" in Path("page.html").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_job_leaves_nothing_behind(cluster, remote, number):
    def train():
        os.setpgid(0, 0)
        reader = Reader(tuned(Augmented(), cluster.address))
        reader.read_until(lambda: any(reader.nodes))
        Path("running").touch()
        reader.read(10**6)

    remote[0] = 1
    (job := torch.multiprocessing.get_context("fork").Process(target=train)).start()
    until(lambda: Path("running").exists() or not job.is_alive())
    (actor,) = (psutil.Process(pid) for _, pid in cluster.actors())
    processes = [actor, *actor.children(recursive=True), *psutil.Process(job.pid).children(recursive=True)]
    os.killpg(job.pid, number) if number == signal.SIGINT else job.kill()
    job.join()
    assert len(processes) >= 6 and not support.survivors(processes)
