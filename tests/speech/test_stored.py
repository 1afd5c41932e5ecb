"""What a release stored must open in every later one."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dataperf import WorkerTuner
from lightning_dataperf.datamodule import indexes
from lightning_dataperf.speech.input import index, parsing
from lightning_dataperf.speech.input.rows import NOT_PASSED, UNKNOWN_RATE, key_of
from tests import support
from tests.speech.nemo_files import call, encoded, heard, signal, write_rows, write_tar
from tests.speech.support import cut, fit, ids, module, shar

STORED = support.ROOT / "tests/stored"


def cuts():
    sizes = {"en": 700, "de": 90, "cy": 12}
    return [cut(f"{name}-{k}", 1 + k * 37 % 64 / 8, name) for name, size in sizes.items() for k in range(size)]


def test_a_checkpoint_goes_on_with_the_same_batches(recwarn):
    stored = json.loads((STORED / "speech-state-0.3.0.json").read_text())
    data = module(cuts(), batches_per_epoch=len(stored["next"]))
    data.load_state_dict(stored["state"])
    assert ids(data.train_dataloader()) == stored["next"] and not support.warned(recwarn)


def test_a_checkpoint_of_a_streamed_shar_folder_does_too(recwarn):
    stored = json.loads((STORED / "speech-shar-state-0.3.0.json").read_text())
    folder = shar(cuts()[640:])
    recwarn.clear()  # lhotse 2 warns as it writes compressed shards.
    data = module(folder, weights={"en": 3, "de": 2, "cy": 1}, batches_per_epoch=len(stored["next"]))
    data.load_state_dict(stored["state"])
    assert ids(data.train_dataloader()) == stored["next"] and not support.warned(recwarn)


def test_the_index_of_a_tar():
    found = index._read(STORED / "speech-tar-0.4.0.index", "audio_0.tar", [1, 2, 3])
    assert found.rows[["offset", "length", "key"]].tolist() == [(512, 3, key_of("a")), (1536, 600, key_of("x/b"))]
    assert [found.labels[label] for label in found.rows["label"]] == [".wav", ".flac"]


def test_an_index():
    path = STORED / "speech-0.3.0.index"
    found = index._read(path, "cuts.jsonl.gz", [1, 2, 3])
    texts = [path.read_bytes()[row["offset"] :][: row["length"]] for row in found.rows]
    assert [parsing.cut_of(parsing.fields_of(text)).id for text in texts] == ["a", "b"]
    assert [found.labels[label] for label in found.rows["label"]] == ["en", "de"]
    assert found.rows[["duration", "line", "rate"]].tolist() == [(1.5, 1, 1000), (2.0, 2, 1000)]


def reviewed_calls():
    """The first row has not passed, and the others are two sides of the tar's second member."""
    write_tar(
        "audio_0.tar", {"0.wav": encoded(signal(9, 1)), "1.wav": encoded(np.stack([signal(1, 1), signal(2, 1)], 1))}
    )
    rows = [{"audio_filepath": "0.wav", "validation_status": "fail"}]
    rows += [{"audio_filepath": "1.wav", "channel_selector": side, "text": str(side)} for side in (0, 1)]
    write_rows("calls.json", [row | {"duration": 1.0} for row in rows])
    return {"type": "nemo_tarred", "manifest_filepath": "calls.json", "tarred_audio_filepaths": "audio_0.tar"}


def from_release(name, source, kind, monkeypatch):
    """These were stored with stamps that hold no times."""
    monkeypatch.setattr(indexes, "stamp", lambda found: [found.st_size])
    path = index.path_of(Path("cache"), source, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(STORED / f"speech-{name}.index", path)


def test_an_index_of_format_1_is_used_as_it_is_and_gives_the_transcript(monkeypatch):
    call([{"normalized_text": "hello"}])
    from_release("nemo-0.4.0", "call.json", None, monkeypatch)
    monkeypatch.delattr(index, "scan")
    assert list(heard(module(None, "call.json", dataset=None, cache_dir="cache").val_dataloader())) == ["hello"]


def test_one_that_ignored_fields_of_its_rows_is_built_again(monkeypatch):
    given, members = reviewed_calls(), ["members", os.path.abspath("audio_0.tar")]
    from_release("calls-0.4.0", "calls.json", None, monkeypatch)
    from_release("members-0.4.0", "calls.json", members, monkeypatch)
    assert len(index.cached(Path("cache"), "calls.json", None, None).rows) == 3
    assert len(index.cached(Path("cache"), "calls.json", members, None, ["audio_0.tar"]).rows) == 3
    found = heard(module(None, [given], dataset=None, cache_dir="cache").val_dataloader())
    assert sorted(found) == ["0", "1"] and all(np.array_equal(found[side], signal(int(side) + 1, 1)) for side in found)


def test_an_index_of_format_2_is_used_as_it_is(monkeypatch):
    given = reviewed_calls()
    from_release("calls-0.5.0", "calls.json", None, monkeypatch)
    monkeypatch.delattr(index, "scan")
    stored = index.load(Path("cache"), "calls.json", None)
    sides = [(side + 2, 1.0, key_of(f"1.wav-ch{side}"), UNKNOWN_RATE) for side in (0, 1)]
    assert stored.format == 2 and stored.labels == [""]
    assert stored.rows[["line", "duration", "key", "rate"]].tolist() == [(1, 0.0, key_of(""), NOT_PASSED), *sides]
    found = heard(module(None, [given], dataset=None, cache_dir="cache").val_dataloader())
    assert sorted(found) == ["0", "1"] and all(np.array_equal(found[side], signal(int(side) + 1, 1)) for side in found)


@pytest.mark.parametrize(
    ("name", "size", "labels"), [("search", 236, ["channel_selector", "validation_status"]), ("tags", 94, [])]
)
def test_the_indexes_that_only_record_a_check(name, size, labels):
    stored = index._read(STORED / f"speech-{name}-0.5.0.index", "manifest", [size])
    assert (stored.format, len(stored.rows), stored.labels) == (2, 0, labels)


def test_a_trainers_checkpoint_gives_the_tuner_and_the_stream_back():
    tuner, stored = WorkerTuner(), json.loads((STORED / "checkpoint-0.3.0.json").read_text())
    torch.save(stored["checkpoint"] | {"state_dict": {"weight": torch.zeros(1)}}, "stored.ckpt")
    model = fit(module(cuts(), batches_per_epoch=6), tuner, resume="stored.ckpt", max_epochs=2)
    assert model.seen == stored["next"]
    assert (tuner.decisions[0].step, tuner.decisions[0].workers) == (4, 2)
