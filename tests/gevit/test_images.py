import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gevit import Group
from gevit.data import Request, load_data
from gevit.data.images import read_image
from gevit.data.transforms import as_floats, to_shape
from tests.gevit.datasets import write_classes
from tests.gevit.test_data import assert_same, fingerprints, parts, sizes

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)


def read(path):
    return as_floats(read_image(path)).permute(1, 2, 0).numpy()


def test_each_kind_of_file_gives_its_pixels(tmp_path):
    colour, grey = Image.fromarray(PIXELS), PIXELS[..., :1]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    colour.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    colour.convert("RGBA").save(tmp_path / "opaque.PNG")
    colour.quantize().save(tmp_path / "palette.gif")
    for name in "turned.png", "opaque.PNG", "palette.gif":
        assert np.allclose(read(tmp_path / name), PIXELS / 255), name

    Image.fromarray(grey[..., 0]).save(tmp_path / "grey.bmp")
    Image.fromarray(grey[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.tif")
    Image.fromarray(grey[..., 0].astype(np.float32) / 255).save(tmp_path / "floats.tif")
    for name in "grey.bmp", "deep.tif", "floats.tif":
        assert np.allclose(read(tmp_path / name), grey / 255), name

    Image.new("LA", (2, 2), (9, 0)).save(tmp_path / "clear.png")
    assert (read(tmp_path / "clear.png") == 1).all()


def test_sixteen_bit_colour_keeps_every_bit(tmp_path):
    deep = PIXELS.astype(np.uint16) * 13

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    header = chunk(b"IHDR", struct.pack(">2I5B", 9, 6, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)

    tags = {256: 9, 257: 6, 258: 16, 259: 1, 262: 2, 273: 110, 277: 3, 279: deep.nbytes}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<2sHIH", b"II", 42, 8, len(tags)) + entries + bytes(4)
    (tmp_path / "deep.tif").write_bytes(directory + deep.astype("<u2").tobytes())
    for name in "deep.png", "deep.tif":
        assert np.allclose(read(tmp_path / name), deep / 65535), name


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20), st.sampled_from([1, 3]))
def test_resizing_commutes_with_turns_and_mirrors(height, width, side, channels):
    images, group = torch.rand(1, 3, height, width), Group("D4")
    for element in range(8):
        moved = to_shape(group.transform(images, element), channels, side)
        expected = group.transform(to_shape(images, channels, side), element)
        assert torch.allclose(moved, expected, atol=1e-5)


def test_a_messy_folder_reads_like_a_clean_one(tmp_path):
    clean = load_data(write_classes(tmp_path / "clean"))
    assert (sizes(clean), clean.classes) == ([32, 4, 4], ("large", "small"))
    assert len(set.union(*map(fingerprints, parts(clean)))) == 40

    messy = write_classes(tmp_path / "messy" / "unpacked")
    for name in (
        ".DS_Store",
        "small/._0-0.png",
        "small/Thumbs.db",
        "__MACOSX/small/a.png",
        "large/.cache/a.png",
    ):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(b"not an image")
    (messy / "empty").mkdir()
    assert_same(load_data(messy.parent), clean)

    Image.fromarray(PIXELS).save(messy / "small" / "other.JPG")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16)).save(messy / "large" / "deep.TIFF")
    mixed = load_data(messy)
    assert sum(sizes(mixed)) == 42
    assert mixed.train.images.shape[1:] == (3, 12, 12)
    assert mixed.train.images.max() == 1


def test_split_folders_are_kept(tmp_path, monkeypatch):
    for seed, name in enumerate(["Train", "val", "TEST"]):
        write_classes(tmp_path / name, 20 - 4 * seed, seed=seed)
    data = load_data(tmp_path)
    assert sizes(data) == [20, 16, 12]
    monkeypatch.setattr("gevit.data.folders.PRELOADED_PIXELS", 0)
    assert_same(load_data(tmp_path), data)
    write_classes(tmp_path / "val", classes=("small", "huge"))
    with pytest.raises(ValueError, match=r"the class 'huge' is in .*val, but not in"):
        load_data(tmp_path)


def test_a_model_is_tested_on_its_own_folders_held_out_part_and_on_all_of_another(tmp_path):
    data = load_data(write_classes(tmp_path / "own"))
    request = Request(trained_on=data.marks, for_training=False)
    (tmp_path / "own").rename(tmp_path / "moved")
    assert fingerprints(load_data(tmp_path / "moved", request).test) == fingerprints(data.test)
    assert len(load_data(write_classes(tmp_path / "other", seed=1), request).test) == 40


@pytest.mark.parametrize("damage", ["empty", "cut short", "pages"])
def test_a_bad_image_is_named(tmp_path, damage):
    path, image = write_classes(tmp_path) / "small" / "bad.tif", Image.fromarray(PIXELS)
    image.save(path, save_all=True, append_images=[image] * (damage == "pages"))
    path.write_bytes(path.read_bytes()[: {"empty": 0, "cut short": -50, "pages": None}[damage]])
    with pytest.raises(ValueError, match=r"cannot read the image .*bad\.tif"):
        load_data(tmp_path)


def test_folders_that_are_no_dataset_are_explained(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        load_data(tmp_path)
    with pytest.raises(ValueError, match="has images, but no folder for each class"):
        load_data(write_classes(tmp_path / "a") / "small")
    with pytest.raises(ValueError, match="two or more classes"):
        load_data(write_classes(tmp_path / "b", classes=("one", "one")))
    with pytest.raises(ValueError, match="too few images to split"):
        load_data(write_classes(tmp_path / "c", 4))
