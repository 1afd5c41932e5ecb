"""Takes the first finding's advice on slow jobs that use real libraries, and holds its forecast against the result.

It needs the library tier's environment. The advice is read from its text, as a user would read it. Speed is that of
the epochs after the first, timed by the job itself. The target: eight in ten within 30%, none slower, none raising.

`--jobs FILE` runs your own jobs instead. A job builds its loader with `setup.loader`, which applies the advice, or else
reads `setup.workers`, `setup.persistent` and `setup.cached_dataset`. The flags need nothing of it::

    def write(folder):  # Optional. It makes the data, once.
        ...

    def photographs(folder, setup):
        setup.train(setup.loader(ImageFolder(folder, transform), 32, shuffle=True))

    CASES = {"photographs": (photographs, 2)}  # Each with its workers before the advice.

With its own trainer, a job runs `setup.epochs` epochs. After each it adds `time.perf_counter()` to `setup.epoch_ends`.
"""

import argparse
import gc
import importlib
import math
import os
import re
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", LIGHTLY_DID_VERSION_CHECK="True", NO_ALBUMENTATIONS_UPDATE="1", YOLO_OFFLINE="1")
sys.path.insert(0, str(Path(__file__).parent.parent))

from harness import apart, mark, print_table

from tests.libraries import advised
from tests.libraries.advised import Setup

STEP_S, EPOCHS, TOLERANCE, SHARE = 0.01, 3, 0.3, 0.8
CASES = {
    "torchvision, 720p JPEGs": (advised.torchvision_photographs, 2),
    "torchvision v2, colour jitter": (advised.torchvision_augmentation, 0),
    "timm, RandAugment": (advised.timm_randaugment, 0),
    "Albumentations, elastic transform": (advised.albumentations_elastic, 0),
    "lightly, SimCLR": (advised.simclr, 0),
    "BasicSR, PNG pairs": (advised.basicsr_pairs, 2),
    "Ultralytics' trainer": (advised.yolo_trainer, 0),
    "MONAI, NIfTI volumes": (advised.monai_volumes, 0),
    "h5py, gzip": (advised.gzipped_hdf5, 0),
    "lightly, SimCLR, with workers": (advised.simclr, 2),
    "`TensorDataset`": (advised.tensor_dataset, 0),
    "PyG, small graphs": (advised.pyg_graphs, 0),
    "Hugging Face `Trainer`, tokenizing": (advised.hugging_face_trainer, 0),
    "Hugging Face stream": (advised.hugging_face_stream, 0),
    "Hugging Face rows of lists": (advised.python_objects, 0),
    "litdata": (advised.litdata_stream, 0),
}
ACTIONS = {
    "--tune": "tune",
    "--fast": "fast",
    "--cache": "decode_cache",
    "CachedDataset": "cached_dataset",
    "persistent_workers": "persistent",
}


def run(job, data, setup):
    """The report, and the mean time of the epochs after the first."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    report, ends = advised.diagnose(job, data, setup), setup.epoch_ends
    return report, (ends[-1] - ends[0]) / (len(ends) - 1)


def taken(advice):
    """The action in a few words, and the change of settings that it makes."""
    action = advice.partition(". ")[0]
    named = [word for word in ACTIONS if word in action]
    change = {ACTIONS[word]: True for word in named}
    if found := re.match(r"Raise `\S+` from \d+ to (\d+)", action):
        return f"{found[1]} {'persistent ' * bool(named)}workers", {"workers": int(found[1]), **change}
    return f"`{' '.join(named)}`", change


def attempt(job, workers, data):
    """The finding, the action, the forecast and the result. A forecast of 0 is none, and a result of 0 an exception."""
    setup = Setup(workers, epochs=EPOCHS, step_s=STEP_S)
    report, before_s = apart(run, job, data, setup)
    first = next((each for each in report.findings if each.speedup), report.findings[0])
    words, change = taken(first.advice)
    if not (first.speedup and change):
        return first.code, "none", 0.0, 1.0
    try:
        return first.code, words, first.speedup, before_s / apart(run, job, data, replace(setup, **change))[1]
    except Exception as error:
        return first.code, f"{words}, which raised {type(error).__name__}", first.speedup, 0.0


def rows(cases, data, repeats, outcomes):
    for name, (job, workers) in cases.items():
        attempts = [attempt(job, workers, data) for _ in range(repeats)]
        errors = [forecast / result - 1 if result else math.inf for *_, forecast, result in attempts]
        error = math.inf if math.inf in errors else statistics.median_low(errors)
        code, action, forecast, result = attempts[errors.index(error)]
        outcomes.append((bool(forecast), abs(error) <= TOLERANCE, 0 < result < 1, not result))
        figures = [f"{forecast:.2f}×", f"{result:.2f}×{mark(result >= 1)}", f"{error:+.0%}{mark(outcomes[-1][1])}"]
        yield [name, f"`{code}`", action, *(figures if forecast else "---")], True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=Path, metavar="FILE", help="a Python file with `CASES`, and perhaps `write`")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases with one of these words")
    parser.add_argument("--repeats", type=int, default=1, help="attempts at each case; the middle one is shown")
    options, outcomes = parser.parse_args(), []
    cases, write = CASES, advised.write
    if options.jobs:
        sys.path.insert(0, str(options.jobs.absolute().parent))
        jobs = importlib.import_module(options.jobs.stem)
        cases, write = jobs.CASES, getattr(jobs, "write", None)
    if not (cases := {name: case for name, case in cases.items() if any(word in name for word in options.only)}):
        parser.error("no case has one of the words of --only")
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        if write:
            apart(write, Path(scratch))
        header = ["Job", "Finding", "Action", "Forecast", "Result", "Error"]
        print_table(header, rows(cases, Path(scratch), options.repeats, outcomes))
    given, close, slower, raised = map(sum, zip(*outcomes, strict=True))
    met = close >= SHARE * len(outcomes) and not slower and not raised
    counts = f"{given} of {len(outcomes)} got advice: {close} within {TOLERANCE:.0%}, {slower} slower, {raised} raised."
    print(f"\n{counts}{mark(met)}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
