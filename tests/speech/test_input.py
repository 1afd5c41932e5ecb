import gzip
import itertools
import json
import os
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lhotse import CutSet, Fbank, MultiCut, Recording, RecordingSet
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures

from lightning_dataperf import WeightedLangDataModule
from lightning_dataperf.process import host
from lightning_dataperf.speech.input import scan
from lightning_dataperf.speech.loading import audio
from tests import support
from tests.speech.support import LHOTSE_2, RATE, batches, corpus, cut, ids, module, recording, refusal, saved, shares

pytestmark = pytest.mark.filterwarnings("ignore:.*(Padding is about|No batch holds|A lambda was passed)")
PUBLIC = support.ROOT.parent / "shared/data/lhotse"


def stream(cuts, **options):
    return ids(module(cuts, **options).train_dataloader())


def test_every_form_of_the_same_cuts_gives_the_same_stream():
    cuts = corpus({"en": 60, "de": 20})
    paths = [saved(cuts, f"cuts.{suffix}") for suffix in ("json", "json.gz", "jsonl", "jsonl.gz", "yaml")]
    halves = [saved(list(cuts)[:30], "a.jsonl"), Path(saved(list(cuts)[30:], "b.jsonl.gz"))]
    lazy = CutSet.from_jsonl_lazy(paths[3])
    named = {name: lazy.filter(lambda each, name=name: each.id.startswith(name)) for name in ("en", "de")}
    forms = [*paths, halves, CutSet.from_files(halves), lazy, lazy.shuffle(), lazy.map(lambda each: each), named]
    forms += [CutSet.from_file(halves[0]) + CutSet.from_file(halves[1]), lazy.perturb_volume(1.0, affix_id=False)]
    if LHOTSE_2:
        indexed = CutSet.from_file(paths[2], indexed=True, shuffle=True)
        forms += [indexed, indexed.filter(lambda each: True), CutSet.from_file(paths[2])]
    assert all(stream(form) == stream(cuts) for form in forms)


def test_lazy_augmentation_that_is_drawn_only_once_gets_a_warning(recwarn):
    lazy = CutSet.from_jsonl_lazy(saved(corpus({"en": 8})))
    module(lazy.shuffle().perturb_speed(1.1).filter(lambda each: True)).setup()
    assert not [each for each in support.warned(recwarn) if "random" in each]
    for changed in (lazy.map(lambda each: each.perturb_volume(random.random())), lazy.mix(corpus({"noise": 2}))):
        with pytest.warns(UserWarning, match="every epoch gets the same result"):
            module(changed).setup()


