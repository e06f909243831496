"""Refuses a support set whose cost, under some method, would outgrow its size."""

from fsz.errors import InputError
from fsz.plugins.registry import Registry

LARGEST_TABLE = 1 << 28


def too_costly(reason: str) -> InputError:
    method = Registry().default("method_for_fit")
    return InputError(
        f"{reason} Pass --method {method}, whose cost follows the number of images, and no --head. "
        f"With a --checkpoint, pass --head {method}."
    )


def require_table(rows: int, columns: int, copies: int = 1) -> None:
    """For a part that holds so many tables at once."""
    if rows * columns * copies > LARGEST_TABLE:
        raise too_costly(
            f"This method would build a table of {rows:,} by {columns:,} numbers, and takes one "
            f"of at most {LARGEST_TABLE // copies:,}."
        )
