"""Whatever is done with a picture, the result is the same with the cache off, empty and full."""

import copy
import functools
import io
import pickle
import sys
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageOps, ImageSequence, PngImagePlugin

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders.adapters import pillow_webp
from tests.decoding.support import counts, encoded, picture

pytestmark = pytest.mark.usefixtures("everything_pays")
SIZE = (320, 240)  # Colour pictures are mapped from their files, and grey ones are copied out.


@functools.cache
def files():
    colour, other, exif = picture(0, SIZE), picture(1, SIZE), Image.Exif()
    exif[0x0112] = 6
    late_text = PngImagePlugin.PngInfo()
    late_text.add(b"tEXt", b"after\0the pixels")
    png = encoded(colour, "PNG", pnginfo=late_text)
    start = png.index(b"tEXt") - 4
    chunk = png[start : png.index(b"IDAT") - 4]
    found = {
        **{f"jpeg {mode}": encoded(colour.convert(mode)) for mode in ("RGB", "L", "CMYK")},
        **{f"png {mode}": encoded(colour.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
        **{name: encoded(colour, name) for name in ("BMP", "GIF", "WEBP", "TIFF")},
        "lzw tiff": encoded(colour, "TIFF", compression="tiff_lzw"),
        "progressive": encoded(colour, progressive=True),
        "rotated": encoded(colour, exif=exif),
        "rotated png": encoded(colour, "PNG", exif=exif),
        "16 bits": encoded(Image.fromarray(np.asarray(colour)[..., 0].astype(np.uint16) * 200), "PNG"),
        "clear colour": encoded(colour, "PNG", transparency=(1, 2, 3)),
        "clear palette": encoded(colour.convert("P"), "PNG", transparency=bytes(range(200))),
        "late text": png.replace(chunk, b"")[:-12] + chunk + png[-12:],
        "mpo": encoded(colour, "MPO", save_all=True, append_images=[other]),
        "apng": encoded(colour, "PNG", save_all=True, append_images=[other]),
        "animated webp": encoded(colour, "WEBP", save_all=True, append_images=[other]),
    }
    for name in ("jpeg RGB", "png RGB", "WEBP"):
        data = found[name]
        found[f"cut {name}"], found[f"no end {name}"] = data[: len(data) // 2], data[:-2]
        found[f"damaged {name}"] = data[:3000] + bytes(500) + data[3500:]
    return found


def tiff_of(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **{"compression": "zlib", **options})
    return file.getvalue()


@functools.cache
def tiffs():
    colour, other, exif = picture(0, SIZE), picture(1, SIZE), Image.Exif()
    exif[0x0112] = 6
    grey, planes = (
        np.asarray(colour)[..., 0],
        np.stack([np.transpose(np.asarray(each), (2, 0, 1)) for each in (colour, other)]),
    )
    lzw = functools.partial(encoded, file_format="TIFF", compression="tiff_lzw")
    found = {
        **{f"lzw {mode}": lzw(colour.convert(mode)) for mode in ("RGB", "RGBA", "L", "LA", "P", "CMYK", "1", "I")},
        **{name: encoded(colour, "TIFF", compression=name) for name in ("jpeg", "packbits", "raw")},
        "16 bits": tiff_of(grey.astype(np.uint16) * 200),
        "16 bits, big end first": tiff_of(grey.astype(np.uint16) * 200, byteorder=">"),
        "float": tiff_of(grey.astype(np.float32) / 7),
        "tiled": tiff_of(np.asarray(colour), tile=(64, 64)),
        "tiled, raw": tiff_of(np.asarray(colour), tile=(64, 64), compression=None),
        "pages": lzw(colour, save_all=True, append_images=[other, other.resize((80, 60))]),
        "pages with palettes": lzw(colour.quantize(), save_all=True, append_images=[other.quantize()]),
        "pages of planes": tiff_of(planes, photometric="rgb", planarconfig="separate"),
        "rotated": lzw(colour, exif=exif),
    }
    for name in ("lzw RGB", "tiled"):
        data = found[name]
        found[f"cut {name}"], found[f"damaged {name}"] = data[:-200], data[:3000] + bytes(500) + data[3500:]
    return {f"tiff {name}": data for name, data in found.items()}


def load(image):
    image.load()


def write_through_load(image):
    access = image.load()
    access[3, 4] = access[0, 0]
    return image, (type(access).__name__, access[3, 4], attempt(lambda: access[image.size]))


OPERATIONS = {
    "load": load,
    "write through load": write_through_load,
    **{f"convert {mode}": lambda image, mode=mode: image.convert(mode) for mode in ("RGB", "L", "RGBA", "P")},
    "convert by name": lambda image: image.convert(mode="RGB"),
    "convert by matrix": lambda image: image.convert("L", (0.3, 0.3, 0.4, 0)),
    "copy": lambda image: image.copy(),
    "deep copy": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "resize": lambda image: image.resize((64, 48)),
    "resize bilinear": lambda image: image.resize([64, 48], Image.Resampling.BILINEAR),
    "resize by name": lambda image: image.resize(size=(40, 30), resample=0, reducing_gap=2),
    "resize a box": lambda image: image.resize((64, 48), box=(5, 5, 30, 20)),
    "enlarge": lambda image: image.resize((400, 300)),
    "bad resize": lambda image: image.resize((64, 48), 99),
    "thumbnail": lambda image: image.thumbnail((50, 50)),
    "draft": lambda image: (image, image.draft("L", (80, 60))),
    "crop": lambda image: image.crop((1, 2, 30, 20)),
    "seek": lambda image: image.seek(1),
    "rewind": lambda image: image.seek(0),
    "upright": ImageOps.exif_transpose,
    "upright in place": lambda image: ImageOps.exif_transpose(image, in_place=True),
    "exif": lambda image: (image, dict(image.getexif())),
    "array": lambda image: (image, np.asarray(image).tobytes()),
    "paste": lambda image: image.paste(0, (0, 0, 20, 20)),
    "draw": lambda image: ImageDraw.Draw(image).line((0, 0, 30, 30), 0),
    "put a pixel": lambda image: image.putpixel((1, 1), 0),
    "put alpha": lambda image: image.putalpha(7),
    "put a palette": lambda image: image.putpalette(list(range(255, -1, -1)) * 3),
    "from bytes": lambda image: image.frombytes(bytes(4 * image.width * image.height)),
    "edit the core": lambda image: image.im.paste(0, (0, 0, 5, 5)),
    "edit info": lambda image: image.info.update(transparency=0),
    "read only": lambda image: (image, bool(image.readonly)),
    "save": lambda image: (image, encoded(image, "PNG", compress_level=0)),
    "verify": lambda image: image.verify(),
    "leave with": lambda image: image.__exit__(None, None, None),
    "close": lambda image: image.close(),
}


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return None, (type(error), str(error).partition(" object at")[0])


def metadata(image):
    file = getattr(image, "fp", None)
    return type(image), image.mode, image.size, image.format, repr(image.info), file is None or file.closed


def contents(image):
    return None, (image.tobytes(), image.getpalette(), metadata(image), sorted(vars(image)))


def observe(path, source, steps):
    """All that a program could see. Pixels are compared last, since reading them would change what the cache does."""
    seen = []
    with open(path, "rb") as file, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        warnings.simplefilter("ignore", ImportWarning)
        given_file = {"path": path, "file": file, "bytes": io.BytesIO(path.read_bytes())}[source]
        images = [attempt(Image.open, given_file)]
        if isinstance(images[0], tuple):
            return images
        for name, back in steps:
            result = attempt(OPERATIONS[name], images[max(len(images) - 1 - back, 0)])
            made, value = result if isinstance(result, tuple) else (result, None)
            images += [made] if made is not None and made is not images[-1] else []
            seen.append((name, value, list(map(metadata, images)), source == "path" or attempt(given_file.tell)))
        seen += [attempt(contents, image) for image in images[::-1]]
    return seen, [(each.category, str(each.message)) for each in warned]


STEPS = st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), st.sampled_from([0, 0, 0, 1, 9])), max_size=5)
UNEDITED = [(name, 0) for name in OPERATIONS if name.startswith(("convert", "resize", "copy"))]
LAZY = st.lists(st.sampled_from(UNEDITED), max_size=2)


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(files())), st.sampled_from(["path", "file", "bytes"]), LAZY, STEPS, STEPS, st.booleans())
@example("mpo", "path", [("convert RGB", 0)], [("seek", 9), ("convert RGB", 9)], [("resize", 0)], False)
@example("jpeg L", "file", [("convert RGB", 0)], [("resize", 0)], [("paste", 0), ("resize", 0)], False)
@example("jpeg RGB", "bytes", [("copy", 0), ("copy", 0)], [("paste", 1), ("resize", 0)], [("draw", 9)], False)
@example("jpeg RGB", "path", [], [("resize", 0)], [("resize bilinear", 0)], False)
@example("jpeg RGB", "path", [("convert L", 0), ("convert RGB", 0)], [("resize", 0)], [("resize", 9)], False)
@example("cut jpeg RGB", "path", [("convert RGB", 0)], [("resize", 0)], [("load", 9)], True)
@example("cut jpeg RGB", "path", [("convert RGB", 0)], [], [("edit the core", 0)], False)
def test_any_operations_on_any_file(name, source, start, steps, other_steps, load_truncated):
    assert_same_with_the_cache(files()[name], source, start + steps, start + other_steps, load_truncated)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(tiffs())), st.sampled_from(["path", "file", "bytes"]), STEPS, STEPS, st.booleans())
