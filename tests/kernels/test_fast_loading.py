"""`FastLoading` and `dataperf run --fast` in real loaders and Trainers."""

import contextlib
import importlib
import inspect
import json
import operator
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

import lightning_dataperf
from lightning_dataperf import DataTimeMonitor, DecodeCache, FastLoading, WorkerTuner
from lightning_dataperf.cli.main import main
from lightning_dataperf.compat.kernel_table import TABLE
from lightning_dataperf.kernels import replacement
from lightning_dataperf.report import files as report_files
from tests import support
from tests.cli.test_run import run
from tests.decoding.support import everything_pays
from tests.kernels.support import (
    MEAN,
    RECIPE_KERNELS,
    STD,
    Net,
    change_kernel,
    count_results,
    dataset,
    picture,
    seen,
    write_folder,
)

SCRIPT = support.script_command("fast_training.py")[1]


def trained(*callbacks, **options):
    support.seed()
    support.trainer(*callbacks, max_epochs=2).fit(model := Net(), DataLoader(dataset(), 2, shuffle=True, **options))
    return support.weights(model)


def loaded(**options):
    support.seed()
    return [batch[0].numpy().tobytes() for batch in DataLoader(dataset(), 2, **options)]


def libraries():
    functions = [operator.attrgetter(row.function)(importlib.import_module(row.module)) for row in TABLE]
    return [(each, each.__code__, each.__kwdefaults__, dict(vars(each))) for each in (*functions, BaseProcess.start)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seeded_run_ends_with_the_stock_weights_and_leaves_the_libraries_as_they_were(workers, said):
    write_folder()
    before, stock = libraries(), trained(num_workers=workers)
    assert trained(monitor := DataTimeMonitor("reports"), loading := FastLoading(), num_workers=workers) == stock
    assert loading.stats().ran == monitor.report().kernels.ran == RECIPE_KERNELS and libraries() == before
    assert report_files.load("reports/dataperf.json").kernels == loading.stats()
    assert len(said("these kernels ran")) == 1


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_torchvisions_own_tensors_are_batched_as_in_stock(return_type):
    def batches():
        support.seed()
        return [
            (type(images), images.stride(), images.tolist()) for images, _ in DataLoader(pictures, 4, num_workers=1)
        ]

    write_folder()
    steps = [v2.RandomResizedCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    pictures = ImageFolder("pictures", v2.Compose(steps))
    with tv_tensors.set_return_type(return_type):
        stock = batches()
        with FastLoading():
            assert batches() == stock


def test_torchdatas_workers_take_part_and_resume():
    StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (StatefulDataLoader(torch.arange(8e4).view(8, -1), 2, num_workers=2) for _ in range(2))
    with FastLoading():
        batch = next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        assert not batch.is_shared() and torch.equal(torch.cat([batch, *second]), first.dataset) and list(batches)


def test_a_run_that_fails_leaves_the_libraries_as_they_were():
    before = libraries()
    with pytest.raises(ZeroDivisionError):
        support.trainer(FastLoading()).fit(support.Recorder(lambda: 1 / 0), DataLoader(support.Numbers(2)))
    assert libraries() == before


def test_the_tuners_workers_run_the_kernels():
    write_folder()
    assert trained(WorkerTuner(), loading := FastLoading(), num_workers=1) == trained(WorkerTuner(), num_workers=1)
    assert loading.stats().ran == RECIPE_KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_do_not_fork_take_part(method):
    """The dataset holds `to_tensor` itself, which must still pickle."""
    write_folder()
    with FastLoading() as loading:
        batches = loaded(num_workers=1, multiprocessing_context=method)
    assert loading.stats().ran == RECIPE_KERNELS and batches == loaded(num_workers=1, multiprocessing_context="fork")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_end_with_the_stock_weights(strategy):
    write_folder()
    stock, ours = (support.run_script("fast_training.py", *words) for words in (["ddp_fork"], [strategy, "callback"]))
    assert json.loads(ours.stdout) == [json.loads(stock.stdout)[0], RECIPE_KERNELS]


@pytest.mark.slow
def test_the_command_ends_with_the_stock_weights_and_its_report_names_the_kernels_and_the_transform(capsys):
    write_folder()
    stock, ours = support.run_script("fast_training.py", "auto"), run("--fast", "--cache", SCRIPT, "auto")
    assert ours.stdout == stock.stdout and ours.stderr.count("these kernels ran") == 1
    report = report_files.load("dataperf.json")
    assert report.kernels.ran == ["Gaussian blur", *RECIPE_KERNELS] and main(["report", "."]) == 0
    assert "Gaussian blur" in capsys.readouterr().out
    profile = json.dumps(report.to_dict()["profiles"])
    assert '"Blur"' in profile and "kernels" not in profile.replace("tests/kernels", "") and "_diverted" not in profile


@pytest.mark.slow
def test_processes_that_start_together_compile_once_draw_nothing_and_need_no_writable_package():
    """A file in the place of `__pycache__` stands for a read-only folder, which root could still write to."""
    package = Path(lightning_dataperf.__file__).parent
    shutil.copytree(package, package.name, ignore=shutil.ignore_patterns("__pycache__"))
    Path(package.name, "kernels/__pycache__").touch()
    code = """
import pickle, random, numpy
from PIL import Image, ImageFilter
from lightning_dataperf.fast import session as fast
states = lambda: pickle.dumps([random.getstate(), numpy.random.get_state()])
before, session = states(), fast.start()
Image.new("RGB", (40, 40)).filter(ImageFilter.SMOOTH)
from lightning_dataperf.kernels import convolve
print(session.stats().ran, states() == before, len(convolve._convolve.stats.cache_misses))
"""
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    printed = sorted(process.communicate()[0] for process in processes)
    assert printed == [f"['3x3 filter'] True {compiled}\n" for compiled in (0, 0, 1)]
    assert len(list(Path("home/numba").rglob("*.nbc"))) == 1


@pytest.mark.parametrize("ends_first", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_beside_the_decode_cache_in_any_order(monkeypatch, order, ends_first):
    def resized():
        return seen(Image.open("pictures/all/0.jpg").convert("RGB").resize((60, 45)))

    write_folder(1), everything_pays(monkeypatch.setattr)
    before, stock, counts = libraries(), resized(), count_results(monkeypatch)
    loading, cache = parts = FastLoading(), DecodeCache("cache")
    for each in parts[::order]:
        each.__enter__()
    assert resized() == stock and loading.stats().ran == ["resize"]
    counts.clear()
    assert resized() == stock and cache.stats().hits == 1 and not counts  # The cache has the resized picture.
    for each in (parts[ends_first], parts[1 - ends_first]):
        each.__exit__()
        assert resized() == stock
    assert libraries() == before


def test_blocks_nest_and_an_earlier_reference_is_covered_and_looks_the_same():
    before, looks = libraries(), (inspect.signature(to_tensor), inspect.getsource(to_tensor), pickle.dumps(to_tensor))
    with FastLoading() as outer:
        with FastLoading(), outer:
            assert looks == (inspect.signature(to_tensor), inspect.getsource(to_tensor), pickle.dumps(to_tensor))
        to_tensor(picture())
    assert outer.stats().ran == ["to_tensor"] and libraries() == before


def test_a_function_that_other_code_has_replaced_is_left_alone(monkeypatch, said):
    monkeypatch.setattr(Image.Image, "resize", lambda image, size: "theirs")
    with FastLoading() as loading:
        assert picture().resize((40, 40)) == "theirs"
    assert loading.stats().turned_off == ["resize"] and len(said("other code has replaced PIL.Image.Image.resize")) == 1


@pytest.mark.parametrize(
    "fault",
    [lambda x: x + 1e-7, lambda x: x.double(), lambda x: x.mT.contiguous().mT],
    ids=["value", "type", "strides"],
)
def test_a_kernel_that_fails_its_self_test_never_runs(monkeypatch, said, fault):
    write_folder()
    stock = loaded(num_workers=1)
    change_kernel(monkeypatch, "to_tensor.to_tensor", lambda result, _: fault(result))
    with FastLoading() as loading:
        assert loaded(num_workers=1) == stock
    assert loading.stats().turned_off == ["to_tensor"] and set(RECIPE_KERNELS) - set(loading.stats().ran) == {
        "to_tensor"
    }
    assert len(said("the to_tensor kernel is off in all workers, since its self-test")) == 1


def test_a_kernel_that_loses_metadata_fails_its_self_test(monkeypatch):
    change_kernel(monkeypatch, "resize.resize", lambda result, *_: result.info.clear() or result)
    with FastLoading() as loading:
        picture().resize((40, 40))
    assert loading.stats().turned_off == ["resize"]


@pytest.mark.forks
def test_a_difference_in_one_workers_real_call_turns_the_kernel_off_for_all(monkeypatch):
    write_folder()
    stock = loaded(num_workers=2)
    change_kernel(monkeypatch, "to_tensor.to_tensor", lambda result, image: result + (image.width == 48))
    monkeypatch.setattr(replacement, "say", lambda line, **_: Path(f"said-{id(line)}-{torch.initial_seed()}").touch())
    with FastLoading() as loading:
        assert loaded(num_workers=2) == stock == loaded(num_workers=2)
        assert to_tensor(picture((48, 48))).max() <= 1
    assert loading.stats().turned_off == ["to_tensor"] and len(list(Path().glob("said-*"))) == 1


def test_later_real_calls_are_compared_too(monkeypatch):
    monkeypatch.setattr(replacement, "CHECK_EVERY", 3)
    change_kernel(monkeypatch, "to_tensor.to_tensor", lambda result, image: result + (image.width == 48))
    with FastLoading() as loading:
        results = [to_tensor(picture((width, 20))) for width in (20, 20, 20, 48, 48)]
    assert loading.stats().turned_off == ["to_tensor"] and all(each.max() <= 1 for each in results)


@pytest.mark.forks
def test_a_worker_that_outlives_the_block_goes_back_to_the_library(monkeypatch):
    write_folder()
    change_kernel(monkeypatch, "to_tensor.to_tensor", lambda result, _: Path("ran").touch() or result)
    loader = DataLoader(dataset(), 2, num_workers=1, persistent_workers=True)
    with FastLoading():
        list(loader)
    Path("ran").unlink()
    assert len(list(loader)) == 4 and not Path("ran").exists()


def test_threads_get_the_librarys_results():
    def work(seed):
        return seen(to_tensor(transforms.functional.adjust_hue(picture(seed=seed).resize((99, 80)), 0.1)))

    stock = list(map(work, range(200)))
    with FastLoading() as loading, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == stock
    assert "resize" in loading.stats().ran and not loading.stats().turned_off


def _tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent


def _with_doubles(module, x):
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32), torch.set_default_dtype(torch.float64)
        return to_tensor(picture())


WAYS = {
    "script": lambda module, x: torch.jit.script(module)(x),
    "trace": lambda module, x: torch.jit.trace(module, x + 1, check_trace=False)(x),
    "compile": lambda module, x: torch.compile(module, backend="eager", fullgraph=type(module) is v2.Normalize)(x),
    "make_fx": lambda module, x: make_fx(v2.Normalize(MEAN, STD))(x + 1)(x),  # The first version cannot be.
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, x + 1])),
    "gradient": lambda module, x: torch.autograd.grad(module(x := x.clone().requires_grad_()).sum(), x),
    "tangent": _tangent,
    "doubles": _with_doubles,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_calls_that_are_traced_compiled_or_differentiated_go_to_the_library(way):
    if way in ("script", "trace") and not hasattr(torch.jit, way):
        pytest.skip("this torch has no TorchScript")
    modules, x = [version.Normalize(MEAN, STD) for version in (transforms, v2)], to_tensor(picture())
    with FastLoading() as loading:  # First, since TorchScript remembers what it has compiled.
        found = [seen(WAYS[way](module, x)) for module in modules]
    assert found == [seen(WAYS[way](module, x)) for module in modules]
    assert not loading.stats().ran and not loading.stats().turned_off


