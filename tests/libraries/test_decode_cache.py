"""`DecodeCache` beneath each library's own dataset, and beneath torchvision's decoders."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import io

from lightning_dataperf import DecodeCache
from tests import support
from tests.decoding.support import counts, entries, everything_pays, picture
from tests.decoding.test_same_as_pillow import attempt, files
from tests.libraries import leaves
from tests.libraries.case import DecodeCase
from tests.libraries.cases import params
from tests.libraries.loaders import vision


def epoch(case, data):
    support.seed()
    source = case.samples(data)
    samples = (source[index] for index in range(len(source))) if isinstance(source, Dataset) else source
    return list(map(leaves.describe, samples))


def stock_then_twice_cached(case, data):
    everything_pays()
    runs, stats = [epoch(case, data)], []
    for _ in range(2):
        with DecodeCache("cache") as cache:
            runs.append(epoch(case, data))
        stats.append(cache.stats())
    return runs, stats


@pytest.mark.parametrize("case", params(DecodeCase, "decode cache"))
def test_the_samples_are_equal_and_a_second_run_decodes_nothing(case, data, shared):
    (stock, *cached), (first, second) = shared.once(f"{case.name} decoded", stock_then_twice_cached, case, data)
    assert [leaves.first_difference(run, stock) for run in cached] == [None, None]
    assert first.misses > 0 == second.misses and second.hits >= 24


def sizes_stored_under_resize(data):
    everything_pays()
    with DecodeCache("cache"):
        list(vision.image_folder_v1(data))
    return {path.stat().st_size // (4 * 72) for path in entries()}


def test_torchvisions_resize_stores_the_small_picture(data, shared):
    assert shared.once("resized", sizes_stored_under_resize, data) <= {72, 73}  # Rows, with the entry's header.


def decode_everything():
    def described(function, *arguments, **options):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result = attempt(lambda: function(*arguments, **options))
        if torch.is_tensor(result):
            result, tensor = (leaves.describe(result), result.stride()), result
            tensor.zero_()  # Which must reach no other caller.
        return result, [str(each.message) for each in warned]

    def decode_all():
        for name, content in files().items():
            if name == "damaged png RGB":  # torchvision itself crashes on it.
                continue
            data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            for mode in ("UNCHANGED", "GRAY", "RGB"):
                yield described(io.decode_image, data, mode, apply_exif_orientation=mode == "RGB")
            yield from (described(decode, data) for decode in (io.decode_jpeg, io.decode_png, io.decode_webp))

    everything_pays()
    stock, operator = list(decode_all()), type(torch.ops.image.decode_image)
    with DecodeCache("cache") as cache:
        runs = [list(decode_all()) for _ in range(2)]
        jpeg = torch.frombuffer(bytearray(files()["jpeg RGB"]), dtype=torch.uint8)
        assert torch.jit.script(io.decode_jpeg)(jpeg).equal(io.decode_jpeg(jpeg))
    assert type(torch.ops.image.decode_image) is operator
    return stock, runs, counts(cache.stats())


def test_torchvisions_decoders_give_the_same_tensors_warnings_and_errors(shared):
    stock, runs, (hits, _) = shared.once("torchvision's decoders", decode_everything)
    assert runs == [stock, stock] and hits > 60


def test_the_command_names_yolos_preload_and_the_decoder_beneath_it(data):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("images", "labels"):
            Path(folder, name).mkdir()
        picture(0, (400, 300)).resize((4000, 3000), Image.Resampling.NEAREST).save(first := f"{folder}/first.jpg")
        for number in range(8):
            os.link(first, f"{folder}/images/{number}.jpg")
            Path(folder, f"labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
        Path("data.yaml").write_text(json.dumps({"path": folder, "train": "images", "val": "images", "names": ["a"]}))
        options = "model=yolo11n.yaml data=data.yaml epochs=1 batch=2 imgsz=64 cache=ram device=cpu pretrained=False"
        options += f" amp=False plots=False val=False project={Path('runs').resolve()}"
        subprocess.run(
            [Path(sys.executable).with_name("dataperf"), "run", "yolo", "train", *options.split()], check=True
        )
    report = json.loads(Path("dataperf.json").read_text())
    sites = report["startup"]["details"]["dataset"]["sites"]
    assert report["loops"]["train"]["steps"] in (3, 4)
    assert any(
        site["where"].startswith("ultralytics/data/base.py") and site["where"].endswith(" cache_images")
        for site in sites
        if (site["stage"], site["call"]) == ("decode", "cv2.imdecode")
    )


def test_the_command_covers_a_torchvision_that_the_script_imports():
    picture(0).save("picture.png")
    Path("train.py").write_text("from torchvision.io import decode_image; decode_image('picture.png')")
    done = support.run([Path(sys.executable).with_name("dataperf"), "run", "--cache", "train.py"], env=os.environ)
    assert "0 hits in 1 decodes" in done.stderr and "lightning-dataperf: " not in done.stderr
