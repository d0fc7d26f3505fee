"""However images are stored, the audits see the same pixels and classes."""

import numpy as np
import pytest
from PIL import Image

from support.scenes import scenes, stored
from tabir_audit.images import read_alike
from tabir_core.errors import InputError

X, Y = scenes(0, 12).values()


@pytest.mark.parametrize("channels", [1, 3])
def test_every_format_gives_the_same_pixels(tmp_path, channels):
    x = scenes(0, 12, channels)["x"]
    forms = [x, x / 255, np.float16(x / 255), x / 127.5 - 1, x + 0.3, x.astype(">i4"), x.transpose(0, 2, 3, 1)]
    forms += [x[:, 0], x.repeat(3, 1)] if channels == 1 else []
    paths = [stored(tmp_path / "folder", x), *(stored(tmp_path / f"{at}.npz", form) for at, form in enumerate(forms))]

    assert all(np.array_equal(images.values, x) and images.labels is None for images in read_alike(paths, []))


@pytest.mark.parametrize(
    ("names", "expected"), [(["bed 9", "Bed 10"], ["bed 9", "bed 10"]), (["00", "01"], ["0", "1"])]
)
def test_numbered_classes_meet_named_folders(tmp_path, names, expected):
    paths = [stored(tmp_path / "a.npz", X, Y), stored(tmp_path / "b", X, np.array(names)[Y])]
    array, folder = read_alike(paths, [])

    assert array.labels.tolist() == [expected[y] for y in Y]
    assert dict(zip(array.keys, array.labels, strict=True)) == dict(zip(folder.keys, folder.labels, strict=True))


def test_folders_are_scaled_only_when_asked(tmp_path):
    paths, notes = [stored(tmp_path / "a.npz", X), stored(tmp_path / "b", X.repeat(2, 2).repeat(2, 3))], []

    assert np.abs(read_alike(paths, notes, scale_folders=True)[1].values - X.astype(int)).mean() < 3
    assert "were scaled" in notes[0]
    Image.new("L", (9, 8)).save(tmp_path / "b/odd.png")
    with pytest.raises(InputError, match=r"odd\.png is 9 by 8 pixels"):
        read_alike(paths, [])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[..., :12], "grey images of 12 by 16 pixels, but"),
        (scenes(0, 12, 3)["x"], "colour images of 16 by 16 pixels, but"),
        (X[..., :4], "at least 8 pixels a side"),
        (X.reshape(12, -1), "Store images as"),
        (X[:0], "Store images as"),
        ((X - X.mean()) / X.std(), "Store pixels as uint8"),
        (X * np.nan, "NaN"),
        (X.astype(object), "cannot be read"),
    ],
)
def test_bad_images_are_named(tmp_path, x, message):
    with pytest.raises(InputError, match=message):
        read_alike([stored(tmp_path / "a.npz", X), stored(tmp_path / "b.npz", x)], [])
