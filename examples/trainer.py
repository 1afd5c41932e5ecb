"""The callbacks say that train.py waits on storage, and remove the wait as it trains."""

import lightning as L
from train import Classifier, Data

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner

if __name__ == "__main__":
    L.seed_everything(0)
    callbacks = [DataTimeMonitor(print_every_n_steps=50), WorkerTuner(), AutoPinMemory()]
    L.Trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=False).fit(Classifier(), Data())
