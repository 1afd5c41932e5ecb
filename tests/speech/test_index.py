import os
import shutil
import time
from pathlib import Path

import pytest

from lightning_dataperf.cli.main import main
from lightning_dataperf.process import host
from lightning_dataperf.speech.input import index, tars
from lightning_dataperf.util.log import FallbackWarning
from tests.speech.nemo_files import heard, is_own_audio, tarred
from tests.speech.support import corpus, ids, module, saved
from tests.stages.fake_quota import limit_files_to


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda path, *more: (scanned.append(Path(path).name), scan(path, *more))[1])
    return scanned


def stream(cuts, **options):
    return ids(module(cuts, **{"cache_dir": "cache", **options}).train_dataloader())


def test_only_a_changed_manifest_is_read_again_even_with_its_size_and_time_kept(scans):
    paths = [saved(corpus({"en": 50}), "en.jsonl"), saved(corpus({"de": 50}), "de.jsonl.gz")]
    assert stream(paths) == stream(paths) and scans == ["en.jsonl", "de.jsonl.gz"]
    before = os.stat(paths[0])
    Path(paths[0]).write_text(Path(paths[0]).read_text().replace("en-", "EN-"))
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "EN-0" in sum(stream(paths), []) and scans[2:] == ["en.jsonl"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5], lambda data: bytes(40) + data[40:]])
def test_a_damaged_index_is_built_again(damage, scans):
    path = saved(corpus({"en": 50}))
    expected = stream(path)
    (file,) = Path("cache").rglob("*.index")
    file.write_bytes(damage(file.read_bytes()))
    assert stream(path) == expected and len(scans) == 2


def test_a_cache_that_cannot_be_written_costs_one_warning():
    paths = [saved(corpus({"en": 50}), "en.jsonl.gz"), saved(corpus({"de": 50}), "de.jsonl")]
    Path("file").touch()
    with pytest.warns(FallbackWarning, match="index cannot be saved") as warned:
        assert stream(paths, cache_dir="file/cache") == stream(paths)
    assert sum(each.category is FallbackWarning for each in warned) == 1


@pytest.mark.parametrize("name", ["cuts.jsonl", "cuts.jsonl.gz"])
def test_a_quota_that_is_reported_late_costs_one_warning_and_leaves_no_file(name, monkeypatch):
    path = saved(corpus({"en": 50}), name)
    expected = stream(path, cache_dir="elsewhere")
    limit_files_to(1000, monkeypatch)
    with pytest.warns(FallbackWarning, match="index cannot be saved.*quota") as warned:
        assert stream(path) == expected
    assert sum(each.category is FallbackWarning for each in warned) == 1
    assert os.listdir("cache/speech-index") == ["dataperf.lock"]


def test_nor_do_the_processes_that_index_tars_leave_one(monkeypatch):
    given, scan = tarred("en", 16, shards=8), tars._scan
    monkeypatch.setattr(tars, "_scan", lambda path, file: time.sleep(0.1 * ("_1." in path)) or scan(path, file))
    monkeypatch.setattr(host.Host, "cores", lambda self: 2)
    limit_files_to(10, monkeypatch)
    with pytest.warns(FallbackWarning, match="index cannot be saved"):
        found = heard(module(None, [given], dataset=None, cache_dir="cache").val_dataloader())
    assert len(found) == 16 and is_own_audio(found) and os.listdir("cache/speech-index") == ["dataperf.lock"]


def test_a_job_outlives_the_clearing_of_its_index(capsys):
    path = saved(corpus({"en": 50}), "en.jsonl.gz")
    loader = module(path, cache_dir="cache").train_dataloader()
    assert main(["cache", "list", "--cache-dir", "cache"]) == 0 and "speech-index" in capsys.readouterr().out
    assert main(["cache", "clear", "--cache-dir", "cache"]) == 0 and not os.listdir("cache")
    assert ids(loader) == stream(path)


def test_a_manifest_that_is_rewritten_under_a_job_never_gives_another_cut():
    path = saved(corpus({"en": 50}))
    loader = module(path).train_dataloader()
    shutil.copy(saved(corpus({"de": 50}), "other.jsonl"), path)
    with pytest.raises(RuntimeError, match="the manifest has changed since set-up"):
        ids(loader)
