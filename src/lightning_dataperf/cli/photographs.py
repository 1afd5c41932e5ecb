"""Real photographs for the demo and the benchmarks."""

import contextlib
import importlib.resources
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_dataperf.measure import labels
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import BadInput, count, printable

labels.user_modules.add(__name__)

if TYPE_CHECKING:
    from PIL.Image import Image

CAMERA_SIZE = (4032, 2268)
EVERYDAY_SIDE = 500
_EVERYDAY_SHAPES = ((1, 0.75), (1, 0.75), (1, 0.667), (0.75, 1))
MAX_PICTURES = 10_000
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
# Colour photographs that ship inside scikit-image, which documents where each comes from.
_NAMES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg"),
    *("ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)


@contextlib.contextmanager
def gather(folder: Path | None) -> Iterator[list[Path]]:
    """The user's pictures; with no folder, scikit-image's at the size that a camera gives."""
    try:
        for module in ("PIL",) if folder else ("PIL", "skimage"):
            arguments.require_extra("the demo", module, "demo")
    except ModuleNotFoundError as error:
        raise BadInput(str(error)) from error
    if folder is not None:
        yield _find(folder.expanduser())
        return
    with tempfile.TemporaryDirectory(prefix="dataperf-") as scratch:
        yield write_photographs(Path(scratch), CAMERA_SIZE, ".jpg")


def write_photographs(folder: Path, size: tuple[int, int], suffix: str) -> list[Path]:
    source = Path(str(importlib.resources.files("skimage")), "data")
    paths = [folder / f"{Path(name).stem}{suffix}" for name in _NAMES]
    for name, path in zip(_NAMES, paths, strict=True):
        decode(source / name).resize(size).save(path, quality=92)
    return paths


def write_everyday_pictures(folder: Path, number: int, side: int = EVERYDAY_SIDE) -> list[Path]:
    """JPEGs like ImageNet's, with this longer side. Each is another part of one of the photographs."""
    source, chance = Path(str(importlib.resources.files("skimage")), "data"), random.Random(0)
    photographs = [decode(source / name) for name in _NAMES]
    paths = [folder / f"{index:05}.jpg" for index in range(number)]
    for index, path in enumerate(paths):
        photograph, shape = photographs[index % len(photographs)], chance.choice(_EVERYDAY_SHAPES)
        scale = min(photograph.width / shape[0], photograph.height / shape[1]) * chance.uniform(0.8, 0.99)
        width, height = shape[0] * scale, shape[1] * scale
        left, top = chance.uniform(0, photograph.width - width), chance.uniform(0, photograph.height - height)
        size = round(shape[0] * side), round(shape[1] * side)
        photograph.resize(size, box=(left, top, left + width, top + height)).save(path, quality=95)
    return paths


def decode(path: Path) -> "Image":
    with _opened(path) as image:
        return image.convert("RGB")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    import PIL.Image

    try:
        with PIL.Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        advice = "Replace it, or move it out of the folder."
        raise BadInput(f"cannot read {path} as a picture ({error}). {advice}") from error


def _find(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadInput(f"--images: {folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    files = sorted(Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    pictures = [path for path in files if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")]
    if not pictures:
        raise BadInput(f"--images: {folder} and its subfolders hold no file ending in {', '.join(_SUFFIXES)}.")
    if others := sorted(set(files) - set(pictures)):
        print(f"Leaving out {count(len(others), 'file')} (hidden, or no picture), such as {printable(others[0].name)}.")
    if len(pictures) > MAX_PICTURES:
        print(f"Using the first {MAX_PICTURES} of {len(pictures)} pictures.")
    for path in pictures[:MAX_PICTURES]:
        with _opened(path):
            pass
    return pictures[:MAX_PICTURES]
