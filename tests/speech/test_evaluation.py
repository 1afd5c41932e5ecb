import random
import warnings

import pytest
from lhotse import CutSet, Fbank
from lhotse.dataset import CutMix, K2SpeechRecognitionDataset, OnTheFlyFeatures, SpecAugment

from lightning_dataperf import WorkerTuner
from tests import support
from tests.speech.support import Cuts, Listener, corpus, cut, fit, ids, module, recording


def icefall(**augmentation):
    return K2SpeechRecognitionDataset(True, input_strategy=OnTheFlyFeatures(Fbank()), **augmentation)


def wide_cuts(name="c"):
    return [cut(f"{name}{k}", audio=recording("wide.wav", 16000, seconds=2)) for k in range(6)]


def noise():
    return {"cut_transforms": [CutMix(CutSet(wide_cuts("noise")), p=0.9, preserve_id=True)]}


def kinds(loader):
    return {type(each).__name__ for batch in loader for each in batch["supervisions"]["cut"]}


def augmentation_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [each for each in caught if "`eval_dataset`" in str(each.message)]


def test_eval_dataset_keeps_training_noise_out_of_every_evaluation():
    data = module(*[wide_cuts()] * 4, dataset=icefall(**noise()), eval_dataset=icefall())
    assert "MixedCut" in kinds(data.train_dataloader())
    loaders = data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()
    assert [kinds(loader) for loader in loaders] == [{"MonoCut"}] * 3


@pytest.mark.parametrize(
    ("augmentation", "workers", "expected"),
    [(noise, 0, 1), (noise, 1, 1), (lambda: {"input_transforms": [SpecAugment(None)]}, 0, 1), (dict, 0, 0)],
)
def test_a_dataset_that_augments_evaluation_gets_one_warning(augmentation, workers, expected):
    data = module(*[wide_cuts()] * 3, dataset=icefall(**augmentation()), num_workers=workers, max_duration=3)
    assert not augmentation_warnings(lambda: list(data.train_dataloader()))
    loaders = data.val_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert len(augmentation_warnings(lambda: list(map(list, loaders)))) == expected


class RandomCuts(Cuts):
    def __getitem__(self, cuts):
        return super().__getitem__(cuts) | {"gain": random.random()}


def test_the_warning_comes_under_the_tuner_and_not_if_the_user_means_it():
    cuts, dataset = corpus({"en": 30}), RandomCuts()
    assert (
        len(augmentation_warnings(lambda: fit(module(cuts, cuts, dataset=dataset, num_workers=1), WorkerTuner()))) == 1
    )
    assert not augmentation_warnings(lambda: fit(module(cuts, cuts, dataset=dataset, eval_dataset=dataset)))


def test_cuts_without_audio_can_be_evaluated_by_an_eval_dataset():
    data = module([cut("a")], [cut("b").drop_supervisions().pad(2.0).tracks[1].cut], dataset=None, eval_dataset=Cuts())
    assert "audio" in next(iter(data.train_dataloader())) and len(ids(data.val_dataloader())) == 1


class NamingListener(Listener):
    def validation_step(self, batch, batch_index, dataloader_idx=0):
        name = list(self.trainer.val_dataloaders)[dataloader_idx]
        self.evaluated += [(name, each) for each in batch["cut_ids"]]
        self.log(f"cuts/{name}", float(len(batch["cut_ids"])), reduce_fx="sum", batch_size=1, add_dataloader_idx=False)


def test_each_named_set_gets_a_loader_and_its_name():
    sets = {"dev-other": corpus({"other": 20}), "dev-clean": corpus({"clean": 30})}
    data = module(corpus({"en": 20}), sets, sets["dev-clean"], separate_eval_loaders=True)
    model, trainer = NamingListener(), support.trainer(num_sanity_val_steps=0)
    trainer.fit(model, datamodule=data)
    assert sorted(model.evaluated) == sorted((name, each.id) for name, cuts in sets.items() for each in cuts)
    assert (trainer.callback_metrics["cuts/dev-other"], trainer.callback_metrics["cuts/dev-clean"]) == (20, 30)
    assert len(sum(ids(data.test_dataloader()), [])) == 30
    assert len(sum(ids(module(None, sets).val_dataloader()), [])) == 50
