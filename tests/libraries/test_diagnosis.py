"""What the sampler must see in real libraries on any machine. `tests/report/test_advice.py` has the verdicts."""

import pytest

from tests.libraries import diagnosed
from tests.report.runs import LIBRARIES, recordings


@pytest.fixture
def run(shared):
    return lambda name: diagnosed.run(name, shared)


def sites(report):
    return [site for part in [*report.profiles.values(), *report.startup.details.values()] for site in part.sites]


def test_every_run_is_recorded():
    assert set(recordings(LIBRARIES)) == set(diagnosed.RUNS)


@pytest.mark.parametrize(
    ("name", "stage", "place"),
    [
        ("tokenizer", "transform", "transformers.tokenization_utils"),
        ("lmdb", "import", "PIL.Image.open"),
        ("python objects", "gc", ""),
        ("gzipped hdf5", "decode", "h5py._hl.dataset"),
        ("pyg", "collate", "torch_geometric/data/collate.py"),
        ("tv_tensors", "decode", "pil_loader PIL.Image.Image.convert"),
        ("basicsr", "decode", "imfrombytes cv2.imdecode"),
        ("yolo", "decode", "imread cv2.imdecode"),
        ("yolo preload", "decode", "cache_images cv2.imdecode"),
        ("albumentations", "transform", "Compose.__call__ albumentations.augmentations."),
    ],
)
def test_the_cause_is_seen_in_its_stage(run, name, stage, place):
    seen = {(site.stage, f"{site.where} {site.call} {site.inside}") for site in sites(run(name))}
    assert any(stage == seen_stage and place in seen_place for seen_stage, seen_place in seen), seen


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchvision", {"Resize": (False, True)}),
        ("simclr", {"ColorJitter": (True, False), "RandomResizedCrop": (True, False), "Normalize": (False, False)}),
        ("albumentations", {"ElasticTransform": (True, False)}),
        ("monai", {"LoadImage": (False, True), "ScaleIntensity": (False, True)}),
    ],
)
def test_the_costly_transforms_are_listed_with_whether_they_are_random_and_cacheable(run, name, expected):
    found = {each.name: (each.random, each.cacheable) for each in run(name).profiles["train"].transforms}
    assert expected.items() <= found.items()


@pytest.mark.parametrize("name", ["litdata", "hugging face stream"])
def test_a_stream_that_splits_itself_is_known(run, name):
    facts = run(name).profiles["train"].loader
    assert facts.iterable and facts.splits_itself


def test_a_stream_with_no_workers_is_not_taken_for_tuned(run):
    report = run("hugging face stream, tuned")
    assert [each.placement for each in report.placements] == ["main process"] and not report.decisions


def test_a_tensor_dataset_and_its_batch_are_known(run):
    profile = run("tensor dataset").profiles["train"]
    assert (profile.loader.dataset, profile.batch_size) == ("torch.utils.data.dataset.TensorDataset", 4096)
    assert (profile.batch.tensors, profile.batch.bytes, profile.batch.dtype) == (2, 4096 * 33 * 4, "float32")


def test_opencvs_pictures_have_no_known_size_and_the_workers_are_counted(run):
    profile = run("basicsr").profiles["train"]
    assert (profile.decoded_bytes, profile.workers.count) == (0, 2)


def test_a_wait_for_the_tokenizers_threads_is_not_storage(run):
    tokenizing = [site for site in run("tokenizer").profiles["train"].sites if "tokenization" in str(site.call)]
    assert tokenizing and not any(site.stage == "read" for site in tokenizing)


@pytest.mark.parametrize(
    ("name", "framework", "steps"), [("tokenizer", "transformers", 24), ("yolo", "ultralytics", 16)]
)
def test_the_trainer_and_its_planned_steps_are_known(run, name, framework, steps):
    assert (run(name).framework, run(name).planned_steps) == (framework, steps)


def test_accumulated_batches_share_the_compute_of_their_optimiser_step(run):
    timeline = run("tokenizer").loops["train"].timeline
    computes = [step_s - data_s for step_s, data_s in zip(timeline.step_s, timeline.data_s, strict=True)]
    groups = [computes[first : first + 4] for first in range(len(computes) - 3)]
    # A report rounds each time to a microsecond. A step with no compute takes well under a millisecond.
    assert any(max(group) - min(group) < 3e-6 and min(group) > 5e-4 for group in groups)


def test_each_evaluations_loader_is_val_and_our_own_code_is_never_named(run):
    report = run("tokenizer, tuned")
    assert [each.loader for each in report.placements] == ["train", "val"]
    named = " ".join(f"{site.where} {site.call} {site.inside}" for site in sites(report))
    assert "psutil/" not in named and "lightning_dataperf" not in named
