"""Images as callers have them, as the parts of a message."""

import base64
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class PillowImage(Protocol):
    @property
    def mode(self) -> str: ...

    def getexif(self) -> Any: ...

    def convert(self, mode: str, /) -> Any: ...

    def save(self, file: Any, /, *arguments: Any, **options: Any) -> None: ...


# A string is a URL if it starts as one, and otherwise a path.
Image = str | os.PathLike[str] | bytes | PillowImage
Images = Image | Iterable[Image]

_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
# By the bytes that a file starts with.
_TYPES = {b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp", b"\x89PNG": "png"}


def image_parts(images: Images) -> list[dict[str, Any]]:
    listed = [images] if isinstance(images, str | os.PathLike | bytes | PillowImage) else images
    return [{"type": "image_url", "image_url": {"url": _url(image)}} for image in listed]


def _url(image: Image) -> str:
    if isinstance(image, str) and image.lower().startswith(("data:", "http://", "https://")):
        return image
    content = _content(image)
    # The server goes by the content, and says what is wrong with one that is no image.
    kind = next((kind for start, kind in _TYPES.items() if content.startswith(start)), "png")
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _content(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().read_bytes()
    if not isinstance(image, PillowImage):
        raise TypeError(f"An image must be a path, a URL, bytes or a Pillow image, and not a {type(image).__name__}")
    # PNG loses nothing, and the EXIF data says which way is up.
    file = io.BytesIO()
    (image if image.mode in _MODES_OF_PNG else image.convert("RGB")).save(file, "PNG", exif=image.getexif())
    return file.getvalue()
