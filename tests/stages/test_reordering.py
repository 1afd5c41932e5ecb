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
    assert any("proposals selects by score. Its PCC is over the 9" in note for note in comparison.notes)


@pytest.mark.parametrize("fault", ["proposals", "side"])
def test_other_values_still_are(fault):
    assert compared(fault=fault).first_drift == fault


def test_what_cannot_be_matched_after_it_has_no_pcc():
    comparison = compared(fault="head")
    assert {row.stage: row.pcc for row in comparison}["head"] is None
    assert any("Outputs of 'head'" in note and "no PCC" in note for note in comparison.notes)


class Detections(nn.Module):
    def __init__(self, noise, flip):
        super().__init__()
        self.noise, self.flip = noise, flip

    def forward(self, boxes):
        chosen = Proposals(self.noise, "", sorts=True)(boxes)
        return chosen, chosen[:, 1] * (-1 if self.flip else 1)


def test_matching_boxes_do_not_vouch_for_the_scores_beside_them():
    boxes = torch.randn(1001, 4, generator=torch.Generator().manual_seed(0))
    first, later = (profile(nn.Sequential(Detections(*how)), boxes, stages=["0"]) for how in ((0, False), (0.05, True)))
    comparison = compare_stages(first, later)
    assert comparison[0].pcc is None and any("profile that module by itself" in note for note in comparison.notes)


class SelectsOutside(nn.Module):
    def __init__(self, rounds=False, broken=False):
        super().__init__()
        torch.manual_seed(0)
        self.score, self.head = nn.Linear(4, 1), nn.Linear(4, 60)
        self.score.weight.data += 0.02 * rounds
        self.head.weight.data *= -1 if broken else 1

    def forward(self, boxes):
        return self.head(boxes[self.score(boxes)[:, 0].topk(100).indices]).sort().values


def test_a_selection_that_is_in_no_stage_counts_only_if_its_input_differs():
    boxes = torch.randn(1001, 4, generator=torch.Generator().manual_seed(0))
    first = StageReport.load(profile(SelectsOutside(), boxes).save("first"))
    assert first.after_selection == ["head"]
    rounded = compare_stages(first, profile(SelectsOutside(rounds=True), boxes))
    assert rounded.first_drift is None and {row.stage: row.pcc for row in rounded}["head"] is None
    assert compare_stages(first, profile(SelectsOutside(broken=True), boxes)).first_drift == "head"


def test_another_order_with_no_selection_is_drift():
    assert compared(sorts=False).first_drift == "proposals"
