"""Name a photograph with a pretrained ResNet-18 from the Hugging Face hub, as an integer model.

python examples/name_a_photo.py PHOTO [--simulate]

It needs `pip install timm`. The simulator takes minutes on a network of this size.
"""

import argparse

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import bitmill
import bitmill_sim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo")
parser.add_argument("--simulate", action="store_true", help="run it on the accelerator too")
options = parser.parse_args()

net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
config = timm.data.resolve_model_data_config(net)
transform = timm.data.create_transform(**config)

# Two photographs that come with scikit-learn set the ranges. A few hundred of yours do better.
samples = [transform(Image.fromarray(pixels)) for pixels in load_sample_images().images]
model, _ = bitmill.tracing.convert_with_report(
    net,
    torch.stack(samples),
    preprocessing=bitmill.Preprocessing(
        mean=config["mean"], std=config["std"], crop=config["crop_pct"]
    ),
    classes=[names.split(",")[0] for names in timm.data.ImageNetInfo().label_descriptions()],
)

photo = Image.open(options.photo)
with torch.no_grad():
    print("torch:    ", model.classes[net(transform(photo.convert("RGB"))[None]).argmax()])
with bitmill.cpu.Engine(model) as engine:
    print("cpu:      ", model.classes[engine(photo).argmax()])
if options.simulate:
    with bitmill_sim.Engine(model) as engine:
        print("simulator:", model.classes[engine(photo).argmax()])
