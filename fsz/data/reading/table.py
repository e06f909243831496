"""Rows of cells, from whatever held them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fsz.data.tree import composed


@dataclass
class Table:
    name: str
    header: list[str] | None
    rows: list[Sequence[Any]]
    """Each as long as the header. A cell is text, a number, None, or an image."""
    places: list[str]
    """How messages refer to each row."""
    lists_folders: bool = False
    """Each row names a folder of images, and not one image."""

    @property
    def titles(self) -> list[str]:
        """The header, or else the columns' numbers."""
        return self.header or [str(number + 1) for number in range(len(self.rows[0]))]

    def texts(self, column: int) -> list[str]:
        return [cell_text(row[column]) for row in self.rows]


def cell_text(cell: Any) -> str:
    """Empty for a missing value, and for what is neither text nor a number."""
    if isinstance(cell, str):
        return composed(cell).strip()
    if hasattr(cell, "__fspath__"):
        return composed(str(cell))
    if isinstance(cell, list) and len(cell) == 1:
        return cell_text(cell[0])
    if getattr(cell, "shape", None) == () and hasattr(cell, "item"):
        cell = cell.item()
    if isinstance(cell, float):  # whole numbers become floats in a column with gaps
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    return str(cell) if isinstance(cell, int) else ""
