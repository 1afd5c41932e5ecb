"""The files and the libraries' own code that `decoding_media.py` measures. A job returns a function for one epoch."""

import datasets
import decoding_datasets
import lhotse
import monai
import nibabel
import numpy as np
import soundfile
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures
from librosa import load
from monai import transforms
from torchcodec.decoders import decode_image
from torchvision.transforms import RandomCrop

from lightning_dataperf import WeightedLangDataModule
from lightning_dataperf.cli.photographs import CAMERA_SIZE

CLIPS, CLIP_S, RATE = 32, 7, 48000
VOLUMES, VOLUME_SHAPE = 4, (256, 256, 60)
BOTH = ["image", "label"]


def clips(suffix, folder):
    """Like speech: harmonics of a wandering pitch, in syllables, over a little noise."""
    paths, seconds = (
        [folder / suffix / f"{number}.{suffix}" for number in range(CLIPS)],
        np.arange(CLIP_S * RATE) / RATE,
    )
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(paths):
        if not path.exists():
            phase = 2 * np.pi * np.cumsum(110 + 3 * number + 20 * np.sin(5 * seconds)) / RATE
            voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9)) * np.sin(9 * seconds) ** 2
            signal = 0.2 * voice + np.random.default_rng(number).normal(0, 0.005, len(seconds))
            soundfile.write(path, signal, RATE, **({"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {}))
    return list(map(str, paths))


def volumes(folder):
    """Like CT: a noisy body in air, with one labelled organ."""
    (folder := folder / "volumes").mkdir(parents=True, exist_ok=True)
    items = [{key: str(folder / f"{key}{number}.nii.gz") for key in BOTH} for number in range(VOLUMES)]
    x, y, z = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in VOLUME_SHAPE)]
    for number, item in enumerate(items):
        if not (folder / f"label{number}.nii.gz").exists():
            organ = (x - 0.3) ** 2 + (y + number / 20) ** 2 + z**2 / 4 < 0.04
            noise = np.random.default_rng(number).normal(0, 20, VOLUME_SHAPE)
            image = np.where(x**2 + 1.5 * y**2 < 0.8, 40 + 60 * organ + noise, -1000)
            for key, array in {"image": image.astype(np.float32).round(), "label": organ.astype(np.uint8)}.items():
                nibabel.save(nibabel.Nifti1Image(array, np.diag([-1.6, -1.6, 5.0, 1.0])), item[key])
    return items


def photographs(folder):
    return sorted(decoding_datasets.write(folder / "photographs", CAMERA_SIZE, ".jpg", 16).iterdir())


def respace_steps(foreground=(), crop=None):
    return [
        transforms.LoadImaged(BOTH),
        transforms.EnsureChannelFirstd(BOTH),
        transforms.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        *foreground,
        transforms.Orientationd(BOTH, "RAS"),
        transforms.Spacingd(BOTH, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
        crop or transforms.RandSpatialCropd(BOTH, 96),
    ]


def spleen_steps():
    crop = transforms.RandCropByPosNegLabeld(BOTH, "label", 96, num_samples=4, image_key="image")
    return respace_steps([transforms.CropForegroundd(BOTH, "image", allow_smaller=True)], crop)


def monai_samples(steps, items, peer_folder=None):
    compose = transforms.Compose(steps())
    dataset = monai.data.Dataset(items, compose)
    if peer_folder:
        dataset = monai.data.PersistentDataset(items, compose, peer_folder)

    def epoch():
        compose.set_random_state(0)
        for index in range(len(dataset)):
            crops = sample if isinstance(sample := dataset[index], list) else [sample]
            yield [crop[key].contiguous() for crop in crops for key in BOTH]  # The copy that collating would make.

    return epoch


def each(function, items):
    """With the copy that collating would make, since a hit may not have read its bytes yet."""
    return lambda: ([np.array(function(item))] for item in items)


def librosa_samples(paths):
    return each(lambda path: load(path, sr=16000)[0], paths)


def soundfile_samples(paths):
    return each(lambda path: soundfile.read(path, dtype="float32")[0], paths)


def soundfile_crops(paths):
    starts = (CLIP_S - 2) * RATE
    return each(lambda path: soundfile.read(path, 2 * RATE, np.random.randint(starts), dtype="float32")[0], paths * 4)


def lhotse_samples(paths):
    return each(lambda cut: cut.load_audio(), [cut.resample(16000) for cut in cuts_of(paths)])


def hugging_face_samples(paths):
    table = datasets.Dataset.from_dict({"audio": paths}).cast_column("audio", datasets.Audio(sampling_rate=16000))
    return each(lambda index: table[index]["audio"]["array"], range(len(table)))


def torchcodec_crops(paths):
    crop = RandomCrop(256)
    return each(lambda path: crop(decode_image(path)).numpy(), paths)


def cuts_of(paths):
    cuts = [lhotse.Recording.from_file(path).to_cut() for path in paths]
    for cut in cuts:
        cut.supervisions = [
            lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a", language="en")
        ]
    return cuts


def speech_batches(paths):
    lhotse.CutSet.from_cuts(cuts_of(paths)).to_file(manifest := f"{paths[0]}.jsonl")
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(lhotse.Fbank()))
    options = {
        "max_duration": 60,
        "sampling_rate": 16000,
        "num_workers": 0,
        "seed": 0,
        "cache_dir": f"{manifest}.index",
    }

    def epoch():
        module = WeightedLangDataModule(manifest, dataset=dataset, **options)
        module.prepare_data(), module.setup("fit")
        return ([batch["inputs"]] for batch in module.train_dataloader())

    return epoch
