"""The first recipe of `fast.py`, rewritten for DALI's CPU pipeline and for TurboLoader. Both give other pixels."""

import os
import sys
import tarfile

import numpy as np
from fast_recipes import BATCH_SIZE, MEAN, STD, WORKERS, cpu_s_a_sample, touch


def _find_peers():
    sys.path += os.environ["PEERS_PATH"].split(os.pathsep)


def _best(epochs, samples):
    """Each function runs an epoch with other settings. Its first is a warm-up."""
    return min(cpu_s_a_sample(epoch, samples) for epoch in epochs if epoch())


def dali(folder):
    """With the decoder that skips what a crop leaves out, and with or without antialiasing."""
    _find_peers()
    import nvidia

    nvidia.__path__ = [*nvidia.__path__, *(os.path.join(each, "nvidia") for each in sys.path)]
    from nvidia.dali import fn, pipeline_def

    paths = sorted(map(str, folder.rglob("*.jpg")))

    @pipeline_def(batch_size=BATCH_SIZE, device_id=None)
    def recipe(antialias):
        files, _ = fn.readers.file(files=paths, shuffle_after_epoch=True)
        images = fn.resize(fn.decoders.image_random_crop(files), size=(224, 224), antialias=antialias)
        mean, std = ([255 * each for each in values] for values in (MEAN, STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())

    def epoch_of(pipeline):
        return lambda: [touch([np.asarray(each) for each in pipeline.run()[0]]) for _ in paths[::BATCH_SIZE]]

    settings = ((antialias, threads) for antialias in (True, False) for threads in {1, WORKERS})
    return _best((epoch_of(recipe(antialias, num_threads=threads)) for antialias, threads in settings), len(paths))


def turboloader(folder, shrunk=False):
    """From a tar file, decoding only the crop. Or `shrunk`: from its own file of pictures decoded at 256×256."""
    _find_peers()
    import turboloader as turbo

    paths, source = sorted(folder.rglob("*.jpg")), str(folder.with_suffix(".tar"))
    with tarfile.open(source, "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    if shrunk:
        turbo.preprocess_to_tbl(source, source := str(folder.with_suffix(".tbl")), image_size=256)
    options = {"image_size": 224, "output_format": "pytorch", "shuffle": True, "train_aug": True}

    def epoch_of(workers):
        loader = turbo.DataLoader(
            source, BATCH_SIZE, num_workers=workers, transform=turbo.ImageNetNormalize(), **options
        )
        return lambda: [touch(images) for images, _ in loader]

    return _best(map(epoch_of, {1, WORKERS}), len(paths))