SAVED_AS = {
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "blank lines": lambda text: b"\n \n" + text.replace(b"\n", b"\n\t\n"),
    "no last newline": bytes.rstrip,
    "utf-16": lambda text: text.decode().encode("utf-16"),
    "packed, whatever its name": lambda text: gzip.compress(text[:999]) + gzip.compress(text[999:]),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(form, suffix, monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_BYTES", 997)
    cuts = corpus({"é 日本": 25, "de": 10})
    Path("AS SAVED.TXT").write_bytes(SAVED_AS[form](Path(saved(cuts, f"clean.{suffix}")).read_bytes()))
    assert batches(module("AS SAVED.TXT")) == batches(module(cuts))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(st.tuples(st.text(max_size=6), st.sampled_from(["\n", "\r\n", "\n\n"])), min_size=1), st.integers(4, 900)
)
def test_each_row_points_at_its_text_and_line(monkeypatch, lines, block):
    monkeypatch.setattr(scan, "_BLOCK_BYTES", block)
    texts = [json.dumps(cut(name).to_dict(), ensure_ascii=False) for name, _ in lines]
    whole = "".join(text + end for text, (_, end) in zip(texts, lines, strict=True)).encode()
    Path("cuts.jsonl").write_bytes(whole)
    rows, _, _ = scan.scan("cuts.jsonl", "language", None)
    assert [whole[row["offset"] :][: row["length"]].decode().rstrip("\r\n") for row in rows] == texts
    assert [whole.splitlines()[line - 1].decode() for line in rows["line"]] == texts


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_nan_in_a_custom_field_reads_as_it_does_in_lhotse(suffix):
    path = saved([cut("a", custom={"snr": float("nan")}), cut("b")], f"cuts.{suffix}")
    assert sorted(sum(stream(path), [])) == ["a", "b"]


def test_a_thousand_sources_need_no_descriptors():
    sources = {f"l{k}": saved([cut(f"{k}-{j}") for j in range(2)], f"{k}.jsonl.gz") for k in range(1200)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert len(set(sum(stream(sources, num_workers=1), []))) == 2400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def first_letter(each):
    return each.id[0]


@pytest.mark.parametrize(
    "group_by", ["speaker", "accent", "room", first_letter, f"{__name__}.first_letter", "recording_id"]
)
@pytest.mark.parametrize("store", [list, saved])
def test_other_ways_to_group(group_by, store):
    cuts = []
    for name, size in (("a", 90), ("b", 10)):
        more = {"speaker": name, "custom": {"accent": name}, "audio": recording(f"{name}.wav")}
        cuts += [cut(f"{name}{k}", **more).with_custom("room", name) for k in range(size)]
    drawn = sum(stream(store(cuts), group_by=group_by, weights={"a": 1, "b": 1}, max_duration=5), [])
    assert sum(name[0] == "b" for name in drawn) / len(drawn) == pytest.approx(0.5, abs=0.011)


def test_a_named_or_single_source_needs_no_language():
    path = saved([cut(f"c{k}", language=None) for k in range(4)])
    assert next(iter(module({"no": path}, dataset=None).train_dataloader()))["language"] == ["no"] * 4
    assert next(iter(module(path, dataset=None).train_dataloader()))["language"] == [None] * 4
    assert len(shares(batches(module(corpus({"en": 9, "de": 3}), group_by=None)))) == 2


def kinds_of_cut():
    stereo = recording("stereo.flac", channels=2)
    many = MultiCut("multi", 1.0, 2.0, [0, 1], cut("multi", 2.0).supervisions, recording=stereo)
    mixed = cut("one", 2.0).mix(cut("two", 1.5, start=3.0), offset_other_by=1.0, snr=10).with_id("mixed")
    others = [cut("other rate", audio=recording("fast.wav", 2 * RATE)), cut("fast").perturb_speed(1.1)]
    return [cut("mono", 1.234, start=0.5), many, mixed, cut("padded").pad(3.0).with_id("padded"), *others]


@pytest.mark.parametrize("store", [list, saved])
def test_the_default_batch_of_mono_mixed_multichannel_and_resampled_cuts(store):
    cuts = {each.id: each for each in kinds_of_cut()}
    for batch in module(store(cuts.values()), dataset=None, sampling_rate=RATE).train_dataloader():
        assert list(batch) == ["audio", "audio_lens", "text", "language", "cut_ids"]
        assert batch["audio"].dtype == torch.float32 and set(batch["language"]) == {"en"}
        for name, row, length, text in zip(
            batch["cut_ids"], batch["audio"], batch["audio_lens"], batch["text"], strict=True
        ):
            expected = cuts.pop(name).resample(RATE).load_audio().mean(axis=0)
            assert length == len(expected) and np.array_equal(row[:length], expected) and not row[length:].any()
            assert name != "mixed" or text == "words of one words of two"
    assert not cuts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1.9), st.floats(0.01, 2), st.sampled_from(["a.wav", "a.flac"]))
def test_our_reading_of_a_plain_file_is_lhotses(start, duration, name):
    each = cut("c", min(duration, 2 - start), audio=recording(name, 22050, seconds=2), start=start)
    assert np.array_equal(audio.load_padded([each])[0], each.load_audio())


def test_a_dataset_of_lhotses_own():
    cuts = [cut(f"c{k}", audio=recording("wide.wav", 16000, seconds=2)) for k in range(6)]
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(Fbank()))
    (batch,) = module(saved(cuts), dataset=dataset, num_workers=1).train_dataloader()
    assert batch["inputs"].shape == (6, 100, 80)


def with_line(text):
    lines = Path(saved(corpus({"en": 5}))).read_bytes().splitlines()
    lines[2] = text if isinstance(text, bytes) else json.dumps(text(json.loads(lines[2]))).encode()
    Path("bad.jsonl.gz").write_bytes(gzip.compress(b"\n\n".join(lines)))
    return "bad.jsonl.gz"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"id": "x", ', "it is not JSON"),
        (b'{"id": "\xff"}', "not UTF-8"),
        (b"7", "holds a int"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"audio_filepath": "a.wav"}', "NeMo"),
        (lambda fields: fields | {"start": None}, "cut 'en-2' has a `start` of None"),
        (lambda fields: fields | {"start": -0.5}, "cut 'en-2' has a `start` of -0.5"),
        (lambda fields: {key: value for key, value in fields.items() if key != "duration"}, "cut 'en-2'"),
        (lambda fields: fields | {"lang": "en"}, "cut 'en-2'"),
        (lambda fields: fields | {"duration": "3"}, "cut 'en-2' has no valid duration"),
        (lambda fields: fields | {"duration": -1}, "cut 'en-2' has no valid duration"),
        (lambda fields: fields | {"duration": 0}, "cut 'en-2' lasts 0 s"),
        (lambda fields: fields | {"duration": 41}, "cut 'en-2' lasts 41 s, longer than `max_duration`"),
        (lambda fields: fields | {"supervisions": []}, "cut 'en-2' has no language"),
        (lambda fields: fields | {"supervisions": [fields["supervisions"][0] | {"language": " "}]}, "has no language"),
        (lambda fields: fields | {"recording": fields["recording"] | {"sampling_rate": 8}}, "rate of 8 Hz, but"),
    ],
    ids=itertools.count(),
)
def test_a_bad_line_is_refused_with_its_file_and_number(line, words):
    message = refusal(with_line(line))
    assert "bad.jsonl.gz, line 5: " in message and words in message


