import gzip
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet

from lightning_dataperf.cli.main import main
from lightning_dataperf.process import host
from lightning_dataperf.speech.input import tars
from lightning_dataperf.util.log import FallbackWarning
from tests.speech.support import LHOTSE_2, batches, corpus, ids, module, refusal, saved, shar

pytestmark = pytest.mark.filterwarnings("ignore:.*(Padding is about|No batch holds)")


def test_a_folder_has_the_stream_of_its_manifest_and_resumes_by_a_seek(monkeypatch):
    cuts = corpus({"en": 150, "de": 40}).shuffle()
    folder, plain = shar(cuts), module(saved(cuts))
    expected = ids(plain.train_dataloader())
    forms = [folder, CutSet.from_shar(in_dir=folder, shuffle_shards=True)]
    if LHOTSE_2:
        os.mkdir("plain")
        cuts.to_shar("plain", {"recording": "wav"}, shard_size=50, compress_jsonl=False)
        forms += ["plain", CutSet.from_shar(in_dir="plain", indexed=True)]
    assert all(ids(module(form).train_dataloader()) == expected for form in forms)
    monkeypatch.setattr(tarfile, "open", None)
    resumed = module(folder, num_workers=1)
    resumed.load_state_dict(plain.state_dict())
    assert ids(resumed.train_dataloader()) == ids(plain.train_dataloader())


def test_a_rank_reads_only_its_own_audio(monkeypatch):
    folder, read, lengths = shar(corpus({"en": 200})), tars.Tar.read, []
    monkeypatch.setattr(host, "rank_and_world_size", lambda: (3, 8))
    monkeypatch.setattr(
        tars.Tar, "read", lambda tar, offset, length: lengths.append(length) or read(tar, offset, length)
    )
    assert len(sum(batches(module(folder)), [])) == len(lengths) < 50


def with_other_fields():
    cuts = list(corpus({"en": 12}, spread=(1, 2)))
    for number, each in enumerate(cuts):
        cuts[number] = each.with_custom("room", "ab"[number % 3 == 0])
        if number % 2:
            cuts[number] = cuts[number].attach_tensor("embedding", np.full(3, number, np.float32))
    os.mkdir("shar")
    fields = {"recording": "flac", "embedding": "numpy", "room": "jsonl"}
    CutSet(cuts).to_shar("shar", fields, shard_size=5, warn_unused_fields=False)
    added = [{"cut_id": each.id, "score": number} for number, each in enumerate(cuts)]
    for shard in range(3):
        text = "".join(json.dumps(line) + "\n" for line in added[shard * 5 :][:5])
        Path(f"shar/score.{shard:06}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return "shar"


def test_every_field_is_as_lhotses_reader_gives_it_even_once_the_cache_is_cleared():
    folder = with_other_fields()
    loader = module(None, folder, cache_dir="cache").val_dataloader()
    assert main(["cache", "clear", "--cache-dir", "cache"]) == 0
    found = {each.id: each for batch in loader for each in batch["cuts"]}
    for each in CutSet.from_shar(in_dir=folder):
        ours = found.pop(each.id)
        assert np.array_equal(ours.load_audio(), each.load_audio()) and (ours.room, ours.score) == (
            each.room,
            each.score,
        )
        assert ours.has_custom("embedding") == each.has_custom("embedding")
        assert not each.has_custom("embedding") or np.array_equal(ours.load_embedding(), each.load_embedding())
    assert not found


def test_a_field_in_a_file_of_its_own_can_group_and_no_cache_is_needed():
    Path("file").touch()
    weights = dict.fromkeys(map(str, range(12)), 0) | {"7": 1}
    with pytest.warns(FallbackWarning, match="index cannot be saved"):
        found = batches(module(with_other_fields(), group_by="score", weights=weights, cache_dir="file/cache"))
    assert [[each.id for each in batch] for batch in found] == [["en-7"]]


def test_another_shards_tar_is_refused_and_a_compressed_one_streams():
    folder = shar(corpus({"en": 40}))
    shutil.copy(f"{folder}/recording.000000.tar", f"{folder}/recording.000001.tar")
    assert "cuts.000001.jsonl.gz, line 1: " in refusal(folder)
    tar = Path(shar(corpus({"en": 9}), "packed"), "recording.000000.tar")
    tar.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
    tar.unlink()
    assert "`batches_per_epoch`" in refusal("packed") and len(batches(module("packed", batches_per_epoch=3))) == 3
