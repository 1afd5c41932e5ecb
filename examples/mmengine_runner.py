"""TunedLoader in mmengine's iteration-based runner. It needs `pip install mmengine`."""

import torch
from mmengine.model import BaseModel
from mmengine.registry import LOOPS
from mmengine.runner import IterBasedTrainLoop, Runner
from train import Classifier, RemoteImages

from lightning_dataperf import TunedLoader


@LOOPS.register_module()
class TunedTrainLoop(IterBasedTrainLoop):
    """Copy this class, and name it as the `type` of your `train_cfg`."""

    def __init__(self, runner, dataloader, **options):
        if isinstance(dataloader, dict):
            dataloader = runner.build_dataloader({"num_workers": 0, **dataloader}, seed=runner.seed)
        super().__init__(runner, TunedLoader(dataloader, seed=runner.seed), **options)

    def run(self):
        with self.dataloader:
            return super().run()


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = Classifier().net

    def forward(self, images, labels, mode):
        return {"loss": torch.nn.functional.cross_entropy(self.net(images), labels)}


if __name__ == "__main__":
    Runner(
        Model(),
        work_dir="work_dirs",
        train_dataloader={
            "dataset": RemoteImages(),
            "batch_size": 16,
            "sampler": {"type": "InfiniteSampler"},
            "collate_fn": {"type": "default_collate"},
        },
        train_cfg={"type": "TunedTrainLoop", "max_iters": 200},
        optim_wrapper={"optimizer": {"type": "Adam", "lr": 1e-4}},
        log_processor={"by_epoch": False},
        default_hooks={"checkpoint": None},
        randomness={"seed": 0},
    ).train()
