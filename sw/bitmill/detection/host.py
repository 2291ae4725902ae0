"""What follows a detector's convolutions, in training and on the host. All of it is torchvision's.

A stage takes the convolutions' outputs, whether torch or an integer model computed them.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torchvision.models.detection import anchor_utils, faster_rcnn, roi_heads, rpn, ssd
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import MultiScaleRoIAlign, box_iou

from bitmill.detection.boxes import Size
from bitmill.model.detector import DefaultBoxes, Dense, RegionHead

Boxes = list[dict[str, Tensor]]
"""Each image's ``boxes``, ``labels`` and, if found, ``scores``. Label 0 is the background."""

MOST_DETECTIONS = 200


class SingleShot(nn.Module):
    """SSD's default boxes, matching, loss and suppression."""

    def __init__(self, layout: DefaultBoxes, classes: int, size: Size) -> None:
        super().__init__()
        self.layout, self.size = layout, size
        ratios = [list(ratios) for ratios in layout.ratios]
        anchors = anchor_utils.DefaultBoxGenerator(ratios, scales=list(layout.scales))
        self.anchor_counts: list[int] = anchors.num_anchors_per_location()
        self.ssd = ssd.SSD(
            None, anchors, size, classes + 1, head=nn.Identity(), detections_per_img=MOST_DETECTIONS
        )
        # With no convolutions, a scoring head only joins the grids into a row for each box.
        self.join_scores = ssd.SSDScoringHead(nn.ModuleList(), classes + 1)
        self.join_offsets = ssd.SSDScoringHead(nn.ModuleList(), 4)

    def record(self) -> DefaultBoxes:
        return self.layout

    def losses(self, outputs: Sequence[Tensor], targets: Boxes) -> dict[str, Tensor]:
        rows, anchors = self._rows(outputs)
        unmatched = torch.full((len(anchors[0]),), -1, device=anchors[0].device)
        matches = [
            self.ssd.proposal_matcher(box_iou(boxes, anchors[0])) if len(boxes) else unmatched
            for boxes in (target["boxes"] for target in targets)
        ]
        losses = self.ssd.compute_loss(targets, rows, anchors, matches)
        return {"class_loss": losses["classification"], "box_loss": losses["bbox_regression"]}

    def detect(self, outputs: Sequence[Tensor], min_score: float) -> Boxes:
        rows, anchors = self._rows(outputs)
        self.ssd.score_thresh = min_score
        return self.ssd.postprocess_detections(rows, anchors, [self.size] * len(anchors))

    def _rows(self, outputs: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        grids = len(self.layout.ratios)
        scores, offsets = outputs[:grids], outputs[grids:]
        rows = {
            "cls_logits": self.join_scores(scores),
            "bbox_regression": self.join_offsets(offsets),
        }
        images = _images(len(scores[0]), self.size, self.size)
        return rows, self.ssd.anchor_generator(images, scores)


class TwoStage(nn.Module):
    """Faster R-CNN's anchors, proposals, pooling and region head, with their losses."""

    def __init__(
        self,
        classes: int,
        size: Size,
        channels: int,
        width: int,
        proposals: int,
        scales: tuple[float, ...] = (0.1, 0.2, 0.4, 0.8),
        ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        pooled: int = 7,
    ) -> None:
        super().__init__()
        self.size, self.anchor_count = size, len(scales) * len(ratios)
        self.layout = {"scales": scales, "ratios": ratios, "proposals": proposals, "pooled": pooled}
        sides = tuple(scale * min(size) for scale in scales)
        self.rpn = rpn.RegionProposalNetwork(
            anchor_utils.AnchorGenerator((sides,), (ratios,)),
            _Unjoin(),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 10 * proposals, "testing": 10 * proposals},
            post_nms_top_n={"training": 4 * proposals, "testing": proposals},
            nms_thresh=0.7,
        )
        self.regions = roi_heads.RoIHeads(
            MultiScaleRoIAlign(["features"], pooled, sampling_ratio=2),
            faster_rcnn.TwoMLPHead(channels * pooled**2, width),
            faster_rcnn.FastRCNNPredictor(width, classes + 1),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=min(128, proposals),
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=0,
            nms_thresh=0.3,
            detections_per_img=MOST_DETECTIONS,
        )

    @classmethod
    def restored(cls, head: RegionHead, classes: int, size: Size) -> Self:
        width, inputs = head.layers[0].weight.shape
        shape = inputs // head.pooled**2, width
        # New layers draw random weights, which is not the caller's concern.
        with torch.random.fork_rng([]):
            stage = cls(
                classes, size, *shape, head.proposals, head.scales, head.ratios, head.pooled
            )
        for layer, saved in zip(stage._layers(), head.layers, strict=True):
            layer.load_state_dict({name: torch.tensor(array) for name, array in saved})
        return stage

    def record(self) -> RegionHead:
        layers = [
            Dense(weight=layer.weight.numpy(force=True), bias=layer.bias.numpy(force=True))
            for layer in self._layers()
        ]
        return RegionHead.model_validate(self.layout | {"layers": layers})

    def losses(self, outputs: Sequence[Tensor], targets: Boxes) -> dict[str, Tensor]:
        _, losses = self._run(outputs, targets)
        return {
            "class_loss": losses["loss_classifier"],
            "box_loss": losses["loss_box_reg"],
            "proposal_loss": losses["loss_objectness"] + losses["loss_rpn_box_reg"],
        }

    def detect(self, outputs: Sequence[Tensor], min_score: float) -> Boxes:
        self.regions.score_thresh = min_score
        return self._run(outputs, None)[0]

    def _layers(self) -> list[nn.Linear]:
        return [layer for layer in self.regions.modules() if isinstance(layer, nn.Linear)]

    def _run(
        self, outputs: Sequence[Tensor], targets: Boxes | None
    ) -> tuple[Boxes, dict[str, Tensor]]:
        features, objectness, offsets = outputs
        # The mode is how torchvision chooses between losses and boxes.
        self.train(targets is not None)
        # It takes the anchors' spacing from the padded image, which must be whole cells.
        count, _, rows, columns = features.shape
        stride = 2 ** round(math.log2(max(1, self.size[0] / rows)))
        images = _images(count, (rows * stride, columns * stride), self.size)
        joined = {"joined": torch.cat([objectness, offsets], 1)}
        proposals, first = self.rpn(images, joined, targets)
        found, second = self.regions({"features": features}, proposals, images.image_sizes, targets)
        return found, first | second


class _Unjoin(nn.Module):
    """Stands in for the proposal network's convolutions, which have already run."""

    def forward(self, joined: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        anchors = joined[0].shape[1] // 5
        return [joined[0][:, :anchors]], [joined[0][:, anchors:]]


def _images(count: int, padded: Size, size: Size) -> ImageList:
    """Return stand-ins for a batch of images, as torchvision reads only their sizes."""
    return ImageList(torch.empty(count, 0, *padded), [size] * count)
