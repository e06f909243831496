"""The default dataset: characters rendered from the DejaVu and STIX fonts that matplotlib ships."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

import fsz

_FONTS = ("DejaVuS*[fso].ttf", "DejaVuS*-*.ttf", "STIXGeneral*.ttf")
_SIDE, _INK = 56, 40
_IMAGES_PER_CLASS = 30
_LEAST_FONTS = 2
_LEAST_IN_BLOCK, _MOST_IN_BLOCK = 10, 60
_LOOK_ALIKE = 0.95
_SPLIT_CYCLE = ("train", "test", "train", "val", "train", "train", "test", "train")


class Glyphs(fsz.Source):
    """A fine class is a character, and a coarse class its Unicode block."""

    origin = "glyphs"
    public = True
    image_size, channels = 28, 1
    augmentation = fsz.CHARACTERS
    note = (
        "glyphs is the built-in rendered set. For the paper's benchmark, pass "
        "--dataset mcfs-omniglot."
    )

    def files(self) -> list[Path]:
        spec = find_spec("matplotlib")
        assert spec and spec.origin
        folder = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf"
        return sorted({path for pattern in _FONTS for path in folder.glob(pattern)})

    def samples(self) -> Iterator[fsz.Sample]:
        for block, characters in distinct_characters(self.files()).items():
            for place, (code, faces) in enumerate(characters.items()):
                label = f"U+{code:04X} {unicodedata.name(chr(code)).lower()}"
                split = _SPLIT_CYCLE[place % len(_SPLIT_CYCLE)]
                for number, image in enumerate(_distorted(faces, code)):
                    yield fsz.Sample(image, label, f"{label} {number}", block, split)


def distinct_characters(files: list[Path]) -> dict[str, dict[int, Tensor]]:
    """By block, each character's renderings `[fonts, 1, side, side]`. None resembles another."""
    from fontTools.ttLib import TTFont
    from fontTools.unicodedata import block

    fonts = defaultdict(list)
    for path in files:
        font = ImageFont.truetype(path, _INK, layout_engine=ImageFont.Layout.BASIC)
        with TTFont(path, lazy=True) as tables:
            for code in tables.getBestCmap():
                fonts[code].append(font)
    blocks = defaultdict(list)
    for code in sorted(fonts, key=lambda code: code * 2654435761 % 2**32):  # a fixed shuffle
        character = chr(code)
        # A character that decomposes is another one with an accent, or in another style.
        original = unicodedata.category(character)[0] in "LNS" and not unicodedata.decomposition(
            character
        )
        if original and len(fonts[code]) >= _LEAST_FONTS:
            blocks[block(character)].append(code)

    chosen: dict[str, dict[int, Tensor]] = {}
    outlines, used = torch.zeros(sum(map(len, fonts.values())), (_SIDE // 4) ** 2), 0
    for name in sorted(blocks, key=lambda name: min(blocks[name])):
        kept: dict[int, Tensor] = {}
        for code in blocks[name]:
            pages = np.stack([_rendered(chr(code), font) for font in fonts[code]])
            faces = torch.from_numpy(pages)[:, None] / 255
            outline = F.avg_pool2d(faces, 4).flatten(1)
            outline = F.normalize(outline - outline.mean(1, keepdim=True))
            if faces.amax((1, 2, 3)).all() and not _resembles(outline, outlines[:used]):
                kept[code], outlines[used : used + len(faces)] = faces, outline
                used += len(faces)
            if len(kept) == _MOST_IN_BLOCK:
                break
        if len(kept) >= _LEAST_IN_BLOCK:
            chosen[name] = kept
    return chosen


def _resembles(outlines: Tensor, earlier: Tensor) -> bool:
    return len(earlier) > 0 and bool((outlines @ earlier.T).max() > _LOOK_ALIKE)


def _rendered(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """Centred and scaled, so that neither size nor position tells characters apart."""
    page = Image.new("L", (3 * _INK, 3 * _INK))
    ImageDraw.Draw(page).text((_INK * 1.5, _INK * 1.5), character, 255, font, anchor="mm")
    left, top, right, bottom = page.getbbox() or (0, 0, 1, 1)
    reach = max(right - left, bottom - top) * _SIDE / _INK / 2
    x, y = (left + right) / 2, (top + bottom) / 2
    window = (x - reach, y - reach, x + reach, y + reach)
    square = page.transform(
        (_SIDE, _SIDE), Image.Transform.EXTENT, window, Image.Resampling.BILINEAR
    )
    return np.asarray(square)


def _distorted(faces: Tensor, seed: int) -> np.ndarray:
    """uint8 `[30, side, side]`: the typefaces in turn, skewed, bent, faded in places and noisy."""
    stream, count = np.random.PCG64(seed), _IMAGES_PER_CLASS

    def uniform(*shape: int) -> Tensor:
        return torch.from_numpy(stream.random_raw((count, *shape)) / 2.0**63 - 1).float()

    def smooth(channels: int, knots: int) -> Tensor:
        return _stretched(uniform(channels, knots, knots))

    grid = _skewed_grid(torch.eye(2, 3) + uniform(2, 3) * torch.tensor([0.3, 0.3, 0.2]))
    grid = (grid + (0.2 * smooth(2, 4) + 0.07 * smooth(2, 8))).permute(0, 2, 3, 1)
    images = F.grid_sample(faces[torch.arange(count) % len(faces)], grid, align_corners=False)
    images = images * (1 + smooth(1, 6)).clamp(0.15, 1) + 0.4 * smooth(1, 20)
    return (images[:, 0].clamp(0, 1) * 255).round().byte().numpy()


# The next two are torch's `interpolate` and `affine_grid`, which are slow on images of so few
# channels. They add in torch's order, since one changed bit would change the set's episodes.


def _stretched(knots: Tensor) -> Tensor:
    """`[N, C, k, k]` to `[N, C, side, side]`, bilinearly."""
    rows = knots.flatten(0, 1).flatten(1).T.contiguous()
    (first, weight), *others = _corners(knots.shape[-1])
    total = rows.index_select(0, first).mul_(weight)
    for corner, weight in others:
        total.addcmul_(rows.index_select(0, corner), weight)
    return total.T.unflatten(0, knots.shape[:2]).unflatten(2, (_SIDE, _SIDE))


@cache
def _corners(knots: int) -> list[tuple[Tensor, Tensor]]:
    """For each of a pixel's four knots, its index and its weight."""
    places = torch.arange(_SIDE) * (torch.tensor(knots - 1.0) / (_SIDE - 1))
    low = places.long()
    before, after = (low, 1 - (places - low)), ((low + 1).clamp_max(knots - 1), places - low)
    pairs = ((before, after), (before, before), (after, before), (after, after))
    return [
        ((row[:, None] * knots + column).flatten(), torch.outer(down, across).view(-1, 1))
        for (row, down), (column, across) in pairs
    ]


def _skewed_grid(skew: Tensor) -> Tensor:
    """`[N, 2, 3]` to where each pixel comes from, `[N, 2, side, side]`."""
    places = torch.linspace(-1, 1, _SIDE) * (_SIDE - 1) / _SIDE
    across, down, shift = skew[..., None, None].unbind(2)
    return across * places + down * places[:, None] + shift
