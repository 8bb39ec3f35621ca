import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gevit import Group
from gevit.data import Request, load_data
from gevit.data.decoding import read_image
from gevit.data.transforms import as_floats, to_shape
from tests.gevit.datasets import write_classes
from tests.gevit.test_data import assert_same, fingerprints, parts, sizes

imagecodecs, tifffile = pytest.importorskip("imagecodecs"), pytest.importorskip("tifffile")
PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)


def read(path):
    return as_floats(read_image(path)).permute(1, 2, 0).numpy()


def test_each_kind_of_file_gives_its_pixels(tmp_path):
    colour, grey = Image.fromarray(PIXELS), PIXELS[..., :1]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    colour.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    colour.convert("RGBA").save(tmp_path / "opaque.PNG")
    colour.quantize(method=Image.Quantize.MEDIANCUT).save(tmp_path / "palette.gif")
    for name in "turned.png", "opaque.PNG", "palette.gif":
        assert np.allclose(read(tmp_path / name), PIXELS / 255), name

    Image.fromarray(grey[..., 0]).save(tmp_path / "grey.bmp")
    Image.fromarray(grey[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.tif")
    Image.fromarray(grey[..., 0].astype(np.float32) / 255).save(tmp_path / "floats.tif")
    for name in "grey.bmp", "deep.tif", "floats.tif":
        assert np.allclose(read(tmp_path / name), grey / 255), name

    Image.new("LA", (2, 2), (9, 0)).save(tmp_path / "clear.png")
    assert (read(tmp_path / "clear.png") == 1).all()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {}),
        ("u2", {"planarconfig": "separate"}),
        ("u2", {"planarconfig": "separate", "compression": "lzw"}),
        ("i2", {"byteorder": ">", "compression": "zlib"}),
        ("f4", {"byteorder": ">", "compression": "lzw"}),
        ("f8", {}),
    ],
)
def test_deep_tiffs_keep_every_bit(tmp_path, dtype, options):
    deep = PIXELS.astype(dtype) * 13
    samples = deep.transpose(2, 0, 1) if "planarconfig" in options else deep
    tifffile.imwrite(tmp_path / "deep.tif", samples, photometric="rgb", **options)
    assert np.allclose(read(tmp_path / "deep.tif"), deep / {"u2": 65535, "i2": 32767}.get(dtype, 1))


def test_deep_files_with_alpha_or_odd_channels(tmp_path):
    deep = np.dstack([PIXELS.astype(np.uint16) * 13, np.full((6, 9), 65535, np.uint16)])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite(tmp_path / "a.tif", deep, photometric="rgb", extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "white.tif", 65535 - deep[..., 0], photometric="miniswhite")
    for name, channels in ("a.png", 3), ("a.tif", 3), ("white.tif", 1):
        assert np.allclose(read(tmp_path / name), deep[..., :channels] / 65535, atol=1e-7), name
    tifffile.imwrite(tmp_path / "bands.tif", deep, photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(ValueError, match="4 channels are neither grey nor RGB"):
        read(tmp_path / "bands.tif")


def test_premultiplied_white_stays_white_at_any_depth(tmp_path):
    for half in np.uint8(128), np.uint16(32768):
        samples = np.full((2, 2, 4), half)
        tifffile.imwrite(
            tmp_path / "a.tif", samples, photometric="rgb", extrasamples=["assocalpha"]
        )
        assert np.allclose(read(tmp_path / "a.tif"), 1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiffs_of_any_depth_are_turned_as_their_tag_says(tmp_path, orientation):
    grey, tags = PIXELS[..., 0], [(274, "H", 1, orientation)]
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(grey).save(tmp_path / "a.png", exif=exif)
    for samples in grey, grey.astype(np.uint16) * 257:
        tifffile.imwrite(tmp_path / "a.tif", samples, extratags=tags)
        assert np.allclose(read(tmp_path / "a.tif"), read(tmp_path / "a.png"))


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
    for name, target in {"small/all": ".", "small/up": "..", "small/copy.png": "0-0.png"}.items():
        (messy / name).symlink_to(target)
    assert_same(load_data(messy.parent), clean)
    assert "(not reading empty)" in load_data(messy).name

    Image.fromarray(PIXELS).save(messy / "small" / "other.JPG")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16)).save(messy / "large" / "deep.TIFF")
    mixed = load_data(messy)
    assert sum(sizes(mixed)) == 42
    assert mixed.train.images.shape[1:] == (3, 12, 12)
    assert mixed.train.images.max() == 1


def test_split_folders_are_kept(tmp_path, monkeypatch):
    for seed, name in enumerate(["Training_set", "val", "seg_TEST/seg_test"]):
        write_classes(tmp_path / name, 20 - 4 * seed, seed=seed)
    data = load_data(tmp_path)
    assert sizes(data) == [20, 16, 12]
    monkeypatch.setattr("gevit.data.folders.PRELOADED_BYTES", 0)
    assert_same(load_data(tmp_path), data)
    write_classes(tmp_path / "val", classes=("small", "huge"))
    with pytest.raises(ValueError, match=r"the class 'huge' is in .*val, but not in"):
        load_data(tmp_path)


def test_a_model_is_tested_on_its_own_folders_held_out_part_and_on_all_of_another(tmp_path):
    data = load_data(write_classes(tmp_path / "own"))
    request = Request(trained_on=data.marks, for_training=False)
    (tmp_path / "own").rename(tmp_path / "moved")
    assert fingerprints(load_data(tmp_path / "moved", request).test) == fingerprints(data.test)
    (tmp_path / "moved/small/0-0.png").unlink()
    assert not fingerprints(load_data(tmp_path / "moved", request).test) & fingerprints(data.train)
    for path in (tmp_path / "moved").glob("*/*"):  # other images under the same names
        Image.fromarray(PIXELS).save(path)
    assert len(load_data(tmp_path / "moved", request).test) == 39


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
