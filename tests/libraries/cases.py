"""Every case of the library tier.

A case may name the checks that are known to fail, in `faults`. After any change here, paste the table that
`test_table.py` prints into docs/ecosystem.md.
"""

from functools import partial
from operator import itemgetter

from torch.utils.data import DataLoader

from tests.libraries.case import (
    PLAIN_LOOP,
    TRAINER,
    CacheCase,
    DataModuleCase,
    DecodeCase,
    LoaderCase,
    ScriptCase,
)
from tests.libraries.loaders import hugging_face, scientific, speech, storage, vision
from tests.libraries.placement import Placement

ELASTIC, FIXED, MAIN = Placement.ELASTIC, Placement.FIXED, Placement.MAIN_PROCESS
LABELS = itemgetter(1)


def shuffled(dataset):
    """A plain loader with no workers."""
    return lambda data: DataLoader(dataset(data), 4, shuffle=True)


def augmented(dataset):
    """A plain loader over the dataset's random variant. With workers, its random numbers cannot change the order."""
    return lambda data: DataLoader(dataset(data, augment=True), 4, shuffle=True, num_workers=2)


def keeping_workers(row, loader, **options):
    """A loader whose data depends on its worker count, with no workers and with two."""
    yield LoaderCase(row, "no workers", partial(loader, workers=0), MAIN, **options)
    yield LoaderCase(row, "workers", partial(loader, workers=2), FIXED, **options)


