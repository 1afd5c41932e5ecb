"""Keeps the libraries offline, and shares the data files and the runs among the tests."""

import os

import pytest
import torch

from tests.decoding.conftest import everything_pays  # noqa: F401
from tests.libraries.isolation import SharedResults

# Several libraries read these as they are imported, which is during collection.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    NO_ALBUMENTATIONS_UPDATE="1",
    YOLO_AUTOINSTALL="false",
    YOLO_OFFLINE="1",
)
# Once a process has started OpenMP's threads, a fork of it hangs in its first parallel operation.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # The one that all of this run's pytest processes have in common.
    return SharedResults(folder / "results")


@pytest.fixture(scope="session")
def data(shared):
    """The folder of data files."""
    from tests.libraries import files  # Only now, after the variables above are set.

    folder = shared.folder / "data"
    os.environ["YOLO_CONFIG_DIR"] = str(folder / "detection")
    shared.once("files", files.write_all, folder)
    return folder
