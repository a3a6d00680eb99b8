"""Files as people send them become the pixels that a viewer shows, or a clear refusal."""

import struct
import zlib

import numpy as np
import pytest
from pictures import as_file, draw
from PIL import ExifTags, Image, PngImagePlugin

from text_gen.vision.decoding import decode
from text_gen.vision.messages import BadImage

PICTURE = draw(64, 48)
PIXELS, GREY = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))
FINE = {"quality": 100, "subsampling": 0}


def pixels_of(data, most=10_000):
    image = decode(data, most)
    assert image.mode == "RGB"
    return np.asarray(image)


def assert_shows(data, expected, tolerance=0):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    np.testing.assert_allclose(pixels_of(data).astype(int), expected, atol=tolerance)


def refusal_of(data, most=10_000):
    with pytest.raises(BadImage) as caught:
        decode(data, most)
    return str(caught.value)


def claiming(width, height):
    """A PNG whose header gives another size than its pixels have."""
    data = as_file(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("mode", "kind", "options", "tolerance"),
    [
        ("RGB", "PNG", {}, 0),
        ("RGB", "JPEG", FINE | {"progressive": True}, 4),
        ("CMYK", "JPEG", FINE, 4),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "GIF", {}, 0),
        ("L", "JPEG", FINE, 2),
        ("L", "PNG", {}, 0),
    ],
)
def test_each_format_and_kind_of_colour(mode, kind, options, tolerance):
    assert_shows(as_file(PICTURE.convert(mode), kind, **options), GREY if mode == "L" else PIXELS, tolerance)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    # By orientation, how a camera stores the upright picture.
    stored = {2: PIXELS[:, ::-1], 3: np.rot90(PIXELS, 2), 6: np.rot90(PIXELS), 8: np.rot90(PIXELS, -1)}
    for orientation, pixels in stored.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        assert_shows(as_file(Image.fromarray(pixels), kind, exif=exif, lossless=True, **FINE), PIXELS, 4)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_data_does_not_lose_the_photo(exif):
    assert_shows(as_file(PICTURE, "JPEG", exif=exif, **FINE), PIXELS, 4)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_white_shows_through_what_is_transparent(kind):
    alpha = np.broadcast_to(np.linspace(0, 255, 64).astype(np.uint8), (48, 64))
    share = alpha[..., None] / 255
    data = as_file(Image.fromarray(np.dstack([PIXELS, alpha])), kind, lossless=True)
    assert_shows(data, PIXELS * share + 255 * (1 - share), 1)
    data = as_file(Image.fromarray(np.dstack([GREY, alpha])), kind, lossless=True)
    assert_shows(data, (GREY[..., None] * share + 255 * (1 - share))[..., 0], 1)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_may_have_a_transparent_colour(kind):
    indexed = PICTURE.quantize()
    hidden = np.asarray(indexed) == indexed.getpixel((0, 0))
    assert_shows(
        as_file(indexed, kind, transparency=indexed.getpixel((0, 0))), np.where(hidden[..., None], 255, PIXELS)
    )


def test_16_bits_are_scaled_and_not_clipped():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert_shows(as_file(deep), GREY)
    assert_shows(as_file(deep, transparency=deep.getpixel((0, 0))), np.where(GREY[0, 0] == GREY, 255, GREY))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    """Phones save MPO files under the name of JPEG."""
    assert_shows(
        as_file(PICTURE, kind, save_all=True, append_images=[draw(64, 48, 1)], lossless=True, **FINE), PIXELS, 4
    )


def test_a_png_may_have_megabytes_of_metadata():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<ancestor/>" * 300_000, zip=True)
    assert_shows(as_file(PICTURE, pnginfo=metadata), PIXELS)


def test_a_jpeg_with_a_great_many_scans_or_exif_segments_is_refused():
    data = as_file(PICTURE, "JPEG", progressive=True)
    for segment in (data[data.rindex(b"\xff\xda") : -2], b"\xff\xe1\0\x0aExif\0\0II"):
        assert "with over 100 scans and EXIF segments" in refusal_of(data[:-2] + segment * 100 + data[-2:])


def test_the_limits_are_checked_from_the_header():
    assert pixels_of(as_file(PICTURE), 64 * 48).shape == (48, 64, 3)
    assert refusal_of(claiming(9000, 8000), 64_000_000) == (
        "it has 9000 x 8000 pixels, and --max-image-pixels is 64,000,000. Scale it down."
    )
    assert "--max-image-pixels is 10,000" in refusal_of(claiming(2**31 - 1, 2**31 - 1))
    assert "one side may be at most 200 times the other" in refusal_of(claiming(2, 401))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = as_file(PICTURE, kind)
    for length in (16, len(data) // 2, len(data) * 4 // 5):
        assert f"it is a {kind} file that is damaged or cut short" in refusal_of(data[:length])


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html>", "text, such as SVG or a web page"),
        (b"\0\0\0\x18ftypheic", "a HEIC file"),
        (as_file(PICTURE, "TIFF"), "a TIFF file"),
        (as_file(PICTURE, "EPS"), "in no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_not_opened(data, kind):
    assert refusal_of(data) == f"it is {kind}. Send a JPEG, PNG, WebP or GIF file."
