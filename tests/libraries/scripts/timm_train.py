"""A loop over timm's prefetcher, around its `MultiEpochsDataLoader`."""

import sys
from pathlib import Path

import timm.data
import torch

torch.manual_seed(0)
loader = timm.data.create_loader(
    timm.data.create_dataset("", f"{sys.argv[1]}/pictures/distinct"),
    input_size=(3, 64, 64),
    batch_size=4,
    is_training=True,
    no_aug=True,
    num_workers=0,
    use_multi_epochs_loader=True,
    device=torch.device("cpu"),
)
model, losses = timm.create_model("test_resnet", num_classes=24), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    for pictures, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
Path("seen.txt").write_text(repr(losses))