# fmt: off
CASES = [
    LoaderCase(row := "torchvision `ImageFolder`", "v1", shuffled(vision.image_folder_v1), ELASTIC),
    LoaderCase(row, "v1 random", augmented(vision.image_folder_v1), ELASTIC, LABELS),
    CacheCase(row, "v1", vision.image_folder_v1),
    DecodeCase(row, "v1", vision.image_folder_v1),
    DecodeCase(row, "v1 random", partial(vision.image_folder_v1, augment=True)),

    LoaderCase(row := "torchvision v2, tv_tensors, `MixUp`", "pictures", shuffled(vision.image_folder_v2), ELASTIC),
    LoaderCase(row, "boxes", vision.boxes_loader, ELASTIC, loops=PLAIN_LOOP),
    LoaderCase(row, "random", augmented(vision.image_folder_v2), ELASTIC, LABELS, PLAIN_LOOP),
    LoaderCase(row, "mixed", vision.mixup_loader, ELASTIC, lambda batch: batch[1] > 0, TRAINER),
    CacheCase(row, "pictures", vision.image_folder_v2),
    CacheCase(row, "boxes", vision.Boxes),
    DecodeCase(row, "decode_image", vision.decoded_by_torchvision),

    LoaderCase(row := "Albumentations", "", shuffled(vision.Albumented), ELASTIC),
    LoaderCase(row, "random", augmented(vision.Albumented), ELASTIC, LABELS),
    CacheCase(row, "", vision.Albumented),
    DecodeCase(row, "", partial(vision.Albumented, augment=True)),

    LoaderCase(row := "lightly", "", shuffled(vision.lightly_dataset), ELASTIC, loops=PLAIN_LOOP),
    LoaderCase(row, "random", augmented(vision.lightly_dataset), ELASTIC, LABELS, TRAINER),
    CacheCase(row, "", vision.lightly_dataset),
    DecodeCase(row, "", partial(vision.lightly_dataset, augment=True)),

    LoaderCase(row := "timm, with no prefetcher", "", partial(vision.timm_loader, use_prefetcher=False), ELASTIC),
    LoaderCase(row, "random", partial(vision.timm_loader, augment=True, use_prefetcher=False), ELASTIC, LABELS,
               PLAIN_LOOP),

    LoaderCase(row := "timm's prefetcher, `MultiEpochsDataLoader`", "prefetched", vision.timm_loader, ELASTIC),
    LoaderCase(row, "prefetched random", partial(vision.timm_loader, augment=True), ELASTIC, LABELS, PLAIN_LOOP),
    LoaderCase(row, "repeating", partial(vision.timm_loader, use_prefetcher=False, use_multi_epochs_loader=True),
               ELASTIC),
    ScriptCase(row, "", "timm_train.py"),
    DecodeCase(row, "", partial(vision.timm_loader, augment=True)),

    LoaderCase(row := "BasicSR", "", vision.basicsr_loader, ELASTIC, loops=PLAIN_LOOP),
    LoaderCase(row, "random", partial(vision.basicsr_loader, augment=True), ELASTIC, itemgetter("gt_path")),
    CacheCase(row, "", vision.basicsr_dataset),
    DecodeCase(row, "", partial(vision.basicsr_loader, augment=True)),
    ScriptCase(row, "", "basicsr_train.py"),

    LoaderCase(row := "Ultralytics, training", "no workers", partial(vision.yolo_loader, mode="train", workers=0),
               MAIN),
    LoaderCase(row, "workers", partial(vision.yolo_loader, mode="train", workers=2), FIXED,
               iterate=vision.two_epochs_with_reset),
    ScriptCase(row, "", "yolo_train.py", "main process"),
    DecodeCase(row, "", partial(vision.yolo_loader, mode="train", workers=0)),

    LoaderCase("Ultralytics, validation", "", partial(vision.yolo_loader, mode="val", workers=0), ELASTIC),

    LoaderCase(row := "MONAI", "Dataset", scientific.monai_loader, ELASTIC, loops=PLAIN_LOOP),
    LoaderCase(row, "CacheDataset random", partial(scientific.monai_loader, augment=True, cached=True), ELASTIC,
               itemgetter("label"), TRAINER),
    LoaderCase(row, "RandCropByPosNegLabeld", scientific.monai_patches, ELASTIC, itemgetter("row"), PLAIN_LOOP),
    CacheCase(row, "", scientific.monai_dataset),

    LoaderCase(row := "TorchIO's `Queue`", "", scientific.torchio_queue, MAIN, loops=PLAIN_LOOP),
    ScriptCase(row, "", "torchio_train.py", "main process"),

    LoaderCase("rasterio, with open files", "", shuffled(scientific.OpenRasters), ELASTIC, loops=PLAIN_LOOP),

    LoaderCase("PyG", "", scientific.pyg_loader, ELASTIC, loops=TRAINER),

    LoaderCase(row := "numba", "", shuffled(scientific.RunningSums), ELASTIC, loops=PLAIN_LOOP),
    CacheCase(row, "", scientific.RunningSums),

    LoaderCase(row := "lhotse", "", speech.lhotse_loader, ELASTIC, loops=PLAIN_LOOP),
    DataModuleCase(row, "", speech.lhotse_dataset),

    LoaderCase(row := "Hugging Face `datasets`", "padded text", hugging_face.padding_loader, ELASTIC),
    LoaderCase(row, "masked text", hugging_face.unseeded_masking_loader, ELASTIC, itemgetter("row"), PLAIN_LOOP),
    LoaderCase(row, "pictures", shuffled(hugging_face.pictures), ELASTIC),
    CacheCase(row, "pictures", hugging_face.pictures),
    DecodeCase(row, "pictures", hugging_face.pictures),

    *keeping_workers("Hugging Face iterable datasets", hugging_face.streaming_loader),

    LoaderCase(row := "`DataCollatorForLanguageModeling(seed=7)`", "no workers",
               partial(hugging_face.masking_loader, workers=0), MAIN),
    LoaderCase(row, "workers", partial(hugging_face.masking_loader, workers=2), FIXED),

    ScriptCase("Hugging Face `Trainer`", "", "transformers_train.py"),

    LoaderCase(row := "accelerate", "", hugging_face.prepared_loader, ELASTIC, loops=PLAIN_LOOP,
               iterate=hugging_face.accumulate),
    ScriptCase(row, "", "accelerate_train.py"),

    LoaderCase("accelerate's `prepare(TunedLoader(...))`", "", hugging_face.unprepared_loader, None, loops=PLAIN_LOOP,
               iterate=hugging_face.prepare_and_accumulate),

    *keeping_workers("WebDataset", storage.webdataset_loader),
    DecodeCase("WebDataset", "", partial(storage.webdataset_loader, workers=2)),

    LoaderCase("`WebLoader`", "", storage.web_loader, FIXED),

    *keeping_workers("litdata", storage.litdata_loader),
    *keeping_workers("`StatefulDataLoader`", storage.stateful_loader, iterate=storage.epoch_then_resume),

    LoaderCase(row := "h5py", "", shuffled(storage.Hdf5Pictures), ELASTIC),
    CacheCase(row, "", storage.Hdf5Pictures),

    LoaderCase(row := "LMDB", "", shuffled(storage.LmdbPictures), ELASTIC),
    CacheCase(row, "", storage.LmdbPictures),
    DecodeCase(row, "", storage.LmdbPictures),

    LoaderCase(row := "Polars, with no workers", "", shuffled(storage.Events), MAIN, loops=PLAIN_LOOP),
    CacheCase(row, "", storage.Events),
]
# fmt: on


def params(kind, check):
    """The arguments for `parametrize`: each case of this kind that has the check, and for a loader each loop."""
    chosen = [case for case in CASES if isinstance(case, kind) and check in case.checks]
    return [case.param(check, loop) for case in chosen for loop in getattr(case, "loops", [None])]
