"""Train a small U-Net to find discs among squares, and draw its integer model's masks.

python examples/unet_mask.py [MASKS.png]
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.utils import save_image

import bitmill

SIZE, STEPS = 32, 250


def scenes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images that each have a square and a disc, and the masks of the discs."""
    places = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    disc, square = places - torch.randint(5, SIZE - 5, (2, count, 2, 1, 1))
    masks = disc.float().norm(dim=1, keepdim=True) < 5
    shapes = masks | (square.abs().amax(dim=1, keepdim=True) < 5)
    return (shapes * 150 + torch.randint(100, shapes.shape)) / 255, masks.float()


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.bottom = block(1, 8), block(8, 16), block(16, 16)
        self.up2, self.up1, self.last = block(32, 8), block(16, 8), nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.down1(images)
        coarse = self.down2(functional.max_pool2d(fine, 2))
        x = self.bottom(functional.max_pool2d(coarse, 2))
        x = self.up2(torch.cat([coarse, functional.interpolate(x, scale_factor=2)], 1))
        x = self.up1(torch.cat([fine, functional.interpolate(x, scale_factor=2)], 1))
        return self.last(x).sigmoid()


torch.manual_seed(0)
net = UNet()
optimizer = torch.optim.Adam(net.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.04, total_steps=STEPS)
for _ in range(STEPS):
    images, masks = scenes(8)
    optimizer.zero_grad()
    functional.binary_cross_entropy(net(images), masks).backward()
    optimizer.step()
    schedule.step()

model = bitmill.convert(net, scenes(128)[0], preprocessing=bitmill.Preprocessing())
images, masks = scenes(8)
with bitmill.cpu.Engine(model) as engine:
    found = torch.from_numpy(engine(images)) > 0.5
overlap = float((found & masks.bool()).sum() / (found | masks.bool()).sum())

path = sys.argv[1] if len(sys.argv) > 1 else "masks.png"
save_image(torch.cat([images, found]), path, nrow=len(images), pad_value=0.5)
print(f"Intersection over union: {overlap:.1%}. Wrote {path}: the images, above their masks.")
