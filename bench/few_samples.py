"""How well a pretrained float network converts from a few photographs.

    python bench/few_samples.py DATA [--network timm/resnet18.a1_in1k] [--counts 4 31]

It calibrates on DATA/photos, and compares top-1 with the float network on DATA/voc_sample's images.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import bitmill


def photographs(paths, transform):
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in sorted(paths)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--network", default="timm/resnet18.a1_in1k")
    parser.add_argument("--counts", type=int, nargs="+", default=[4, 31])
    parser.add_argument("--sets", type=int, default=3, help="calibration sets of each size")
    options = parser.parse_args()
    network = timm.create_model(f"hf_hub:{options.network}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(
        **config | {"crop_pct": 0.875, "interpolation": "bilinear"}
    )
    photos = photographs((options.data / "photos").iterdir(), transform)
    others = photographs((options.data / "voc_sample").rglob("*.jpg"), transform)
    with torch.no_grad():
        wanted = torch.cat([network(batch) for batch in others.split(8)]).numpy()
    print("| photos | agreement | RMS error | reported error | seconds |\n|---|---|---|---|---|")
    for count in options.counts:
        for calibration in photos.split(count)[: min(options.sets, len(photos) // count)]:
            start = time.process_time()
            model, report = bitmill.tracing.convert_with_report(network, calibration)
            seconds = time.process_time() - start
            with bitmill.cpu.Engine(model) as engine:
                got = engine(others.numpy())
            agreement = (got.argmax(1) == wanted.argmax(1)).mean()
            error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
            print(
                f"| {count} | {agreement:.0%} | {error:.2%} | {report.error:.2%} | {seconds:.1f} |"
            )


if __name__ == "__main__":
    main()
