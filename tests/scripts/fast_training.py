"""Prints a seeded run's weights and its kernels. The arguments are the strategy, and "callback" for `FastLoading`."""

import json
import os
import sys

from PIL import ImageFilter
from torch.utils.data import DataLoader

from lightning_dataperf import FastLoading
from tests import support
from tests.kernels.support import Net, dataset


class Blur:
    """Slow enough for the stack sampler to see."""

    def __call__(self, image):
        for _ in range(2000):
            image = image.filter(ImageFilter.GaussianBlur(0.1))
        return image


class Seeded(Net):
    def on_train_start(self):
        support.seed(self.global_rank)


if __name__ == "__main__":
    support.seed()
    strategy, loading, alone = sys.argv[1], FastLoading(), sys.argv[1] == "auto"
    trainer = support.trainer(*[loading] * ("callback" in sys.argv), devices=2 - alone, strategy=strategy, max_epochs=2)
    trainer.fit(model := Seeded(), DataLoader(dataset(*[Blur()] * alone), 2))
    if not int(os.environ.get("LOCAL_RANK", 0)):
        print(json.dumps([support.weights(model), loading.stats().ran]))
