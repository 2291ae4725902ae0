import gzip
import pickle
import subprocess
import sys
from urllib.error import URLError

import numpy as np
import pytest

from bitmill import BitmillError, data
from support.classifiers import colour_folder, pixels

X, Y = pixels(4, 32, 32, 3), [3, 0, 9, 1]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Every download fails before it starts."""
    from torchvision import datasets

    def download(self):
        raise URLError("no network")

    for kind in datasets.MNIST, datasets.CIFAR10, datasets.SVHN:
        monkeypatch.setattr(kind, "download", download)
    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("BITMILL_DATA", str(tmp_path))
    return tmp_path


def test_digits_are_split_by_class_and_need_no_torch():
    digits = data.load("digits")
    assert (len(digits.train), len(digits.test)) == (1438, 359)
    assert set(np.bincount(digits.test.labels)) <= {35, 36, 37}
    assert digits.test.shape == (8, 8, 1) and digits.test.read().max() == 255
    assert not {x.tobytes() for x in digits.train.read()} & {
        x.tobytes() for x in digits.test.read()
    }
    script = "import sys, bitmill; bitmill.data.load('digits').train; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_mnist_matches_the_keras_file(reference_data):
    named, saved = data.load("MNIST").test, data.load(reference_data / "mnist.npz").test
    np.testing.assert_array_equal(named.read(), saved.read(), strict=True)
    np.testing.assert_array_equal(named.labels, saved.labels, strict=True)


def idx_files():
    found = {}
    for part, count in ("train", 4), ("t10k", 2):
        for name, array in (
            ("images-idx3", X[:count, :, :, 0]),
            ("labels-idx1", np.uint8(Y[:count])),
        ):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4")
            found[f"{part}-{name}-ubyte"] = header.tobytes() + array.tobytes()
    return found


def test_fashion_mnist(root):
    (raw := root / "FashionMNIST" / "raw").mkdir(parents=True)
    for name, content in idx_files().items():
        (raw / name).write_bytes(content)
    found = data.load("fashion_mnist")
    np.testing.assert_array_equal(found.train.read(), X[..., :1])
    assert [found.classes[label] for label in found.test.labels] == ["Dress", "T-shirt/top"]


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar(root, monkeypatch, name):
    from torchvision import datasets

    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    kind = getattr(datasets, name)
    folder = root / kind.base_folder
    folder.mkdir()
    batch = {"data": X.transpose(0, 3, 1, 2).reshape(4, -1), "labels": Y}
    (folder / kind.test_list[0][0]).write_bytes(pickle.dumps(batch))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: [*"abcdefghij"]}))
    found = data.load(name)
    np.testing.assert_array_equal(found.test.read(), X)
    assert [found.classes[label] for label in found.test.labels] == [*"dajb"]


def test_svhn(root, monkeypatch):
    from scipy.io import savemat
    from torchvision import datasets

    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda *_: True)
    savemat(root / "test_32x32.mat", {"X": X.transpose(1, 2, 3, 0), "y": [[3], [10], [9], [1]]})
    found = data.load("svhn")
    np.testing.assert_array_equal(found.test.read(), X)
    assert found.test.labels.tolist() == Y and not found.mirror


def test_imagenet(root):
    import torch

    with pytest.raises(BitmillError, match="ILSVRC2012_img_val"):
        data.load("imagenet")
    names = {"n01": ("tench", "Tinca tinca"), "n02": ("goldfish",), "n03": ("shark",)}
    colour_folder(root / "imagenet" / "val", names, each=1)
    torch.save((names, []), root / "imagenet" / "meta.bin")
    found = data.load("imagenet")
    assert (found.classes, found.crop) == (("tench", "goldfish", "shark"), 0.875)
    assert found.test.shape == (224, 224, 3)
    np.testing.assert_array_equal(found.test.read().sum(axis=(1, 2)).argmax(1), found.test.labels)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar-10", "cifar100", "svhn"])
def test_a_failed_download_says_what_to_do(root, name):
    with pytest.raises(BitmillError, match=r"download failed.*no network.*BITMILL_DATA"):
        data.load(name).test.read()


def test_an_unknown_name_lists_the_known():
    with pytest.raises(BitmillError, match="digits, mnist"):
        data.load("minst")


def test_an_interrupted_unpacking_is_done_again(root, monkeypatch):
    from torchvision import datasets

    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for name, content in idx_files().items():
        (raw / f"{name}.gz").write_bytes(gzip.compress(content))
        (raw / name).write_bytes(content[:-100] if "t10k-images" in name else content)

    def unpack(self):
        for archive in () if self._check_exists() else raw.glob("*.gz"):
            datasets.utils.extract_archive(str(archive))

    monkeypatch.setattr(datasets.MNIST, "download", unpack)
    np.testing.assert_array_equal(data.load("mnist").test.read(), X[:2, :, :, :1])
