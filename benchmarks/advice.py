"""Takes the first finding's advice on slow jobs that use real libraries, and holds its forecast against the result.

It needs the library tier's environment. The advice is read from its text, as a user would read it. Speed is that of
the epochs after the first, timed by the job itself. The target: eight in ten within 30%, and none slower.
"""

import argparse
import gc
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
    "`TensorDataset`": (advised.tensor_dataset, 0),
    "PyG, small graphs": (advised.pyg_graphs, 0),
    "Hugging Face `Trainer`, tokenizing": (advised.hugging_face_trainer, 0),
    "Hugging Face stream": (advised.hugging_face_stream, 0),
    "Hugging Face rows of lists": (advised.python_objects, 0),
    "litdata": (advised.litdata_stream, 0),
}
ACTIONS = {
    "`dataperf run --cache`": {"decode_cache": True},
    "`dataperf run --tune`": {"tune": True},
    '`cache="ram"`': {"own_cache": True},
    "`CacheDataset`": {"own_cache": True},
    "`CachedDataset": {"own_cache": True},
    "`gc.freeze()`": {"freeze": True},
}


def run(job, data, setup):
    """The report, and the mean time of the epochs after the first."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    report, ends = advised.diagnose(job, data, setup), setup.epoch_ends
    return report, (ends[-1] - ends[0]) / (len(ends) - 1)


def taken(advice):
    """The action in a few words, and the change that it makes. `None` if it is no change of a setting."""
    if found := re.match(r"Raise (`\S+`) from \d+ to (\d+)", advice):
        threads = re.search(r"set_num_threads\((\d+)\)", advice)
        words = f"{found[1]} at {found[2]}" + (f", `{threads[0]}`" if threads else "")
        words += ", persistent" * (persistent := "persistent_workers=True" in advice)
        return words, {
            "workers": int(found[2]),
            "persistent": persistent,
            "threads": int(threads[1]) if threads else None,
        }
    return next(((words.rstrip("`") + "`", change) for words, change in ACTIONS.items() if words in advice), None)


def attempt(job, workers, data):
    setup = Setup(workers, epochs=EPOCHS, step_s=STEP_S)
    report, before_s = apart(run, job, data, setup)
    first = report.findings[0]
    if not first.speedup or (action := taken(first.advice)) is None:
        return first.code, "no forecast", 0.0, 1.0
    return first.code, action[0], first.speedup, before_s / apart(run, job, data, replace(setup, **action[1]))[1]


def rows(names, data, repeats, outcomes):
    for name in names:
        attempts = [attempt(*CASES[name], data) for _ in range(repeats)]
        errors = [forecast / result - 1 for *_, forecast, result in attempts]
        code, action, forecast, result = attempts[errors.index(error := statistics.median_low(errors))]
        outcomes.append((abs(error) <= TOLERANCE, result >= 1))
        figures = [f"{forecast:.2f}×" if forecast else "-", f"{result:.2f}×{mark(result >= 1)}" if forecast else "-"]
        yield [name, f"`{code}`", action, *figures, f"{error:+.0%}{mark(outcomes[-1][0])}"], True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases with one of these words")
    parser.add_argument("--repeats", type=int, default=1, help="attempts at each case; the middle one is shown")
    options, outcomes = parser.parse_args(), []
    names = [name for name in CASES if any(word in name for word in options.only)]
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        apart(advised.write, data := Path(scratch))
        header = ["Job", "Finding", "Action", "Forecast", "Result", "Error"]
        print_table(header, rows(names, data, options.repeats, outcomes))
    close, no_slower = map(sum, zip(*outcomes, strict=True))
    met = close >= SHARE * len(outcomes) and no_slower == len(outcomes)
    print(f"\n{close} of {len(outcomes)} within {TOLERANCE:.0%}, and {len(outcomes) - no_slower} slower.{mark(met)}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
