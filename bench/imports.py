"""How well pretrained networks import, as float ONNX files and from ONNX Runtime's quantizer.

    python bench/imports.py DATA [--networks timm/resnet18.a1_in1k ...]

It calibrates on DATA/photos, and compares with each file's own run on DATA/voc_sample's images.
"""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from few_samples import photographs
from onnxruntime import quantization

import bitmill

NETWORKS = ["timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k", "timm/efficientnet_b0.ra_in1k"]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, batch):
        self.rest = iter(batch)

    def get_next(self):
        return next(({"x": sample[None]} for sample in self.rest), None)


def timed(run, batch):
    """The outputs, one sample at a time, and the median milliseconds of CPU that one took."""
    outputs, seconds = [], []
    for sample in batch:
        start = time.process_time()
        outputs.append(run(sample[None]))
        seconds.append(time.process_time() - start)
    return np.concatenate(outputs), 1000 * np.median(seconds)


def in_onnxruntime(path, batch):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return timed(lambda x: session.run(None, {"x": x})[0], batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    print("| network | file | import, s | agreement with float | ONNX Runtime's | ms | its ms |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in options.networks:
        network = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        photos = photographs((options.data / "photos").iterdir(), transform)
        others = photographs((options.data / "voc_sample").rglob("*.jpg"), transform).numpy()
        with tempfile.TemporaryDirectory() as folder:
            plain, qdq = Path(folder, "float.onnx"), Path(folder, "QDQ.onnx")
            torch.onnx.export(network, (photos[:1],), plain, input_names=["x"], dynamo=False)
            quantization.quantize_static(plain, qdq, Samples(photos.numpy()), per_channel=True)
            runs = {path: in_onnxruntime(path, others) for path in (plain, qdq)}
            for path, (theirs, their_ms) in runs.items():
                start = time.process_time()
                model = bitmill.qonnx.load(path, calibration=photos)
                seconds = time.process_time() - start
                with bitmill.cpu.Engine(model, threads=1) as engine:
                    ours, ms = timed(engine, others)
                shares = ((y.argmax(1) == runs[plain][0].argmax(1)).mean() for y in (ours, theirs))
                agreements = " | ".join(f"{share:.0%}" for share in shares)
                print(
                    f"| `{name}` | {path.stem} | {seconds:.0f} | {agreements} | {ms:.1f} | "
                    f"{their_ms:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
