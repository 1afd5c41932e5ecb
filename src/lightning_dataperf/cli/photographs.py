"""Real photographs for the demo and the benchmarks, enlarged to the size that a camera gives."""

import importlib.util
from pathlib import Path

# Colour photographs that ship inside scikit-image, which documents where each comes from.
_NAMES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


class MissingExtra(ImportError):
    def __init__(self, package: str) -> None:
        super().__init__(f'the demo needs {package}. In the project\'s folder, run: pip install ".[demo]"')


def write_photographs(folder: Path, size: tuple[int, int], suffix: str) -> list[Path]:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise MissingExtra("scikit-image")
    from PIL import Image

    paths = []
    for name in _NAMES:
        paths.append(folder / f"{Path(name).stem}{suffix}")
        with Image.open(Path(package.origin).parent / "data" / name) as image:
            image.convert("RGB").resize(size, Image.Resampling.BICUBIC).save(paths[-1], quality=92)
    return paths
