"""Reads a grid's TOML file. Keys may be spelt as options are, and paths start from its folder."""

import tomllib
from pathlib import Path
from typing import Any

from fsz.errors import InputError
from fsz.settings.options import checked
from fsz.settings.tables import Table, as_list

_PATHS = ("data_dir", "classes", "train_classes", "checkpoint", "out")


def read_grid(file: Path) -> Table:
    try:
        grid = tomllib.loads(file.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the grid '{file}': {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"'{file}' is not TOML in UTF-8: {error}") from None
    grid = _settled(grid, file.parent)
    entries = as_list(grid.get("methods", []))
    return grid | {"methods": [_settled(entry, file.parent) for entry in entries]}


def _settled(table: Any, folder: Path) -> Any:
    if not isinstance(table, dict):
        return table
    table = {key.replace("-", "_"): value for key, value in table.items()}
    table |= {key: folder / Path(str(table[key])).expanduser() for key in _PATHS if key in table}
    if "plugins" in table:
        table["plugins"] = [
            folder / path for path in checked("plugins", table["plugins"], list[str])
        ]
    for key in table.keys() & {"dataset", "train_dataset"}:
        table[key] = _dataset(table[key], folder)
    for key in table.keys() & {"datasets", "train_datasets"}:
        table[key] = [_dataset(each, folder) for each in as_list(table[key])]
    return table


def _dataset(dataset: Any, folder: Path) -> Any:
    """A name, a path, or a table of a dataset's options."""
    if isinstance(dataset, dict):
        return _settled(dataset, folder)
    name = str(dataset)
    is_path = name.startswith(".") or "/" in name or Path(name).suffix
    return folder / Path(name).expanduser() if is_path else dataset