@example("tiff pages", "path", [("load", 0), ("seek", 0), ("paste", 0), ("rewind", 0)], [("seek", 0)], False)
@example("tiff pages with palettes", "file", [("copy", 0), ("seek", 9), ("copy", 9)], [("seek", 0)], False)
@example("tiff pages of planes", "file", [("draw", 0), ("seek", 0)], [("seek", 0)], False)
@example("tiff damaged lzw RGB", "path", [("load", 0)], [], False)
def test_any_operations_on_any_tiff(name, source, steps, other_steps, load_truncated):
    assert_same_with_the_cache(tiffs()[name], source, steps, other_steps, load_truncated)


def assert_same_with_the_cache(data, source, steps, other_steps, load_truncated):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
        patch.delitem(sys.modules, "cv2", raising=False)  # Covering OpenCV looks through every module, each time.
        (path := Path(folder, "picture")).write_bytes(data)
        programs = [steps, steps, other_steps, steps]
        expected = [observe(path, source, program) for program in programs]
        with DecodeCache(folder):
            assert [observe(path, source, program) for program in programs] == expected


@pytest.mark.parametrize("source", ["path", "file", "bytes"])
def test_each_page_of_a_compressed_tiff_is_a_hit_and_the_rest_are_left_alone(source):
    def read():
        return [page.tobytes() for page in ImageSequence.Iterator(Image.open(given_file))]

    left_alone = {"tiff raw": 0, "tiff tiled, raw": 0, "tiff lzw 1": 0, "tiff pages of planes": 1}
    for name, data in tiffs().items():
        if not name.startswith(("tiff cut", "tiff damaged")):
            (path := Path("picture")).write_bytes(data)
            with open(path, "rb") as file:
                given_file = {"path": path, "file": file, "bytes": io.BytesIO(data)}[source]
                expected = read()
                with DecodeCache("cache") as cache:
                    assert read() == read() == expected
            assert counts(cache.stats()) == (left_alone.get(name, len(expected)),) * 2, name


