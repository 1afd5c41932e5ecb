"""LightningCLI files as people write and save them. tests/test_examples.py runs those in examples/."""

import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from tests.speech.support import Listener, corpus, ids, module, saved

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args")
CONFIG = """\
seed_everything: 3
data:
  class_path: lightning_dataperf.WeightedLangDataModule
  init_args:
    train_cuts: [cuts.jsonl]
    weights: {en: 1, "no": 2e0}
    max_duration: 4e1
    batches_per_epoch: 6
    num_workers: 0
    dataset: {class_path: tests.speech.support.Cuts}
trainer:
  max_epochs: 1
  limit_val_batches: 0
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_dataperf.DataTimeMonitor
      init_args: {dirpath: reports}
    - class_path: lightning_dataperf.WorkerTuner
    - class_path: lightning_dataperf.AutoPinMemory
    - class_path: lightning_dataperf.StageProfiler
"""


def run(content, *more):
    Path("config.yaml").write_bytes(content)
    return LightningCLI(Listener, args=["fit", "--config", "config.yaml", *more]).model.seen


@pytest.fixture
def stream():
    cuts = saved(corpus({"en": 60, "no": 20}))
    return ids(module(cuts, weights={"en": 1, "no": 2}, batches_per_epoch=12, seed=3).train_dataloader())


@pytest.mark.parametrize(
    "content", [CONFIG.encode(), CONFIG.replace("\n", "\r\n\r\n").encode("utf-8-sig")], ids=["clean", "windows"]
)
def test_a_file_as_people_save_it(stream, content):
    assert run(content) == stream[:6] and Path("reports/dataperf.json").exists()


def test_the_saved_config_has_public_names_alone_and_resumes(stream):
    run(CONFIG.encode())
    kept = Path("lightning_logs/version_0/config.yaml").read_bytes()
    config = yaml.safe_load(kept)
    assert {each["class_path"].rpartition(".")[0] for each in (config["data"], *config["trainer"]["callbacks"])} == {
        "lightning_dataperf"
    }
    checkpoint = next(Path().rglob("*.ckpt"))
    assert run(kept, "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}") == stream[6:]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("4e1", "-4", "`max_duration` must be"),
        ("dirpath: reports", "log_every_n_steps: 0", "`log_every_n_steps` must be"),
        ('"no"', "no", "put the name in quotes"),
    ],
)
def test_a_bad_value_is_named(stream, old, new, words):
    with pytest.raises(ValueError, match=words):
        run(CONFIG.replace(old, new).encode())


def test_nemos_entries_and_an_evaluation_dataset_can_be_written_in_the_file(stream):
    entries = "[{type: lhotse, cuts_path: cuts.jsonl, tags: {task: asr}}]"
    more = "eval_dataset: {class_path: tests.speech.support.Cuts}\n    max_cuts: 2"
    seen = run(CONFIG.replace("[cuts.jsonl]", entries).replace('weights: {en: 1, "no": 2e0}', more).encode())
    assert len(seen) == 6 and max(map(len, seen)) == 2


def test_the_command_line_overrides_one_group_or_adds_one_source():
    en, de = saved(corpus({"en": 30}), "en.jsonl"), saved(corpus({"de": 30}), "de.jsonl")
    expected = ids(module([en, de], batches_per_epoch=2).train_dataloader())
    for given, change in (({"en": "en.jsonl", "de": "gone.jsonl"}, ".de"), (["en.jsonl"], "+")):
        settings = {"train_cuts": given, "max_duration": 40, "batches_per_epoch": 2, "num_workers": 0}
        data = {"class_path": "lightning_dataperf.WeightedLangDataModule", "init_args": settings}
        config = json.dumps({"seed_everything": 0, "data": data, "trainer": {"max_epochs": 1, "limit_val_batches": 0}})
        seen = run(config.encode(), f"--data.train_cuts{change}=de.jsonl")
        assert {name[:2] for batch in seen for name in batch} == {"en", "de"} and len(seen) == len(expected)


def test_alpha_beside_weights_is_null_or_refused(stream):
    assert run(CONFIG.encode(), "--data.alpha=null") == stream[:6]
    with pytest.raises(ValueError, match="would do nothing"):
        run(CONFIG.encode(), "--data.alpha=0")
