"""Outputs that are selected by score."""

import pytest
import torch
from torch import nn

from lightning_dataperf import StageReport, compare_stages
from tests.stages.support import profile

pytestmark = pytest.mark.filterwarnings("ignore:.*no PCC")


class Proposals(nn.Module):
    def __init__(self, noise, fault, sorts):
        super().__init__()
        self.noise, self.fault, self.sorts = noise, fault, sorts

    def forward(self, boxes):
        scores = boxes[:, 0] + self.noise * torch.randn(len(boxes), generator=torch.Generator().manual_seed(1))
        chosen = boxes[scores.topk(100).indices] if self.sorts else boxes[:100].roll(int(self.noise > 0), 0)
        return chosen * torch.tensor([1, -1, 1, -1]) if self.fault == "proposals" else chosen


class TwoStage(nn.Module):
    def __init__(self, noise=0.0, fault="", sorts=True):
        super().__init__()
        torch.manual_seed(0)
        self.proposals, self.head, self.side = Proposals(noise, fault, sorts), nn.Linear(4, 60), nn.Linear(4, 7)
        if fault in ("head", "side"):
            getattr(self, fault).reset_parameters()

    def forward(self, boxes):
        return self.head(self.proposals(boxes)), self.side(boxes)


def compared(sorts=True, **changes):
    boxes = torch.randn(1001, 4, generator=torch.Generator().manual_seed(0))
    first = StageReport.load(profile(TwoStage(sorts=sorts), boxes).save("first"))
    return compare_stages(first, profile(TwoStage(0.05, sorts=sorts, **changes), boxes))


def test_another_order_is_no_drift():
    comparison = compared()
    assert comparison.first_drift is None
    assert [row.pcc for row in comparison] == pytest.approx([1] * 4)
    assert any("proposals selects by score, and 9" in note for note in comparison.notes)


@pytest.mark.parametrize("fault", ["proposals", "side"])
def test_other_values_still_are(fault):
    assert compared(fault=fault).first_drift == fault


def test_what_cannot_be_matched_after_it_has_no_pcc():
    comparison = compared(fault="head")
    assert {row.stage: row.pcc for row in comparison}["head"] is None
    assert any("Outputs of 'head'" in note and "no PCC" in note for note in comparison.notes)


def test_another_order_with_no_selection_is_drift():
    assert compared(sorts=False).first_drift == "proposals"
