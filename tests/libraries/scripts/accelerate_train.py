"""An accelerate loop, which must sync its gradients at each epoch's last batch."""

import sys
from pathlib import Path

import h5py
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model, steps = torch.nn.Linear(3, 1), []
with h5py.File(f"{sys.argv[1]}/stores/pictures.h5") as file:
    loader = DataLoader(file["pictures"][:], batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
for _ in range(2):
    for pictures in loader:
        with accelerator.accumulate(model):
            loss = model(pictures / 255).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            steps.append((loss.item(), accelerator.sync_gradients))
Path("seen.txt").write_text(repr(steps))
