import contextlib
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import urlparse

import pytest
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_dataperf import TunedLoader
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import activity, observer, publishing, source


def stack():
    return source.stack_of(threading.get_ident())


@labels.stage("sampler")
class Labelled:
    def method(self):
        return stack()

    @property
    def attribute(self):
        return stack()

    @contextlib.contextmanager
    def decorated(self):
        yield stack()

    def nested(self):
        return lambda: stack()

    @labels.stage("collate")
    def overridden(self):
        return stack()


def test_a_label_on_a_class_covers_its_methods_and_nothing_that_decorates_them():
    with Labelled().decorated() as inside:
        stacks = [inside, Labelled().method(), Labelled().attribute, Labelled().nested()()]
    assert {activity.loading(each).stage for each in stacks} == {"sampler"}
    assert activity.loading(Labelled().overridden()).stage == "collate"
    assert labels.stage_of(Labelled.decorated.__code__) is None


def test_the_sampler_reads_the_index_that_a_loader_publishes():
    thread = threading.get_ident()

    def look():
        return observer.sample_in(stack(), labels.fetch_of(thread))

    @labels.stage("dataset")
    def load(indices):
        with labels.Fetch(None, indices) as fetch:
            return [look()[:2] for _ in fetch.each()]

    assert load([7, 3]) == [(7, 2), (3, 2)]
    assert labels.fetch_of(thread) is None


@pytest.fixture
def published():
    publishing.start(reader := object())
    yield
    publishing.stop(reader)


@pytest.mark.usefixtures("published")
def test_a_dataset_that_loads_whole_batches_gets_the_samplers_own_list():
    class Batched(Dataset):
        def __getitems__(self, indices):
            return indices

    assert next(iter(DataLoader(Batched(), batch_sampler=[indices := [2, 1]], collate_fn=lambda got: got))) is indices


@pytest.mark.usefixtures("published")
def test_both_pictures_of_a_sample_are_weighed():
    class Pairs(Dataset):
        def __getitem__(self, index):
            for _ in range(2):
                Image.open("one.png").convert("L")
            return observer.sample_in(stack(), labels.fetch_of(threading.get_ident())).decoded_bytes

    Image.new("RGB", (5, 4)).save("one.png")
    assert next(iter(DataLoader(Pairs(), 2, sampler=range(2)))).tolist() == [2 * 5 * 4 * 3] * 2


@pytest.mark.usefixtures("published")
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("in_a_subset", [False, True])
def test_only_the_first_sample_of_a_batch_is_said_to_lead_it(ours, in_a_subset):
    """A worker's very first sample is never called slow. A `Subset` loads a whole batch in one call."""
    seen = {}

    class Watched(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            sample = observer.sample_in(stack(), labels.fetch_of(threading.get_ident()))
            return sample.key, sample.leads

    loader = DataLoader(Subset(Watched(), range(6)) if in_a_subset else Watched(), 3, collate_fn=list)
    for batch in TunedLoader(loader, max_workers=0) if ours else loader:
        seen.update(batch)
    assert seen == {index: index % 3 == 0 for index in range(6)}


@pytest.mark.parametrize("locate", [lambda: str(Path("photos") / "1.jpg"), lambda: urlparse("s3://photos/1.jpg")])
def test_parsing_a_path_or_a_url_is_not_decoding(locate):
    def at_each_call(frame, event, _):
        if event == "call":
            stacks.append(
                source.visible(map(source._POSITION, [each for each, _ in traceback.walk_stack(frame)][::-1]))
            )

    stacks = []
    sys.setprofile(at_each_call)
    try:
        locate()
    finally:
        sys.setprofile(None)
    stages = [activity.dataset_stage(each, source.locate(each)) for each in stacks if each[-1].module != __name__]
    assert len(stages) > 1 and "decode" not in stages


def test_a_parked_function_waits_for_workers():
    @labels.parked
    @labels.stage("receive")
    def wait():
        return source.visible([source._POSITION(sys._getframe())])

    assert activity.loading(wait()) == activity.Activity("workers", parked=True)