@pytest.mark.filterwarnings("ignore")
def test_a_transform_may_be_compiled_before_within_and_after():
    def compiled():
        return seen(WAYS["compile"](v2.Normalize(MEAN, STD), to_tensor(picture())))

    before = compiled()
    with FastLoading():
        assert compiled() == before
    assert compiled() == before


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_may_resize_a_picture():
    def prepare(image):
        return to_tensor(image.resize((64, 48))) * 2

    with FastLoading() as loading:
        found = [seen(torch.compile(prepare, backend="eager")(picture())) for _ in range(2)]
    assert found == [seen(prepare(picture()))] * 2 and not loading.stats().turned_off


def test_a_function_that_a_kernel_skips_is_called_once_other_code_replaces_it(monkeypatch):
    with FastLoading() as loading:
        transforms.functional.resized_crop(picture(), 1, 1, 68, 80, [64, 64])
        monkeypatch.setattr(Image.Image, "resize", lambda *arguments, **options: "theirs")
        assert transforms.functional.resized_crop(picture(), 1, 1, 68, 80, [64, 64]) == "theirs"
    assert loading.stats().ran == ["resized_crop"]


def test_a_rotated_picture_has_the_info_from_before_it_loaded():
    def rotated():
        with Image.open("picture.webp") as image:
            return image.rotate(13, Image.Resampling.BILINEAR).info

    picture().save("picture.webp")
    expected = rotated()
    with FastLoading() as loading:
        assert rotated() == rotated() == expected
    assert not loading.stats().turned_off
