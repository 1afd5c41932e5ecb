"""mmengine's iteration-based runner, with nothing of ours in it. It needs `pip install mmengine`.

dataperf run --tune examples/mmengine_runner.py
"""

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from train import Classifier, RemoteImages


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
            "num_workers": 0,
            "sampler": {"type": "InfiniteSampler"},
            "collate_fn": {"type": "default_collate"},
        },
        train_cfg={"by_epoch": False, "max_iters": 200},
        optim_wrapper={"optimizer": {"type": "Adam", "lr": 1e-4}},
        log_processor={"by_epoch": False},
        default_hooks={"checkpoint": None},
        randomness={"seed": 0},
    ).train()
