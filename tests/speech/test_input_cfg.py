import collections
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from lhotse import CutSet

from lightning_dataperf import safe_mux
from tests import support
from tests.speech.nemo_files import entry, heard, input_cfg, manifest, tarred
from tests.speech.support import batches, corpus, cut, fit, ids, language, module, refusal, saved, shar

pytestmark = pytest.mark.filterwarnings("ignore:.*(Padding is about|No batch holds)")


def cuts_of(data, epochs=1):
    return [each for batch in batches(data, epochs) for each in batch]


def shares_of(cuts):
    counts = collections.Counter(each.id[:2] for each in cuts)
    return {name: count / len(cuts) for name, count in counts.items()}


def nested():
    asr = [tarred("en", 60) | {"weight": 3, "tags": {"lang": "en"}}, entry("de", 40, weight=1, tags={"task": "inner"})]
    ast = [{"type": "lhotse", "cuts_path": saved(corpus({"fr": 50}, spread=(1, 3)))}]
    ast += [{"type": "lhotse_shar", "shar_path": shar(corpus({"cy": 30}, spread=(1, 3)))}]
    return [
        {"type": "group", "weight": 0.8, "tags": {"task": "asr"}, "input_cfg": asr},
        {"type": "group", "weight": "2e-1", "tags": {"task": "ast"}, "input_cfg": input_cfg(ast, "ast.yaml")},
    ]


def test_shares_multiply_tags_are_set_and_every_form_gives_the_same_stream(said):
    given = nested()
    found = batches(module(input_cfg(given), max_duration=10), epochs=3)
    cuts = sum(found, [])
    assert shares_of(cuts) == pytest.approx({"en": 0.6, "de": 0.2, "fr": 0.1, "cy": 0.1}, abs=0.005)
    assert {each.id[:2]: each.task for each in cuts} == {"en": "asr", "de": "inner", "fr": "ast", "cy": "ast"}
    assert {language(each) for each in cuts if each.id.startswith("en")} == {"en"}
    assert all(len({each.id for each in batch}) == len(batch) for batch in found)
    assert all(name in said("training mix")[0] for name in ("manifest.json", "cuts.jsonl", "shar"))
    for form in (given, {"input_cfg": given}, input_cfg({"input_cfg": given}), [Path("input_cfg.yaml")]):
        stream = ids(module(form, max_duration=10, batches_per_epoch=9).train_dataloader())
        assert stream == [[each.id for each in batch] for batch in found[:9]]


@pytest.mark.slow
def test_two_ranks_index_and_share_an_input_cfg_and_one_rank_goes_on_with_it():
    path, _ = input_cfg(nested()), saved(corpus({"fr": 21}), "val.jsonl")
    support.run_script("speech_ranks.py", "ddp", path)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text())["seen"] for rank in (0, 1))
    whole = ids(module(path, seed=100, batches_per_epoch=35).train_dataloader())
    assert first == whole[:32:2] and second == whole[1:32:2]
    assert fit(module(path, batches_per_epoch=8), resume="one.ckpt", max_epochs=3).seen == whole[22:35]


def test_evaluation_takes_each_cut_once_and_safe_mux_takes_the_weights():
    path = input_cfg(nested())
    assert len(heard(module(None, {"all": path}, dataset=None).val_dataloader())) == 180
    drawn = list(itertools.islice(safe_mux(path), 400))
    assert shares_of(drawn)["en"] == pytest.approx(0.6, abs=0.08) and all(
        each.load_audio().any() for each in drawn[:20]
    )


def test_lists_of_paths_and_entries_without_weights_count_as_in_nemo():
    en, de = manifest("en", 60), manifest("de", 20)
    for given, share in (
        ([{"type": "nemo", "manifest_filepath": path} for path in (en, de)], 0.5),
        ([{"type": "nemo", "manifest_filepath": [[en], [de]]}], 0.25),
        ([{"type": "nemo", "manifest_filepath": [[en, 2], [de, 3]]}], 0.6),
        ([{"type": "nemo", "manifest_filepath": en, "weight": 0}, entry("de", 20, weight=1)], 1),
    ):
        assert shares_of(cuts_of(module(given, max_duration=8)))["de"] == pytest.approx(share, abs=0.013)


def test_tarred_buckets_and_shar_fields():
    buckets = tarred("en", 12), tarred("de", 9)
    lists = {name: [[each[name]] for each in buckets] for name in ("manifest_filepath", "tarred_audio_filepaths")}
    shar(corpus({"cy": 30}))
    fields = {"cuts": "shar/cuts.{000000..000001}.jsonl.gz", "recording": "shar/recording._OP_000000..000001_CL_.tar"}
    given = [{"type": "nemo_tarred", **lists}, {"type": "lhotse_shar", "shar_path": fields}]
    assert len(heard(module(None, given, dataset=None).val_dataloader())) == 51


@pytest.mark.parametrize("named", [True, False])
def test_entries_without_weights_can_be_mixed_by_alpha(named):
    en = tarred("en", 64, target="en") | {"lang_field": "target"}
    de = entry("de", 16, tags={"lang": "de"})
    data = module({"en": en, "de": de} if named else [input_cfg([en]), de], alpha=0.5, max_duration=8)
    assert shares_of(cuts_of(data, epochs=3))["de"] == pytest.approx(1 / 3, abs=0.005)


