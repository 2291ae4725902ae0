"""SSD and Faster R-CNN on the zoo's ResNets. Each one's `forward` becomes the integer model."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torchvision.models.detection import rpn, ssd

from bitmill import tracing
from bitmill.detection.boxes import Size
from bitmill.detection.host import SingleShot, TwoStage
from bitmill.errors import BitmillError
from bitmill.model import Model, Preprocessing
from bitmill.model.detector import DefaultBoxes
from bitmill.nn import Method
from bitmill.support.arguments import checked
from bitmill.support.settings import unknown
from bitmill.zoo import resnet
from bitmill.zoo.blocks import Shape
from bitmill.zoo.resnet import Residual, ResNet

BACKBONES = {"resnet18": resnet.RESNET18, "resnet20": resnet.RESNET20, "resnet34": resnet.RESNET34}

_SSD_FINEST_STRIDE = 8
_CELLS_FOR_TENTHS = 24
_REGION_STRIDE = 16
_REGION_CHANNELS = 256
_FEWEST_CELLS = 4


class Detector(nn.Module):
    """A network that gives its convolutions' outputs. `host` makes losses or boxes of them."""

    host: SingleShot | TwoStage

    def __init__(self, backbone: ResNet, method: Method, shape: Shape) -> None:
        super().__init__()
        self.backbone = nn.Sequential(OrderedDict(backbone.backbone(method, shape)))
        self.size: Size = shape[1], shape[2]
        first = 1 if backbone.small_stem else 4
        self.strides = [first << number for number in range(len(backbone.stages))]
        if min(shape[1:]) < (least := _FEWEST_CELLS * min(self.strides[-1], _REGION_STRIDE)):
            raise BitmillError(
                f"a detector on this backbone needs images of at least {least}×{least}, not "
                f"{shape[1]}×{shape[2]}. Use a larger --size, or --backbone resnet20."
            )


class SSD(Detector):
    """Liu et al., 2016. It reads the backbone from stride 8 on, then extra layers down to 1×1."""

    def __init__(self, backbone: ResNet, method: Method, shape: Shape, classes: int) -> None:
        super().__init__(backbone, method, shape)
        self.read = max(1, sum(stride >= _SSD_FINEST_STRIDE for stride in self.strides))
        widths = [channels for channels, _ in backbone.stages[-self.read :]]
        self.extra = nn.ModuleList()
        grid = _cells(self.size, self.strides[-1])
        while max(grid) > 3:
            pool = nn.AvgPool2d(2, padding=(grid[0] % 2, grid[1] % 2))
            self.extra.append(_residual(method, widths[-1], 3, 2, pool))
            grid = _cells(grid, 2)
        whole = OrderedDict(pool=nn.AvgPool2d(grid), block=_residual(method, widths[-1], 1))
        self.extra.append(nn.Sequential(whole))
        widths += widths[-1:] * len(self.extra)
        self.features = nn.ModuleList(map(_features, widths))

        # At 300×300 on a ResNet-34, these are the paper's 8,732 boxes.
        grids = len(widths)
        finest = min(_cells(self.size, self.strides[-self.read]))
        # Boxes that are small for their grid leave gaps, and objects in those score low.
        tenth = [0.1] * (finest >= _CELLS_FOR_TENTHS)
        layout = DefaultBoxes(
            scales=(*tenth, *np.linspace(0.2, 1.05, grids + 1 - len(tenth)).tolist()),
            ratios=tuple((2, 3) if 0 < level < grids - 2 else (2,) for level in range(grids)),
        )
        self.host = host = SingleShot(layout, classes, self.size)
        head = ssd.SSDHead(widths, host.anchor_counts, classes + 1)
        self.scores = head.classification_head.module_list
        self.offsets = head.regression_head.module_list

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        levels = []
        for module in (*self.backbone, *self.extra):
            levels.append(x := module(x))
        levels = levels[-len(self.features) :]
        features = [module(x) for module, x in zip(self.features, levels, strict=True)]
        return tuple(
            layer(x)
            for layers in (self.scores, self.offsets)
            for layer, x in zip(layers, features, strict=True)
        )


