"""From a file, as people send them, to upright RGB pixels."""

import io
import re
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from text_gen.vision.messages import BadImage

# Pillow has dozens of decoders, and some run other programs. Only these see a client's bytes.
_SIGNATURES = {"JPEG": rb"\xff\xd8\xff", "PNG": rb"\x89PNG", "WEBP": rb"RIFF....WEBP", "GIF": rb"GIF8"}
_OTHERS = {
    "a HEIC file": rb"....ftyp(hei|mif)",
    "an AVIF file": rb"....ftypavi",
    "a TIFF file": rb"II\*\0|MM\0\*",
    "a BMP file": rb"BM",
    "a PDF file": rb"%PDF",
    "text, such as SVG or a web page": rb"(\xef\xbb\xbf)?\s*[<{]",
    "empty": rb"\Z",
}
# Qwen's processor takes no more, and the others would scale the short side to nothing.
MOST_ASPECT_RATIO = 200
# Though it may have only a few bytes, a JPEG's scan takes a pass over all pixels, and an EXIF segment a copy of all the
# earlier ones. A progressive photo has about a dozen.
MOST_SEGMENTS = 100
_SLOW_SEGMENT = re.compile(rb"\xff(?:\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)|\xe1..Exif\0\0)", re.DOTALL)
# Editors write megabytes of metadata into one chunk. The limit on all of a file's text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def decode(data: bytes, most_pixels: int) -> Image.Image:
    """The first frame, with white behind whatever is transparent. Its size is checked from the header."""
    if re.match(_SIGNATURES["JPEG"], data) and any(islice(_SLOW_SEGMENT.finditer(data), MOST_SEGMENTS, None)):
        raise BadImage(f"it is a JPEG file with over {MOST_SEGMENTS} scans and EXIF segments. Save it again.")
    try:
        image = Image.open(io.BytesIO(data), formats=list(_SIGNATURES))
        _check_size(*image.size, most_pixels)
        image.load()
        # Viewers show a photo whose EXIF data is damaged, too.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels", most_pixels) from None
    except Exception as error:
        raise _unreadable(data, error) from None


def _check_size(width: int, height: int, most_pixels: int) -> None:
    if width * height > most_pixels:
        raise _too_large(f"it has {width} x {height} pixels", most_pixels)
    if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
        why = f"it has {width} x {height} pixels, and one side may be at most {MOST_ASPECT_RATIO} times the other"
        raise BadImage(f"{why}. Crop it, or send it in pieces.")


def _too_large(size: str, most_pixels: int) -> BadImage:
    return BadImage(f"{size}, and --max-image-pixels is {most_pixels:,}. Scale it down.")


def _unreadable(data: bytes, error: Exception) -> BadImage:
    def kind_among(signatures: dict[str, bytes]) -> str | None:
        return next((kind for kind, start in signatures.items() if re.match(start, data[:64], re.DOTALL)), None)

    if kind := kind_among(_SIGNATURES):
        detail = "" if isinstance(error, UnidentifiedImageError) else f" ({str(error)[:100]})"
        return BadImage(f"it is a {kind} file that is damaged or cut short{detail}. Send it whole, or save it again.")
    return BadImage(f"it is {kind_among(_OTHERS) or 'in no known format'}. Send a JPEG, PNG, WebP or GIF file.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which leaves nearly all of it white.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if (transparent := image.info.get("transparency")) is not None:
            grey[levels == transparent] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        front, image = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    return image if image.mode == "RGB" else image.convert("RGB")
