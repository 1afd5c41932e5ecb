import gc
import logging
import multiprocessing.forkserver
import os
import signal
import warnings

import pytest
import torch
from hypothesis import settings

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.measure import clock as clock_module
from tests import interpreter, support
from tests.simulated_cuda import SimulatedCuda

collect_ignore = [] if support.HAS_VIDEO else ["video"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Every collection of garbage, here and in forked workers, would otherwise go through all the imported modules."""
    gc.collect()
    gc.freeze()
    if support.FORK_SERVER:  # Now, or it would keep the limits and the environment of whichever test started it.
        multiprocessing.forkserver.ensure_running()


def pytest_sessionfinish():
    interpreter.stop()


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts a background job with SIGINT ignored, and Lightning leaves it so after a Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def counts_no_stray_warning():
    """In `pytest.warns`. Whether garbage is collected there, or a module first imported, depends on earlier tests."""

    def enter(recorder, inner=pytest.WarningsRecorder.__enter__):
        entered = inner(recorder)
        for category in (ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", category)
        return entered

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.WarningsRecorder, "__enter__", enter)
        yield


@pytest.fixture(autouse=True)
def forks_if_marked(request):
    """From Python 3.14 on, any other test's workers come from a fork server."""
    before = multiprocessing.get_start_method(allow_none=True)
    if request.node.get_closest_marker("forks"):
        multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with no seed left over, and must leave no process behind."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "home")
    os.environ.pop("LIGHTNING_DATAPERF_CACHE_DIR", None)
    yield
    os.environ.clear()
    os.environ.update(before)
    if support.children():
        gc.collect()
        if torch.__version__ < "2.10":  # Its DataLoader ends a slow worker, and does not wait for it.
            for process in multiprocessing.active_children():
                process.join(5)
        assert not support.children()


@pytest.fixture(autouse=True)
def no_hidden_fallback(caplog):
    """A fallback hides a fault from every other assertion. As an error, its warning is logged and not raised."""
    yield
    assert not [record.message for record in caplog.get_records("call") if "lightning-dataperf: " in record.message]


@pytest.fixture
def clock(monkeypatch):
    scripted = support.Clock()
    monkeypatch.setattr(clock_module, "time", scripted)
    return scripted


@pytest.fixture
def cuda(clock, monkeypatch, tmp_path_factory):
    simulated = SimulatedCuda(clock, tmp_path_factory.mktemp("cuda") / "faults")
    simulated.install(monkeypatch)
    monkeypatch.setattr(cuda_api, "cuda", lambda target=None: simulated)
    yield simulated
    assert not simulated.faults()


@pytest.fixture
def said(caplog):
    """`said(words)` gives our log lines that contain them."""
    caplog.set_level(logging.INFO, "lightning_dataperf")
    return lambda words="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "lightning_dataperf" and words in record.getMessage()
    ]