COVERED = ["jpeg RGB", "jpeg L", "jpeg CMYK", "progressive", "mpo", "png RGBA", "png P", "16 bits", "late text", "WEBP"]


@pytest.mark.parametrize("name", COVERED)
@pytest.mark.parametrize("source", ["path", "file", "bytes"])
def test_the_second_decode_is_a_hit(name, source):
    (path := Path("picture")).write_bytes(files()[name])
    with DecodeCache("cache") as cache:
        assert observe(path, source, []) == observe(path, source, [])
    assert counts(cache.stats()) == (1, 1)


def test_webp_is_cached_with_the_decoder_of_pillow_11_0():
    """It tells the width and the height apart, where later ones give a size."""
    decoder = types.SimpleNamespace(get_info=lambda: (4, 4, 0, 0xFFFFFFFF, 1, "RGBX"), get_chunk=None, reset=None)
    decoder.get_next = lambda: (bytes(range(64)), 0)
    with DecodeCache("cache") as cache:
        frames = [pillow_webp._open("11.0", lambda data: decoder, b"file").get_next() for _ in range(2)]
    assert bytes(frames[1][0]) == frames[0][0] and counts(cache.stats()) == (1, 1)


def test_text_after_the_pixels_arrives_as_they_load():
    with DecodeCache("cache"):
        for _ in range(2):
            image = Image.open(io.BytesIO(files()["late text"]))
            assert "after" not in image.info
            assert image.convert("RGB").info["after"] == "the pixels"


def test_a_truncated_file_that_was_allowed_once_is_refused_again(monkeypatch):
    def read():
        return Image.open(io.BytesIO(files()["cut jpeg RGB"])).tobytes()

    with DecodeCache("cache"):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        read()
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
        with pytest.raises(OSError, match="truncated"):
            read()


def test_a_huge_picture_warns_on_a_hit_too(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    with DecodeCache("cache") as cache:
        for _ in range(2):
            with pytest.warns(Image.DecompressionBombWarning):
                Image.open(io.BytesIO(files()["jpeg RGB"])).tobytes()
    assert counts(cache.stats()) == (1, 1)


def test_a_file_that_changes_as_it_is_decoded_is_not_stored():
    first, second = (encoded(picture(number, SIZE), "PNG", compress_level=0) for number in (0, 1))

    class Changing(io.BytesIO):
        def read(self, size=-1):
            if not (data := super().read(size)) and self.getvalue() == first:
                self.getbuffer()[:] = second
            return data

    with DecodeCache("cache"):
        assert Image.open(Changing(first)).tobytes() == picture(1, SIZE).tobytes()
        assert Image.open(io.BytesIO(first)).tobytes() == picture(0, SIZE).tobytes()
