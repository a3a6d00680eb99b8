"""Pictures that are drawn here, and their files."""

import base64
import io
import random

from PIL import Image, ImageDraw


def draw(width, height, seed=0):
    """Shapes of many colours, so that any turn, flip or shift changes it."""
    chance = random.Random(seed)
    picture = Image.new("RGB", (width, height), tuple(chance.randbytes(3)))
    pen = ImageDraw.Draw(picture)
    for shape in [pen.ellipse, pen.rectangle] * 6:
        (left, right), (top, bottom) = (sorted(chance.choices(range(side), k=2)) for side in (width, height))
        shape((left, top, right, bottom), tuple(chance.randbytes(3)))
    return picture


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_url(picture):
    """Takes a picture or a file."""
    data = picture if isinstance(picture, bytes) else as_file(picture)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
