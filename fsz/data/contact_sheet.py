"""One picture with a few images of each class."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsz.data.dataset import Subset
from fsz.data.thumbnails import first_images, thumbnails
from fsz.errors import InputError

_SHEET_CLASSES, _SHEET_IMAGES, _CELL, _CAPTION = 40, 10, 64, 280


def contact_sheet_of(subset: Subset) -> bytes:
    from matplotlib.font_manager import findfont

    if not subset.dataset.image_size:
        raise InputError("Precomputed features have no images for a contact sheet.")
    subset = subset.thinned(_SHEET_CLASSES, _SHEET_IMAGES)
    rows = thumbnails(subset, first_images(subset, np.arange(len(subset.classes)), _SHEET_IMAGES))
    step = _CELL + 2
    sheet = Image.new("RGB", (_CAPTION + step * _SHEET_IMAGES, step * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(findfont("DejaVu Sans"), 13)
    for row, (info, images) in enumerate(zip(subset.classes, rows, strict=True)):
        caption = f"{info.name[:36]}\n{', '.join(filter(None, (info.coarse, info.split)))[-36:]}"
        pen.text((8, row * step + 16), caption, "black", font)
        for column, image in enumerate(images[: subset.counts[row]]):
            sheet.paste(
                Image.fromarray(image).resize((_CELL, _CELL)),
                (_CAPTION + column * step, row * step),
            )
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
