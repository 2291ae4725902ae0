import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from bitmill import BitmillError, data
from support.classifiers import colour_folder, pixels

X, Y = pixels(30, 3, 5, 7) / np.float32(255), np.arange(30) % 3
TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))


@pytest.mark.parametrize(
    "source",
    [
        ((X, Y), (X[:6], Y[:6].tolist())),
        (TENSORS.tensors, TENSORS[:6]),
        {"x_train": X, "y_train": Y, "x_test": X[:6], "y_test": Y[:6]},
        (TENSORS, Subset(TENSORS, range(6))),
        (DataLoader(TENSORS, 4, shuffle=True), Subset(TENSORS, range(6))),
    ],
)
def test_objects_give_what_an_npz_gives(source):
    found = data.load(source)
    assert (found.classes, found.train.source_shape) == (("0", "1", "2"), (3, 5, 7))
    np.testing.assert_array_equal(found.train.read(), X.transpose(0, 2, 3, 1), strict=True)
    np.testing.assert_array_equal(found.test.labels, Y[:6], strict=True)


@pytest.mark.parametrize("source", [(X, Y), TENSORS])
def test_one_object_gives_both_splits(source):
    found = data.load(source)
    assert found.held_out and len(found.train) + len(found.test) == 30 and not found.train.streams


def test_an_image_folder_is_read_as_its_folder_is(tmp_path):
    from torchvision.datasets import ImageFolder

    ours, theirs = data.load(colour_folder(tmp_path, each=9)), data.load(ImageFolder(tmp_path))
    assert theirs.classes == ours.classes
    np.testing.assert_array_equal(theirs.test.read(), ours.test.read(), strict=True)
    turned = data.load(ImageFolder(tmp_path, target_transform=lambda label: 2 - label))
    assert turned.classes == ("0", "1", "2")
    np.testing.assert_array_equal(turned.test.read().sum(axis=(1, 2)).argmax(1), turned.test.labels)


def test_image_folders_that_lack_classes_are_matched_by_name(tmp_path):
    from torchvision.datasets import ImageFolder

    parts = colour_folder(tmp_path / "a"), colour_folder(tmp_path / "b", ("red", "green"))
    found = data.load(tuple(map(ImageFolder, parts)))
    np.testing.assert_array_equal(
        found.test.read().sum(axis=(1, 2)).argmax(1), 2 - found.test.labels
    )


def test_loaders_that_share_a_data_set_keep_their_own_samples():
    samplers = SubsetRandomSampler(range(6, 30)), range(6)
    found = data.load(tuple(DataLoader(TENSORS, 4, sampler=sampler) for sampler in samplers))
    for split, x in (found.train, X[6:]), (found.test, X[:6]):
        np.testing.assert_array_equal(split.saved(slice(None)), x)


def test_random_transforms_are_drawn_anew():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return torch.randn(4), index % 2

    split = data.load(Noisy(torch.zeros(20))).train
    assert split.streams and split.digest() == split.digest()


def test_what_is_no_data_set_is_named():
    for source, cause in (
        (TensorDataset(torch.zeros(4, 2)), "is no pair"),
        (TensorDataset(torch.zeros(30, 2, 2, 2, 2), torch.tensor(Y)), "1 to 3 axes"),
        (TensorDataset(torch.full((30, 2), torch.nan), torch.tensor(Y)), "NaN"),
        (((X, Y), TENSORS), "a pair of the same kind"),
        (DataLoader(TENSORS, collate_fn=list), "collate_fn"),
        (X, r"arrays as \(x, y\)"),
    ):
        with pytest.raises(BitmillError, match=cause):
            data.load(source).train.read()
