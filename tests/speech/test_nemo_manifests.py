import itertools
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset

from lightning_dataperf import safe_mux
from lightning_dataperf.speech.input import parsing, paths, rows, tars
from lightning_dataperf.speech.input.nemo import manifest as nemo_manifest
from tests.speech.nemo_files import (
    encoded,
    heard,
    is_own_audio,
    manifest,
    rows_of,
    signal,
    tarred,
    write_rows,
    write_tar,
)
from tests.speech.support import RATE, batches, fit, ids, module, refusal, shares

pytestmark = pytest.mark.filterwarnings("ignore:.*(Padding is about|No batch holds)")


def scored(cuts, **options):
    return heard(module(None, cuts, dataset=None, **options).val_dataloader())


@pytest.mark.parametrize("fields", [{}, {"sampling_rate": RATE}, {"offset": 0, "sample_rate": RATE}], ids=str)
def test_each_row_gives_its_own_audio(fields):
    found = scored(manifest("en", 20, **fields), num_workers=1)
    assert len(found) == 20 and is_own_audio(found)


def test_languages_are_mixed_and_other_fields_become_custom_ones():
    given = [
        manifest("en", 90, lang="en", pnc="yes", type="read"),
        manifest("de", 10, lang="de", pnc="no", type="read"),
    ]
    found = batches(module(given, weights={"en": 1, "de": 1}, max_duration=8))
    assert shares(found) == pytest.approx({"en": 0.5, "de": 0.5}, abs=0.011)
    assert {(each.lang, each.pnc, each.type) for batch in found for each in batch} == {
        ("en", "yes", "read"),
        ("de", "no", "read"),
    }
    by_field = batches(module(given, group_by="pnc", weights={"yes": 3, "no": 1}, max_duration=8))
    assert shares(by_field)["de"] == pytest.approx(0.25, abs=0.011)