def test_a_bad_start_is_refused_in_memory_in_a_mixed_cut_and_in_a_stream():
    early = cut("early", start=-1.0)
    assert "train_cuts: cut 'early' has a `start` of -1.0" in refusal([cut("a"), early])
    assert "line 1: cut 'mixed' has a `start`" in refusal(saved([cut("a").mix(early).with_id("mixed")]))
    stream = type("Stream", (), {"__iter__": lambda self: iter([early])})()
    assert "has a `start`" in refusal({"en": CutSet(stream)}, batches_per_epoch=1)
    said_before = cut("a", start=1.0)
    said_before.supervisions[0].start = -0.5
    assert ids(module(saved([said_before])).train_dataloader()) == [["a"]]


def test_a_fault_far_into_a_file_that_processes_share_has_the_right_line(monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_BYTES", 2000)
    path = saved(corpus({"en": 300}))
    Path(path).write_text(Path(path).read_text() + "oops\n")
    assert "line 301: it is not JSON" in refusal(path)


def test_a_json_manifest_names_the_line_too():
    path = saved([cut("a"), cut("b", language=None)], "cuts.json")
    text = Path(path).read_text()
    assert f"line {text[: text.index(chr(34) + 'b' + chr(34))].count(chr(10))}: cut 'b'" in refusal(path)
    Path(path).write_text(text[:-30])
    assert "it is not JSON" in refusal(path)


def test_sources_that_are_empty_absent_or_something_else():
    good = saved(corpus({"en": 40}), "good.jsonl.gz")
    Path("empty.jsonl").write_text("\n")
    Path("short.jsonl.gz").write_bytes(Path(good).read_bytes()[:-40])
    RecordingSet([recording()]).to_file("recordings.jsonl")
    os.mkdir("folder")
    assert "empty.jsonl is empty" in refusal([good, "empty.jsonl"])
    assert "train_cuts['de'] is empty" in refusal({"en": good, "de": CutSet()})
    assert "is empty" in refusal(CutSet.from_file(good).repeat().filter(lambda each: False))
    assert "`train_cuts` is empty" in refusal([]) and "`train_cuts` is empty" in refusal({})
    assert "cut short" in refusal("short.jsonl.gz") and "a recording, not a cut" in refusal("recordings.jsonl")
    assert "not a Shar folder" in refusal("folder") and "glob" in refusal("*.jsonl", FileNotFoundError)
    assert "read only once" in refusal(CutSet(iter([])), TypeError) and "got a int" in refusal(3, TypeError)
    assert "in quotes" in refusal({False: good}, TypeError)


def test_groups_and_weights_that_do_not_match():
    cuts = corpus({"en": 5, "de": 5}, {"en": 1, "de": 5})
    assert "names 'fr', but the groups are 'de', 'en'" in refusal(cuts, weights={"en": 1, "de": 1, "fr": 1})
    assert "no weight for 'de'" in refusal(cuts, weights={"en": 1})
    assert "group 'de' is empty" in refusal(cuts, max_cut_duration=2)
    assert "has no dialect" in refusal(cuts, group_by="dialect")
    assert "Hz" in refusal(cuts, val_cuts=[cut("v", audio=recording("other.wav", 2 * RATE))])


@pytest.mark.parametrize(
    "options",
    [
        *({"weights": bad} for bad in ({"en": -1}, {"en": 0}, {"en": float("nan")}, {False: 1}, [1, 2])),
        *({"alpha": -1}, {"alpha": "0.3"}, {"weight_by": "hours"}, {"max_duration": 0}, {"batches_per_epoch": 0}),
        *({"max_cut_duration": 1, "min_cut_duration": 2}, {"sampling_rate": 16.0}, {"dataset": len}, {"seed": -1}),
        *({"on_error": "ignore"}, {"num_workers": -1}, {"group_by": "no.such.function"}, {"cache_dir": 3}),
        *({"quadratic_duration": 0}, {"max_cuts": 0}, {"eval_dataset": len}, {"separate_eval_loaders": "yes"}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        WeightedLangDataModule("never read", **options)


def test_labels_that_look_alike_and_the_users_own_repeat_get_a_warning():
    with pytest.warns(UserWarning, match="'EN' and 'en' and 'en ' differ only in case or spaces"):
        module(corpus({"en": 9, "EN": 9, "en ": 9})).setup()
    with pytest.warns(UserWarning, match="labels 'de' and 'de.'; 'en-US' and 'en_US' differ"):
        module(corpus({"de": 9, "de.": 9, "en-US": 9, "en_US": 9, "1-11": 9, "11-1": 9})).setup()
    with pytest.warns(UserWarning, match="how accents are encoded"):
        module(corpus({"\xe9": 9, "e\u0301": 9})).setup()
    with pytest.warns(UserWarning, match="`repeat` or `mux` of yours"):
        assert stream(corpus({"en": 30}).repeat()) == stream(corpus({"en": 30}))
    halves = corpus({"en": 30}), corpus({"de": 9})
    with pytest.warns(UserWarning, match="`repeat` or `mux` of yours"):
        assert stream(CutSet.mux(*halves).perturb_speed(1.1)) == stream([each.perturb_speed(1.1) for each in halves])


def with_missing_audio(good=40, bad=3):
    gone = recording("gone.wav")
    os.remove("gone.wav")
    return saved([cut(f"bad{k}", 9.0, audio=gone) for k in range(bad)] + [cut(f"good{k}") for k in range(good)])


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_audio_names_its_cut(workers):
    with pytest.raises(RuntimeError, match=r"cuts.jsonl, line \d: cut 'bad\d' has unreadable audio \(.*gone.wav"):
        stream(with_missing_audio(), dataset=None, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_or_is_skipped_and_counted_and_training_keeps_its_steps(workers, said):
    path = with_missing_audio()
    data = module(path, path, dataset=None, on_error="skip", num_workers=workers, max_duration=10)
    trained, scored = ids(data.train_dataloader()), ids(data.val_dataloader())
    assert len(trained) == len(data.train_dataloader()) and all(trained)
    assert sorted(sum(scored, [])) == sorted(set(sum(trained, []))) == sorted(f"good{k}" for k in range(40))
    assert len(data.skipped) == len(said("skipped")) == 3


def test_a_corrupt_file_says_why_and_a_rank_left_with_nothing_does_not_hang_the_others(monkeypatch):
    cuts = [cut(name, audio=recording("corrupt.wav")) for name in "ab"]
    Path("corrupt.wav").write_bytes(b"RIFF")
    monkeypatch.setattr(host, "rank_and_world_size", lambda: (0, 2))
    data = module(None, cuts, dataset=None, on_error="skip")
    with pytest.raises(RuntimeError, match="nothing readable to evaluate"):
        ids(data.val_dataloader())
    assert "Format not recognised" in str(data.skipped)


def test_skipping_gives_up_when_nothing_is_readable():
    with pytest.raises(RuntimeError, match="100 batches in a row had no readable audio"):
        stream(with_missing_audio(good=0, bad=1), dataset=None, on_error="skip")


class Failing:
    def __getitem__(self, cuts):
        raise KeyError("mine")


def test_the_users_own_exception_passes_through_even_when_skipping():
    with pytest.raises(KeyError, match="mine"):
        stream(corpus({"en": 5}), dataset=Failing(), on_error="skip")


@pytest.mark.skipif(not PUBLIC.exists(), reason="The public manifests are not here.")
def test_lhotses_own_manifests():
    shutil.copytree(PUBLIC / "test", "test", copy_function=shutil.copyfile)
    libri, lj = "test/fixtures/libri/cuts_no_feats.json", "test/fixtures/ljspeech/cuts.json"
    mp3 = CutSet([Recording.from_file("test/fixtures/common_voice_en_651325.mp3").to_cut()])
    named = {"libri": [libri], "lj": lj, "voice": mp3}
    assert "has no language" in refusal([libri, lj]) and "`sampling_rate`" in refusal(named)
    assert "has no recording" in refusal("test/fixtures/libri/cuts_no_recording.json", dataset=None)
    assert (
        len(stream("test/fixtures/libri/cuts_no_recording.json")) == len(stream("test/fixtures/libri/cuts.json")) == 1
    )
    found = {}
    for batch in module(named, named, dataset=None, sampling_rate=16000).val_dataloader():
        found |= zip(batch["text"], zip(batch["language"], batch["audio_lens"].tolist(), strict=True), strict=True)
    assert found["IN EIGHTEEN THIRTEEN"] == ("English", 24634) and len(found) >= 3
