"""What `ray_address` does with no cluster. The tests on a real one are in the library tier."""

import importlib.util
import sys

import pytest
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.cli.main import main
from tests import support

MAKERS = [WorkerTuner, lambda **options: TunedLoader(DataLoader(support.Numbers()), **options)]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head", "", 6379])
def test_only_an_address_that_joins_a_cluster_is_taken(make, address):
    with pytest.raises((TypeError, ValueError), match='`ray_address` must be "auto", or the "host:port"'):
        make(ray_address=address)


@pytest.mark.parametrize("make", MAKERS)
def test_it_needs_a_local_worker_and_the_extra(make, monkeypatch):
    with pytest.raises(ValueError, match="Raise `max_workers` to 1"):
        make(max_workers=0, ray_address="auto")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[ray\]'"):
        make(ray_address="auto")


@pytest.mark.parametrize(
    ("words", "fix"), [(["--ray", "auto"], "--ray needs --tune"), (["--tune", "--ray", "local"], "`--ray` must be")]
)
def test_the_command_refuses_before_the_script_starts(words, fix, capsys):
    assert main(["run", *words, __file__]) == 2
    assert fix in capsys.readouterr().err


@pytest.mark.slow
def test_without_an_address_nothing_for_ray_is_imported():
    code = """
import sys, torch
from lightning_dataperf import TunedLoader
with TunedLoader(torch.utils.data.DataLoader(range(8), num_workers=1)) as loader:
    print(len(list(loader)), [name for name in sys.modules if name.split(".")[-1] == "ray" or "loader.remote" in name])
"""
    assert support.run([sys.executable, "-c", code]).stdout == "8 []\n"