class FasterRCNN(Detector):
    """Ren et al., 2015. A last stage that would pass stride 16 is dilated instead."""

    def __init__(self, backbone: ResNet, method: Method, shape: Shape, classes: int) -> None:
        super().__init__(backbone, method, shape)
        if self.strides[-1] > _REGION_STRIDE:
            _dilate(self.backbone[-1])
        rows, columns = _cells(self.size, min(self.strides[-1], _REGION_STRIDE))
        last = backbone.stages[-1][0]
        channels = min(last, _REGION_CHANNELS)
        self.neck: nn.Module = nn.Identity()
        if channels < last:
            layer = nn.Conv2d(last, channels, 1, bias=False)
            self.neck = nn.Sequential(
                OrderedDict(input=_features(last), layer=layer, norm=nn.BatchNorm2d(channels))
            )
        self.features = _features(channels)
        proposals = min(max(rows * columns // 4, 32), 300)
        self.host = host = TwoStage(classes, self.size, channels, 4 * channels, proposals)
        # The 3×3 convolution of the proposal network is neither first nor last, so it is low-bit.
        self.proposal = nn.Sequential(
            OrderedDict(block=_residual(method, channels, 3), features=_features(channels))
        )
        self.anchors = rpn.RPNHead(channels, host.anchor_count, conv_depth=0)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.neck(self.backbone(x))
        (objectness,), (offsets,) = self.anchors([self.proposal(x)])
        return self.features(x), objectness, offsets


def build(name: str, method: Method, shape: Shape, classes: int, backbone: str) -> Detector:
    """Build a detector, as `bitmill.zoo.build` asks."""
    if backbone not in BACKBONES:
        raise unknown("backbone", backbone, BACKBONES)
    if method.quantize_last:
        raise BitmillError("a detector's last layers stay at 8 bits. Leave quantize_last out.")
    if method.width != 1:
        raise BitmillError("a detector has no width. Choose a smaller --backbone.")
    kind = {"ssd300": SSD, "faster-rcnn": FasterRCNN}[name]
    return kind(BACKBONES[backbone], method, shape, classes)


@checked
def convert(
    network: Detector,
    calibration: Tensor | np.ndarray,
    classes: Sequence[str],
    preprocessing: Preprocessing | None = None,
) -> Model:
    """Do as `bitmill.convert`, and keep in the model what the host needs to decode boxes."""
    model = tracing.convert(network, calibration, preprocessing=preprocessing, classes=classes)
    return with_host(model, network)


def with_host(model: Model, network: Detector) -> Model:
    try:
        return model.replace(detector=network.host.record())
    except ValueError as error:
        raise BitmillError(
            "the detector does not match its model. Give it as many class names as it was built "
            "with, images of its own shape, and a preprocessing without a crop."
        ) from error


def _cells(size: Size, stride: int) -> Size:
    return -(-size[0] // stride), -(-size[1] // stride)


def _features(channels: int) -> nn.Module:
    """Return what an 8-bit layer reads of a shortcut's running sum."""
    return nn.Sequential(OrderedDict(norm=nn.BatchNorm2d(channels), activation=nn.ReLU()))


def _residual(
    method: Method, channels: int, kernel: int, stride: int = 1, shortcut: nn.Module | None = None
) -> nn.Module:
    branch = resnet.unit(method, channels, channels, stride, kernel)
    nn.init.constant_(branch.get_parameter("norm.weight"), 0.1)
    return Residual(branch, shortcut or nn.Identity())


def _dilate(stage: nn.Module) -> None:
    """Remove a stage's stride, and let its later filters see the same places as before."""
    strided, *later = (
        m for m in stage.modules() if isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3)
    )
    strided.stride = (1, 1)
    for layer in later:
        layer.dilation = layer.padding = (2, 2)
    stage.set_submodule("0.shortcut.pool", nn.Identity())
