"""Score one detector's boxes with bitmill and with OpenMMLab's evaluator (in the `bench` extra).

python bench/detection/peer_map.py MODEL VOC_FOLDER

mmeval is given the annotations as torchvision parses them, in VOC's own coordinates.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from mmeval import VOCMeanAP
from torchvision.datasets import VOCDetection

import bitmill
from bitmill import cpu, detection, prediction


def truth(path, classes):
    objects = VOCDetection.parse_voc_xml(ElementTree.parse(path).getroot())["annotation"]["object"]
    sides = ("xmin", "ymin", "xmax", "ymax")
    boxes = np.array([[float(item["bndbox"][side]) for side in sides] for item in objects])
    labels = np.array([classes.setdefault(item["name"], len(classes)) for item in objects])
    hard = np.array([item["difficult"] == "1" for item in objects])
    return {
        "bboxes": boxes[~hard],
        "labels": labels[~hard],
        "bboxes_ignore": boxes[hard],
        "labels_ignore": labels[hard],
    }


def found(engine, photo):
    boxes = prediction.predict(engine, photo, min_score=0.01).predictions
    return {
        "bboxes": np.array([box.box for box in boxes]).reshape(-1, 4) + np.array([1, 1, 0, 0]),
        "labels": np.array([box.index for box in boxes]),
        "scores": np.array([box.score for box in boxes]),
    }


def main(model_path, folder):
    model = bitmill.load(model_path)
    classes = {name: number for number, name in enumerate(model.classes)}
    paths = sorted(Path(folder, "Annotations").glob("*.xml"))
    truths = [truth(path, classes) for path in paths]
    with cpu.Engine(model, threads=1) as engine:
        ours = detection.evaluate(engine, folder, split=None)
        boxes = [found(engine, Path(folder, "JPEGImages", f"{path.stem}.jpg")) for path in paths]
    metric = VOCMeanAP(
        num_classes=len(classes),
        eval_mode="11points",
        use_legacy_coordinate=True,
        classwise=True,
        nproc=1,
    )
    theirs = metric(boxes, truths)
    print(f"{len(paths)} images, {sum(len(t['labels_ignore']) for t in truths)} difficult objects")
    for name, value in ours.average_precision.items():
        peer = theirs["classwise_result"][classes[name]]
        print(f"{name:12} {value:.6f} {peer['ap'].item():.6f} of {peer['num_gts'].item()} objects")
    print(f"{'mAP':12} {ours.map:.6f} {theirs['mAP']:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