def test_a_mix_that_would_be_ignored_is_refused():
    path = input_cfg([entry("en", 4, weight=1), entry("de", 4, weight=2)])
    assert "`alpha` would do nothing" in refusal(path, alpha=1)
    assert "`weights` would do nothing" in refusal(path, weights={"en": 1})
    assert "line 1: its weight would do nothing inside `train_cuts['all']`" in refusal({"all": path})
    assert "would do nothing inside `train_cuts`" in refusal([path, saved([cut("a")])])


def test_text_and_language_fields_are_inherited():
    given = {"text_field": "answer", "lang_field": "target_lang"}
    given["input_cfg"] = [{"type": "nemo", "manifest_filepath": manifest("en", 1, answer="Hallo", target_lang="de")}]
    (batch,) = module(input_cfg(given), dataset=None).train_dataloader()
    assert (batch["text"], batch["language"]) == (["Hallo"], ["de"])


def test_relative_paths_start_beside_their_file_and_a_move_keeps_the_checkpoint(recwarn):
    os.makedirs("data/lhotse")
    os.chdir("data/lhotse")
    CutSet([cut("fr").with_recording_path_prefix("")]).to_file("cuts.jsonl")
    Path("cuts.jsonl").write_text(Path("cuts.jsonl").read_text().replace(f"{os.getcwd()}/", ""))
    os.chdir("..")
    input_cfg([tarred("en", 6), entry("de", 6), {"type": "lhotse", "cuts_path": "lhotse/cuts.jsonl"}])
    os.chdir("..")
    before = module("data/input_cfg.yaml", dataset=None)
    ids(before.train_dataloader())
    shutil.move("data", "moved")
    after = module("moved/input_cfg.yaml", "moved/input_cfg.yaml", dataset=None)
    after.load_state_dict(before.state_dict())
    assert ids(after.train_dataloader()) and len(heard(after.val_dataloader())) == 13
    assert not [each for each in recwarn if "changed" in str(each.message)]


GOOD = "- type: nemo\n  manifest_filepath: en/manifest.json\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GOOD + "- type: txt_pair\n", "line 3: the type 'txt_pair' is not supported"),
        (GOOD + "- manifest_filepath: x\n", "line 3: the entry has no `type`"),
        (GOOD + "  extra_fields: [x]\n", "line 1: the option 'extra_fields' is not supported"),
        ("batch_duration: 100\ninput_cfg:\n" + GOOD, "Pass `max_duration` to the datamodule"),
        (GOOD + "  weight: 1\n" + GOOD, "line 4: it has no `weight`"),
        (GOOD + "  weight: -1\n", "`weight` must be a number"),
        (GOOD + "  weight: 0\n", "every `weight` here is 0"),
        (GOOD + "  weight: 1\n  weight: 2\n", "line 4: it is not valid YAML ('weight' is given twice)"),
        (GOOD + "  tags: {duration: 3}\n", "the tag 'duration' would overwrite"),
        (GOOD + "  tags: {lang: de}\n", "manifest.json, line 1: its own `lang` is 'en'"),
        (GOOD + "  tags: {source_lang: no}\n", "put the name in quotes"),
        (GOOD + "  tags: [a]\n", "`tags` must map"),
        ("- type: nemo_tarred\n  manifest_filepath: en/manifest.json\n", "needs `tarred_audio_filepaths`"),
        ("- type: lhotse\n", "needs `cuts_path` or `shar_path`"),
        ("- type: nemo\n  manifest_filepath: ${root}/m.json\n", "variables are not supported"),
        ("- type: nemo\n  manifest_filepath: m_{5..1}.json\n", "lowest number first"),
        ("- type: group\n  input_cfg: []\n", "must be a list of entries"),
        ("- type: group\n  input_cfg: input_cfg.yaml\n", "Does one include itself?"),
        ("model: {}\n", "must be a list of entries"),
        ("- !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("- type: [\n", "line 2: it is not valid YAML"),
    ],
    ids=itertools.count(),
)
def test_what_we_do_not_support_is_refused_by_name(text, words):
    manifest("en", 2, lang="en")
    message = refusal(input_cfg(text))
    assert "input_cfg.yaml" in message or "m_{5..1}" in message
    assert words in message


def test_a_tag_may_repeat_a_cuts_own_value_but_not_change_it():
    path = saved([cut("a").with_custom("room", "hall")])
    assert cuts_of(module([{"type": "lhotse", "cuts_path": path, "tags": {"room": "hall"}}]))[0].room == "hall"
    assert "line 1: its own `room`" in refusal([{"type": "lhotse", "cuts_path": path, "tags": {"room": "car"}}])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(encoding):
    manifest("en", 2)
    text = "# Ours\n\n- &first\n  type: nemo\n  manifest_filepath: en/manifest.json\n  tags: {who: é}\n- <<: *first\n"
    Path("CFG.YML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert [each.who for each in cuts_of(module("CFG.YML"))] == ["é"] * 4
