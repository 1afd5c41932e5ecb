"""Stage tables of other people's models."""

import json
import warnings

import torch

from lightning_dataperf import compare_stages, profile_stages

QUICK = {"warmup": 0, "passes": 1}


def yolo_table():
    from ultralytics.nn.tasks import DetectionModel

    report = profile_stages(DetectionModel("yolov8n.yaml", verbose=False), torch.rand(1, 3, 64, 64), **QUICK)
    return str(report)


def opened_vit():
    import timm

    torch.set_num_threads(1)
    model, picture = timm.create_model("vit_tiny_patch16_224"), torch.rand(1, 3, 224, 224)
    last_line = str(profile_stages(model, picture, warmup=1, passes=4)).splitlines()[-1]
    stages = json.loads(last_line.partition("stages=")[2])
    return last_line, [row.stage for row in profile_stages(model, picture, stages, **QUICK).rows]


def detector_drifts():
    """Where Faster R-CNN first drifts in bfloat16, its proposals' PCC there, and where it does with other deltas."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 16
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0, 2.0),))
    model = FasterRCNN(backbone, 3, 160, 160, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=200)
    pictures = [torch.rand(3, 160, 160)]
    first = profile_stages(model, pictures, **QUICK)
    with torch.autocast("cpu", torch.bfloat16):
        cast = compare_stages(first, profile_stages(model, pictures, **QUICK))
    torch.nn.init.normal_(model.rpn.head.bbox_pred.bias, std=0.5)
    broken = compare_stages(first, profile_stages(model, pictures, **QUICK))
    return cast.first_drift, {row.stage: row.pcc for row in cast}["rpn"], broken.first_drift


def test_yolos_rows_show_their_classes(shared, data):
    rows = [line.split()[:2] for line in shared.once("yolo stages", yolo_table).splitlines()]
    assert ["model.9", "SPPF"] in rows and ["model.22", "Detect"] in rows


def test_the_printed_stages_open_a_vits_blocks(shared):
    last_line, stages = shared.once("vit stages", opened_vit)
    assert last_line.startswith("blocks is ") and {"patch_embed", "blocks.0", "blocks.11", "head"} <= set(stages)


def test_proposals_in_another_order_are_no_drift(shared):
    cast, proposals_pcc, broken = shared.once("detector stages", detector_drifts)
    assert (cast, broken) == (None, "rpn") and proposals_pcc > 0.999
