"""Profile a small YOLO-shaped detector as float32, channels-last and bfloat16, and compare the three.

python examples/yolo_stages.py  # saves each attempt under ./attempts, for `dataperf compare`
"""

import copy

import torch
from torch import nn

from lightning_dataperf import compare_stages, profile_stages


def conv(inputs, outputs, size=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.Mish())


class DownSample(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.down, self.mix = conv(inputs, outputs, 3, 2), conv(outputs, outputs)
        self.block = nn.Sequential(conv(outputs // 2, outputs // 2), conv(outputs // 2, outputs // 2, 3))

    def forward(self, features):
        kept, worked = self.down(features).chunk(2, 1)
        return self.mix(torch.cat([kept, worked + self.block(worked)], 1))


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooled, self.middle, self.fine = conv(4 * 256, 128), conv(128 + 128, 64, 3), conv(64 + 64, 32, 3)

    def forward(self, fine, middle, coarse):
        pools = [nn.functional.max_pool2d(coarse, size, 1, size // 2) for size in (5, 9, 13)]
        coarse = self.pooled(torch.cat([coarse, *pools], 1))
        middle = self.middle(torch.cat([middle, nn.functional.interpolate(coarse, scale_factor=2)], 1))
        return self.fine(torch.cat([fine, nn.functional.interpolate(middle, scale_factor=2)], 1)), middle, coarse


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.ModuleList(nn.Sequential(conv(k, 2 * k, 3), nn.Conv2d(2 * k, 255, 1)) for k in (32, 64, 128))

    def forward(self, features):
        return [scale(each) for scale, each in zip(self.scales, features, strict=True)]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [3, 16, 32, 64, 128, 256]
        self.ds1, self.ds2, self.ds3, self.ds4, self.ds5 = map(DownSample, widths, widths[1:])
        self.neck, self.head = Neck(), Head()

    def forward(self, frames):
        fine = self.ds3(self.ds2(self.ds1(frames)))
        middle = self.ds4(fine)
        return self.head(self.neck(fine, middle, self.ds5(middle)))


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, frames = Detector().to(device), torch.rand(1, 3, 320, 320, device=device)
    attempts = {
        "float32": {"dtype": torch.float32},
        "channels-last": {"memory_format": torch.channels_last},
        "bfloat16": {"dtype": torch.bfloat16, "memory_format": torch.channels_last},
    }
    reports = [
        profile_stages(copy.deepcopy(model).to(**to), frames.to(**to), name=name) for name, to in attempts.items()
    ]
    for report in reports:
        report.save(f"attempts/{report.name}")
    print(reports[0], compare_stages(*reports), sep="\n\n")
