"""Train small detectors: both on generated shapes, and SSD on a few photos that it then refits.

python bench/detection/learn.py FOLDER [--voc VOC_FOLDER]
"""

import argparse
import shutil
from pathlib import Path

from bitmill.detection import shapes
from bitmill.train import fit

PHOTOS = 32


def learn_shapes(folder):
    data = folder / "shapes"
    if not data.exists():
        shapes.write(data)
    for name, epochs in ("ssd300", 20), ("faster-rcnn", 10):
        options = {"backbone": "resnet20", "size": (48, 48), "epochs": epochs}
        print(fit(name, data, folder / name, resume=True, progress=False, **options))


def refit_photos(folder, voc):
    """Test on copies of the training photos. That checks the loop, and says nothing of accuracy."""
    data = folder / "photos"
    for kind in "Annotations", "JPEGImages":
        (data / kind).mkdir(parents=True, exist_ok=True)
        for path in sorted((voc / kind).iterdir())[:PHOTOS]:
            for part in "train", "test":
                shutil.copyfile(path, data / kind / f"{part}-{path.name}")
    (data / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    tests = sorted(path.stem for path in (data / "Annotations").glob("test-*"))
    (data / "ImageSets/Main/test.txt").write_text("\n".join(tests))
    options = {"backbone": "resnet20", "size": (64, 64)}
    recipe = {"epochs": 150, "shift": 0, "zoom": 0, "mirror": False}
    run = folder / "refit"
    print(fit("ssd300", data, run, recipe=recipe, resume=True, progress=False, **options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs, which resume")
    parser.add_argument("--voc", type=Path, help="refit its first photos instead")
    arguments = parser.parse_args()
    if arguments.voc:
        refit_photos(arguments.folder, arguments.voc)
    else:
        learn_shapes(arguments.folder)
