"""The script that `interfaces.py` launches: `interfaces_job.py FOLDER (plain | trainer) [FEATURE]`.

FEATURE is turned on in the code. The script prints the clock's time at the end of each epoch.
"""

import contextlib
import sys
import time

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lightning_dataperf

EPOCHS, STEP_S = 4, 0.005
CLASSES = {"measure": "DataTimeMonitor", "fast": "FastLoading", "cache": "DecodeCache", "tune": "WorkerTuner"}


def make_loader(folder):
    is_small = folder.endswith("small")
    crop = transforms.RandomCrop(64, padding=4) if is_small else transforms.RandomResizedCrop(448)
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)]
    return DataLoader(ImageFolder(folder, transforms.Compose(steps)), 64 if is_small else 8, True, num_workers=2)


def plain(folder, feature=None):
    with getattr(lightning_dataperf, CLASSES[feature])() if feature in ("fast", "cache") else contextlib.nullcontext():
        loader = make_loader(folder)
        loader = lightning_dataperf.TunedLoader(loader) if feature == "tune" else loader
        for _ in range(EPOCHS):
            for _ in loader:
                time.sleep(STEP_S)
            print("epoch ended at", time.time())


def trainer(folder, feature=None):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            time.sleep(STEP_S)

        def on_train_epoch_end(self):
            print("epoch ended at", time.time())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    callbacks = [getattr(lightning_dataperf, CLASSES[feature])()] if feature else []
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=EPOCHS, callbacks=callbacks, logger=False, **quiet).fit(Model(), make_loader(folder))


if __name__ == "__main__":
    folder, loop, *feature = sys.argv[1:]
    {"plain": plain, "trainer": trainer}[loop](folder, *feature)
