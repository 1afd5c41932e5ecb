"""The fields of a NeMo row, and the keys of an `input_cfg` entry, that change what is loaded."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset

from lightning_dataperf import safe_mux
from tests import support
from tests.speech.nemo_files import call, encoded, entry, heard, input_cfg, is_own_audio, signal, tarred, write_rows
from tests.speech.support import RATE, batches, cut, module, refusal, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*(Padding is about|No batch holds)")


def scored(cuts, **options):
    return heard(module(None, cuts, dataset=None, **options).val_dataloader())


def one_row(**fields):
    Path("data").mkdir(exist_ok=True)
    Path("data/a.wav").write_bytes(encoded(signal(0, 1)))
    return write_rows("data/m.json", [{"audio_filepath": "a.wav", "duration": 1.0, **fields}])


@pytest.mark.parametrize("in_tar", [False, True])
@pytest.mark.parametrize("offset", [None, 0.5])
def test_each_row_gets_its_own_channels_and_id(in_tar, offset, recwarn):
    selectors = {"first": 0, "last": 2.0, "listed": [1], "two": [0, 1]}
    rows = [{"text": text, "channel_selector": each, "offset": offset} for text, each in selectors.items()]
    given = call([*rows, {"text": "all", "offset": offset}], in_tar)
    (batch,) = module(given, dataset=None).train_dataloader()
    first, found = round((offset or 0) * RATE), heard([batch])
    for text, level in {"first": 0, "last": 4, "listed": 2, "two": 1, "all": 2}.items():
        assert np.allclose(found[text], signal(level, 2)[first:][:RATE]), text
    assert sorted(name.partition("-ch")[2] for name in batch["cut_ids"]) == ["", "0", "0-ch1", "1", "2"]
    assert not support.warned(recwarn)


@pytest.mark.parametrize(("selector", "level"), [(2, 4), ("average", 2)])
def test_a_dataset_that_takes_only_mono_audio_gets_it(selector, level):
    given = call([{"text": "a", "channel_selector": selector, "offset": 0.5}])
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    (batch,) = module(given, dataset=dataset).train_dataloader()
    assert np.allclose(batch["inputs"][0], signal(level, 2)[500:1500])
    assert np.allclose(next(iter(safe_mux(given))).load_audio(), batch["inputs"])
    assert scored(given, sampling_rate=2 * RATE)["a"][1000] == pytest.approx(signal(level, 2)[1000], rel=0.02)


@pytest.mark.parametrize("keys", [{"channel_selector": 1}, {"tags": {"channel_selector": 1}}], ids=str)
def test_an_entry_or_its_group_selects_for_all_its_rows(keys):
    given = call([{"text": "a"}])
    for form in ([given | keys], {"input_cfg": [given], **keys}):
        assert np.array_equal(scored(form)["a"], signal(2, 1))
    assert "its own `channel_selector` is 0" in refusal([call([{"channel_selector": 0}]) | keys])


def test_a_channel_that_the_file_lacks_is_named():
    with pytest.raises(RuntimeError, match=r"line 1: .*`channel_selector` is 3, and the file's last channel is 2"):
        scored(call([{"channel_selector": 3}]))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"text": "own", "text_filepath": "a.txt", "normalized_text": "plain"}, "own"),
        ({"text": "", "normalized_text": "plain"}, ""),
        ({"text_filepath": "a.txt", "normalized_text": "plain"}, "grüß dich"),
        ({"text": None, "text_filepath": "data/a.txt"}, "grüß dich"),
        ({"text_filepath": None, "normalized_text": "plain"}, "plain"),
        ({"text": [{"lang": "en", "str": "hello "}, {"lang": "es", "str": "amigo"}]}, "hello amigo"),
    ],
)
def test_the_transcript_is_found_in_nemos_order(fields, text):
    path = one_row(**fields)
    Path("data/a.txt").write_text("grüß dich\n", "utf-8")
    assert list(scored(path)) == [text]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_transcript_file_as_people_save_it(encoding):
    path = one_row(text_filepath="a.txt")
    Path("data/a.txt").write_bytes("grüß\r\n\r\ndich \r\n".encode(encoding))
    data = module(path, group_by=lambda each: each.supervisions[0].text, weights={"grüß dich": 1})
    assert batches(data)[0][0].supervisions[0].text == "grüß dich"


@pytest.mark.parametrize(
    ("fields", "words"), [({"text_filepath": "gone.txt"}, "`text_filepath`, gone.txt"), ({"text": ["a"]}, "`text` is")]
)
def test_a_transcript_that_cannot_be_read_is_never_an_empty_one(fields, words):
    with pytest.raises(RuntimeError, match=f"line 1: .*{words}"):
        scored(path := one_row(**fields))
    data = module(None, path, dataset=None, on_error="skip")
    assert not list(data.val_dataloader()) and words in str(data.skipped)


def test_no_field_stands_in_for_a_named_one_and_tokens_reach_the_batch():
    given = call([{"answer": "ja", "offset": 0}, {"normalized_text": "yes", "token_labels": [4, 2]}])
    (batch,) = module(given | {"text_field": "answer"}, dataset=None).train_dataloader()
    assert dict(zip(batch["text"], batch["token_labels"], strict=True)) == {"ja": None, "": [4, 2]}


def test_rows_that_did_not_pass_validation_are_left_out_and_counted(said):
    given = tarred("en", 9) | {"manifest_filepath": "en/all.json"}
    lines = Path("en/all.json").read_text().splitlines()
    for number, status in ((0, "fail"), (1, "pass"), (4, "needs review")):
        lines[number] = lines[number].replace("{", f'{{"validation_status": "{status}", ')
    Path("en/all.json").write_text("\n".join(lines))
    found = scored([given])
    assert sorted(found) == [f"en {k}" for k in (1, 2, 3, 5, 6, 7, 8)] and is_own_audio(found)
    assert said("Left out for `validation_status`: 2 rows")


@pytest.mark.parametrize("selector", [-1, True, 0.5, "left", [], [1, 0], [0, 0], [[0]]], ids=str)
def test_a_bad_selector_is_refused(selector):
    assert "m.json, line 1: its `channel_selector` must be" in refusal(one_row(channel_selector=selector))
    assert "entry 1: its `channel_selector` must be" in refusal([entry("en", 1, channel_selector=selector)])


def test_rows_that_nemo_would_read_another_way_are_refused_by_name():
    assert "line 1: `alt_text` is not" in refusal(one_row(alt_text={"de": {"text": "ja", "lang": "de"}}))
    for name in ("audio_filename", "video_filepath", "feature_filepath"):
        assert f"line 1: `{name}` is not" in refusal(write_rows("m.json", [{name: "a", "duration": 1}]))


@pytest.mark.parametrize(("name", "value"), [("validation_status", "fail"), ("alt_text", {}), ("channel_selector", 0)])
def test_so_are_lhotse_cuts_but_only_in_an_input_cfg(name, value):
    path = saved([cut("a").with_custom("validation_status", "pass"), cut("b").with_custom(name, value)])
    assert f"line 2: `{name}: " in refusal([{"type": "lhotse", "cuts_path": path}])
    assert f"entry 1: `{name}: " in refusal([{"type": "lhotse", "cuts_path": path, "tags": {name: value}}])
    assert len(batches(module(path))[0]) == 2


def test_keys_that_describe_an_entry_or_say_how_nemo_streams_it_are_accepted():
    names = "id name corpus language lang hours duration num_samples source license task subset version comment"
    keys = dict.fromkeys(names.split(), "x") | {2024: 1, "shuffle": True, "slice_length": 9, "force_finite": False}
    given = [{"type": "group", "input_cfg": [entry("en", 3) | keys], **keys}]
    assert len(scored(input_cfg(given))) == len(scored(given)) == 3


@pytest.mark.parametrize(
    ("key", "words"),
    [
        *((key, "Did you mean `weight`") for key in ("wieght", "weights", "Weight")),
        *((key, "Did you mean `tags`") for key in ("tag", "tgas")),
        ("language_field", "Did you mean `lang_field`"),
        ("text-field", "Did you mean `text_field`"),
        ("tarred_audio_paths", "Did you mean `tarred_audio_filepaths`"),
        ("extra_field", "Did you mean `extra_fields`"),
        ("reweight_temperature", "Write the weights"),
        ("metadata_only", "Leave it out"),
        ("max_duration", "Pass `max_cut_duration`"),
        ("shar_path", "It takes"),
    ],
    ids=itertools.count(),
)
def test_a_near_miss_or_an_option_that_would_do_nothing_is_refused(key, words):
    message = refusal([entry("en", 1) | {key: 1}])
    assert repr(key) in message and words in message


def test_every_key_beside_input_cfg_is_an_option():
    assert "'perturb_speed' is not supported" in refusal({"input_cfg": [entry("en", 1)], "perturb_speed": True})
