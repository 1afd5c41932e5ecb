"""A fixed resize is stored in place of the picture, and a random one is not stored."""

import random
import weakref

import pytest
from PIL import Image, ImageOps

from lightning_dataperf import DecodeCache
from lightning_dataperf.cache.decoders.adapters import pillow
from tests.decoding.support import SIZE, WHOLE_BYTES, counts, entries, job, opened, picture, write

pytestmark = pytest.mark.usefixtures("everything_pays")


def as_hugging_face(path):
    image = Image.open(path)
    image.load()
    return image if image.getexif().get(0x0112) else image.convert("RGB")


OPENERS = {
    "torchvision": opened,
    "no convert": Image.open,
    "hugging face": as_hugging_face,
    "upright": lambda path: ImageOps.exif_transpose(Image.open(path)).convert("RGB"),
    "grey": lambda path: Image.open(path).convert("L"),
}


def resizing(*sizes, opener=opened):
    return lambda paths: [opener(path).resize(size).tobytes() for size in sizes for path in paths]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("opener", OPENERS)
def test_only_the_small_picture_is_stored(opener, suffix):
    stats = job(write(4, suffix=suffix), 2, resizing((40, 30), opener=OPENERS[opener]))
    assert counts(stats) == (4, 4) and len(entries()) == 4 and stats.bytes < WHOLE_BYTES / 10


def test_pictures_of_many_shapes_resized_by_their_short_side():
    paths = [path for number in range(6) for path in write(1, number, (300 + 7 * number, 300))]

    def read(paths):
        return [(image := opened(path)).resize((30 * image.width // image.height, 30)).tobytes() for path in paths]

    stats = job(paths, 2, read)
    assert counts(stats) == (6, 6) and stats.bytes < WHOLE_BYTES / 10


def test_training_and_validation_may_have_a_size_each():
    stats = job(write(8), 2, resizing((40, 30), (32, 24)))
    assert counts(stats) == (16, 16) and stats.bytes < WHOLE_BYTES / 4


def test_a_later_job_that_needs_the_whole_picture_gets_it():
    job(paths := write(3), 1, resizing((40, 30)))
    assert counts(job(paths, 2)) == (3, 3)
    assert counts(job(paths, 1, resizing((40, 30)))) == (3, 0)


@pytest.mark.parametrize("same_shape", [True, False])
def test_random_sizes_do_not_fill_the_cache(same_shape):
    paths = [path for number in range(8) for path in write(1, number, (SIZE[0] - number * (not same_shape), SIZE[1]))]

    def read(paths):
        rng = random.Random(0)
        return [opened(path).resize((rng.randint(50, 280),) * 2).tobytes() for _ in range(12) for path in paths]

    stats = job(paths, 1, read)
    assert stats.bytes < (1.2 if same_shape else 1.8) * 8 * WHOLE_BYTES and stats.misses <= (12 if same_shape else 24)


def test_a_resize_after_an_edit_shows_the_edit():
    (path,) = write(1)
    with DecodeCache("cache"):
        opened(path).resize((40, 30))
        (image := opened(path)).paste(0, (0, 0, *SIZE))
        assert not any(image.resize((40, 30)).tobytes())


def test_a_picture_outlives_the_cache_with_all_its_pixels():
    (path,) = write(1, suffix=".png")
    with DecodeCache("cache") as cache:
        kept = [opened(path)]
        kept[0].resize((40, 30))
        kept.append(opened(path))
    assert [image.tobytes() for image in kept] == [picture(0).tobytes()] * 2
    assert counts(cache.stats()) == (1, 1) and cache.stats().bytes < WHOLE_BYTES / 10


def test_a_picture_that_nobody_looked_at_is_stored_at_the_next_decode_or_at_the_end():
    first, second = write(2)
    with DecodeCache("cache") as cache:
        opened(first)
        assert not entries()
        opened(first)
        opened(second)
    assert counts(cache.stats()) == (1, 2) and len(entries()) == 2


def test_keeping_what_load_returns_changes_nothing():
    def read(paths):
        images = list(map(Image.open, paths))
        return [image.resize((40, 30)).tobytes() for image in images if image.load() is not None]

    stats = job(write(3), 2, read)
    assert counts(stats) == (3, 3) and stats.bytes < WHOLE_BYTES / 10


@pytest.mark.parametrize("then", [Image.Image.close, lambda image: image.thumbnail((40, 40)), Image.Image.copy])
def test_what_load_returns_keeps_the_pixels_that_the_image_had(then):
    def read(paths):
        access, dropped = (image := Image.open(paths[0])).load(), Image.open(paths[0]).load()
        made = then(image)
        access[1, 1] = (1, 2, 3)
        return access[1, 1], access[399, 299], dropped[1, 1], made and (made.tobytes(), image.tobytes())

    job(write(1, suffix=".png"), 3, read)


@pytest.mark.parametrize("replace", [Image.Image.close, lambda image: image.thumbnail((40, 40))])
def test_replaced_pixels_are_freed_although_the_image_is_kept(replace):
    first, second = write(2)
    with DecodeCache("cache"):
        image = opened(first)
        pixels = weakref.ref(pillow._deferred[id(image)].pixels)
        replace(image)
        opened(second)
        assert pixels() is None
