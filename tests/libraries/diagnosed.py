"""The library runs whose evidence is in tests/report/libraries.json.gz.

`python -m tests.libraries.diagnosed [NAME ...]` records them again, in the library tier's environment on an idle
machine. `test_diagnosis.py` asserts what the sampler must see in them on any machine, and `tests/report/test_advice.py`
the verdicts on the recording.
"""

import gc
import gzip
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.libraries import advised
from tests.libraries.advised import Setup
from tests.libraries.isolation import SharedResults
from tests.report.runs import LIBRARIES

RUNS = {
    "tokenizer": (partial(advised.hugging_face_trainer, accumulation=4), Setup()),
    "tokenizer, tuned": (partial(advised.hugging_face_trainer, evaluates=True), Setup(tune=True, epochs=2, length=0.3)),
    "lmdb": (advised.lmdb_pictures, Setup(workers=2, epochs=3)),
    "python objects": (advised.python_objects, Setup(length=0.5)),
    "gzipped hdf5": (advised.gzipped_hdf5, Setup(workers=2)),
    "simclr": (advised.simclr, Setup(workers=2)),
    "tensor dataset": (advised.tensor_dataset, Setup()),
    "pyg": (advised.pyg_graphs, Setup()),
    "litdata": (advised.litdata_stream, Setup(length=0.5)),
    "hugging face stream": (advised.hugging_face_stream, Setup(length=0.5)),
    "hugging face stream, tuned": (advised.hugging_face_stream, Setup(tune=True, length=0.5)),
    "tv_tensors": (advised.tv_tensor_samples, Setup(workers=2)),
    "basicsr": (advised.basicsr_pairs, Setup(workers=2)),
    "yolo": (advised.yolo_trainer, Setup(length=0.5)),
    "yolo preload": (advised.yolo_preload, Setup()),
    "torchvision": (advised.torchvision_photographs, Setup()),
    "albumentations": (advised.albumentations_elastic, Setup(length=0.5)),
    "monai": (advised.monai_volumes, Setup()),
}


def run(name, shared):
    """The report of one run, made once for all who share `shared`."""
    shared.once("advised files", advised.write, data := shared.folder / "advised")
    job, setup = RUNS[name]
    return shared.once(f"diagnosed {name}", advised.diagnose, job, data, setup)


def record(names):
    reports = json.loads(gzip.decompress(LIBRARIES.read_bytes())) if names else {}
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        shared = SharedResults(Path(scratch))
        for name in names or RUNS:
            reports[name] = run(name, shared).to_dict() | {"findings": [], "origin": {}}
    LIBRARIES.write_bytes(gzip.compress(json.dumps(reports).encode()))


if __name__ == "__main__":
    record(sys.argv[1:])