@pytest.mark.parametrize("fields", [{}, {"sampling_rate": RATE}], ids=str)
def test_many_rows_share_one_file_by_their_offsets(fields):
    Path("long.wav").write_bytes(encoded(whole := signal(0, 20)))
    listed = [{"audio_filepath": "long.wav", "offset": k, "duration": 0.5, "text": str(k), **fields} for k in range(20)]
    (batch,) = module(write_rows("elsewhere/m.json", listed), dataset=None).train_dataloader()
    assert len(set(batch["cut_ids"])) == 20 and "long.wav-000300-000050" in batch["cut_ids"]
    assert all(np.array_equal(audio, whole[int(k) * RATE :][: RATE // 2]) for k, audio in heard([batch]).items())


def test_rounded_durations_stereo_and_icefalls_dataset():
    Path("short.wav").write_bytes(encoded(signal(0, 0.996)))
    Path("stereo.wav").write_bytes(encoded(np.stack([signal(0, 1), signal(2, 1)], 1)))
    listed = [{"audio_filepath": f"{name}.wav", "duration": 1.0, "text": name} for name in ("short", "stereo")]
    found = scored(write_rows("m.json", listed))
    assert len(found["short"]) == 996 and np.array_equal(found["stereo"], signal(1, 1))
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    texts = [batch["supervisions"]["text"] for batch in module(manifest("en", 8), dataset=dataset).train_dataloader()]
    assert sorted(sum(texts, [])) == [f"en {k}" for k in range(8)]


@pytest.mark.parametrize("group_by", ["language", lambda cut: cut.lang])
def test_set_up_opens_no_audio(group_by, monkeypatch):
    given = [manifest("en", 9, lang="en"), tarred("de", 9, lang="de")]
    monkeypatch.setattr(soundfile, "SoundFile", None)
    monkeypatch.setattr(tars.Tar, "_open", None)
    shutil.move(given[0], "moved.json")
    data = module(["moved.json", given[1]], ["moved.json", given[1]], group_by=group_by, weights={"en": 1, "de": 1})
    data.setup()
    assert len(data.train_dataloader()) >= 1


def test_rows_marked_skipme_are_left_out_and_counted(said):
    os.chdir(Path(manifest("en", 5)).parent)
    listed = rows_of("en", 5, sampling_rate=RATE, lang="en")
    listed[0]["_skipme"], listed[1]["_skipme"], listed[2]["_skipme"] = "too noisy", 1, False
    odd = write_rows("odd.json", [{"audio_filepath": "x.wav", "_skipme": True}])
    data = module([write_rows("m.json", listed), odd], "m.json")
    assert sorted(sum(ids(data.train_dataloader()), [])) == sorted(sum(ids(data.val_dataloader()), []))
    assert sorted(sum(ids(data.val_dataloader()), [])) == ["en2.wav", "en3.wav", "en4.wav"]
    assert said("`_skipme`: 3 rows") and said("`val_cuts`. Left out for `_skipme`: 2 rows")
    assert "every row is marked `_skipme`" in refusal(odd)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"duration": None}, "needs a `duration`"),
        ({"duration": "2"}, "needs a `duration`"),
        ({"duration": 0}, "lasts 0 s"),
        ({"duration": 50}, "longer than `max_duration`"),
        ({"offset": -1}, "its `offset`"),
        ({"audio_filepath": ["left.wav", "right.wav"]}, "one file"),
        ({"sampling_rate": "16k"}, "its `sampling_rate`"),
        ({"sampling_rate": 8000}, "rate of 8000 Hz, but"),
        ({"lang": None}, "has no language"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_refused_with_its_line(change, words):
    listed = rows_of("en", 5, lang="en", sampling_rate=RATE)
    listed[3] |= change
    message = refusal(write_rows("m.json", listed))
    assert "m.json, line 4: " in message and words in message


values = st.none() | st.booleans() | st.integers(-1, 20_000) | st.floats(-1, 99) | st.text(" ab", max_size=2)
optional = dict.fromkeys(["offset", "lang", "language", "sampling_rate", "sample_rate", "_skipme", "room"], values)
optional |= {"channel_selector": values, "validation_status": st.sampled_from([None, "pass", "fail"])}


@given(
    st.fixed_dictionaries({"audio_filepath": st.just("a.wav"), "duration": st.floats(0, 99)}, optional=optional),
    st.sampled_from([None, "language", "room"]),
)
def test_the_index_agrees_with_the_cut(fields, field):
    labels = rows.LabelNumbers()
    try:
        (row,) = parsing.parse([json.dumps(fields).encode()], field, labels)
    except rows.MalformedCut:
        with pytest.raises(rows.MalformedCut):
            nemo_manifest.parse(fields)
        return
    assert (row["rate"] == rows.SKIPPED) == bool(fields.get("_skipme"))
    assert (row["rate"] in rows.LEFT_OUT) == bool(fields.get("_skipme") or fields.get("validation_status") == "fail")
    if row["rate"] not in rows.LEFT_OUT:
        cut = nemo_manifest.unopened_cut(nemo_manifest.parse(fields), "a.wav", None)
        assert (row["key"], row["duration"], *labels) == (rows.key_of(cut.id), cut.duration, rows.label_of(cut, field))


@pytest.mark.parametrize("max_duration", [40, 2.75])
def test_rates_that_no_row_gives_are_refused_as_the_audio_is_read_or_are_resampled(max_duration):
    given = {"en": manifest("en", 8), "de": manifest("de", 8, rate=2 * RATE)}
    with pytest.raises(ValueError, match=r"manifest.json, line \d: cut .* Hz, but .* Pass `sampling_rate`"):
        ids(module(given, dataset=None, max_duration=max_duration).train_dataloader())
    found = scored(given, sampling_rate=RATE, max_duration=max_duration)
    assert len(found["de 3"]) == len(found["en 3"]) == 1750


@pytest.mark.parametrize("dataset", [{}, {"dataset": None}], ids=str)
def test_audio_that_is_absent_corrupt_or_too_short_is_named_or_skipped(dataset):
    path = manifest("en", 8)
    os.remove("en/en0.wav")
    Path("en/en1.wav").write_bytes(b"RIFF")
    shutil.copy("en/en2.wav", "en/en7.wav")
    with pytest.raises(RuntimeError, match=r"manifest.json, line \d: cut 'en\d.wav' has unreadable audio"):
        ids(module(path, **dataset).train_dataloader())
    data = module(None, path, on_error="skip", **dataset)
    assert sorted(sum(ids(data.val_dataloader()), [])) == [f"en{k}.wav" for k in range(2, 7)]
    assert all(words in str(data.skipped) for words in ("does not exist", "not recognised", "only 1.5 s of the row's"))
    with pytest.raises(RuntimeError, match="unreadable audio"):
        list(itertools.islice(safe_mux(path), 8))


@pytest.mark.parametrize("one_manifest", [False, True, "without shard_id"])
def test_a_tarred_set_gives_each_row_its_own_audio(one_manifest):
    given = tarred("en", 40, shards=9)
    if one_manifest:
        given |= {"manifest_filepath": "en/all.json", "tarred_audio_filepath": given.pop("tarred_audio_filepaths")}
    if one_manifest == "without shard_id":
        write_rows("en/all.json", rows_of("en", 40, "flac"))
    found = scored([given], num_workers=1)
    assert len(found) == 40 and is_own_audio(found)


def test_a_tarred_set_has_the_stream_and_the_resume_of_its_plain_manifest(monkeypatch):
    given = tarred("en", 90)
    plain = write_rows("plain.json", listed := rows_of("en", 90, "flac", sampling_rate=RATE))
    for row in listed:
        Path(row["audio_filepath"]).write_bytes(encoded(signal(0, row["duration"]), suffix="flac"))
    expected = fit(module([{"type": "nemo", "manifest_filepath": plain}], batches_per_epoch=3), max_epochs=2).seen
    first = module([given], batches_per_epoch=3, num_workers=1)
    assert ids(first.train_dataloader()) == expected[:3]
    monkeypatch.setattr(tarfile, "open", None)
    resumed = module([given], batches_per_epoch=3)
    resumed.load_state_dict(first.state_dict())
    assert ids(resumed.train_dataloader()) == expected[3:]


def test_parts_of_one_member_and_one_name_in_two_shards():
    write_tar("audio_0.tar", {"./talk.wav": encoded(whole := signal(0, 9)), "unlisted.wav": b""})
    write_tar("audio_1.tar", {"talk.wav": encoded(other := signal(7, 1))})
    names = ["talk.wav", "talk-sub1.wav", "talk-sub2.wav"]
    listed = [{"audio_filepath": name, "offset": 2.0 * k, "shard_id": 0} for k, name in enumerate(names)]
    listed.append({"audio_filepath": "talk.wav", "shard_id": 1})
    write_rows("m.json", [row | {"duration": 1.0, "text": str(k)} for k, row in enumerate(listed)])
    found = scored({"type": "nemo_tarred", "manifest_filepath": "m.json", "tarred_audio_filepaths": "audio_{0..1}.tar"})
    assert all(np.array_equal(found[str(k)], whole[2000 * k :][:1000]) for k in range(3))
    assert np.array_equal(found["3"], other)


def test_tars_that_do_not_match_their_manifest_are_refused_at_set_up():
    given = tarred("en", 9)
    whole = Path("en/audio_1.tar").read_bytes()
    assert "Give both the same range" in refusal([given | {"tarred_audio_filepaths": "en/audio_{0..1}.tar"}])
    assert "no file " in refusal([given | {"tarred_audio_filepaths": "en/audio_{0..3}.tar"}], FileNotFoundError)
    assert "at a URL" in refusal([given | {"tarred_audio_filepaths": "s3://bucket/audio_{0..2}.tar"}])
    loader = module([given]).train_dataloader()
    write_tar("en/audio_1.tar", {"en1.flac": b""})
    with pytest.raises(RuntimeError, match=r"audio_1\.tar has changed since set-up"):
        ids(loader)
    assert "manifest_1.json, line 2: 'en4.flac' is not in" in refusal([given])
    assert "all.json, line 5: 'en4.flac' is in no tar numbered 1" in refusal(
        [given | {"manifest_filepath": "en/all.json"}]
    )
    Path("en/audio_1.tar").write_bytes(whole[:600])
    assert "audio_1.tar is compressed, damaged or cut short" in refusal([given])
    with pytest.raises(RuntimeError, match="name the tars in an `input_cfg`"):
        ids(module("en/sharded_manifests/manifest_{0..2}.json").train_dataloader())


@given(
    st.integers(0, 120), st.integers(0, 12), st.integers(0, 4), st.sampled_from(["{}", "()", "[]", ("_OP_", "_CL_")])
)
def test_a_shard_pattern_names_both_ends_and_keeps_its_zeros(first, more, width, marks):
    pattern = f"run (1)/a_{marks[0]}{first:0{width}}..{first + more:0{width}}{marks[1]}.tar"
    assert paths.expand(pattern) == [f"run (1)/a_{k:0{width}}.tar" for k in range(first, first + more + 1)]


@pytest.mark.parametrize("row", [{"sample_rate": 1100}, {"sampling_rate": RATE, "duration": 1.45}])
def test_the_audio_is_the_files_whatever_the_row_says(row):
    data = module(manifest("en", 1, **{"duration": 1} | row), dataset=None, sampling_rate=RATE)
    Path("en/en0.wav").write_bytes(encoded(signal(0, 1)))
    assert is_own_audio(heard(data.train_dataloader()))


def test_members_that_were_given_another_codec():
    entry = tarred("en", 6)
    rows = [json.loads(line.replace(".flac", ".wav")) for line in Path("en/all.json").read_text().splitlines()]
    found = heard(
        module(entry | {"manifest_filepath": write_rows("en/all.json", rows)}, dataset=None).train_dataloader()
    )
    assert len(found) == 6 and is_own_audio(found)


def test_a_row_that_is_not_utf_8_is_refused_at_set_up():
    path = Path(manifest("en", 5))
    path.write_bytes(path.read_bytes().replace(b"en 3", "grüß".encode("cp1252")))
    with pytest.raises(ValueError, match="line 4: it is not UTF-8"):
        module(path).setup("fit")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"type": "nemo", "text_field": "anwser"}, {}, "`text_field` is 'anwser', which no row .* 'text'"),
        ({"type": "nemo", "lang_field": "lnag"}, {}, "`lang_field` is 'lnag'"),
        ({"type": "nemo"}, {"group_by": "speaker"}, "`group_by` would do nothing"),
        ({"type": "nemo", "tags": {"pnc": False}}, {}, "in quotes"),
        ({}, {}, "no `type`. Add one"),
        ([["en/manifest.json", 0.7]], {}, "a path with a weight. Put that list in an entry"),
        ("a.json,b.json", {}, "For several paths, pass a list"),
    ],
)
def test_usual_mistakes_are_told_their_fix(given, options, message):
    path = manifest("en", 4, pnc="no")
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        module([given | {"manifest_filepath": path}] if isinstance(given, dict) else given, **options).setup("fit")
