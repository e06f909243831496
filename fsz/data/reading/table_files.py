"""Reads a file of any tabular kind: text, the JSON lists of other libraries, or Parquet."""

import json
import re
import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fsz.data.reading.columns import known_titles, rows_of
from fsz.data.reading.names import plain_split
from fsz.data.reading.table import Table
from fsz.data.reading.text_tables import decoded_text, read_text_table
from fsz.data.tree import File, on_disk
from fsz.errors import InputError

TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".lst", ".json", ".jsonl", ".parquet")
_JSON_FORMS = (
    "a list of objects; EasyFSL's class_names and class_roots; Closer-Look's image_names and "
    "image_labels; CoOp's train, val and test; a class for each path; or paths for each class"
)


def is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_ENDINGS)


def read_table(file: File) -> Table:
    ending = file.parts[-1].rpartition(".")[2].lower()
    try:
        if ending == "parquet":
            return _read_parquet(file)
        content = file.read()
    except OSError as error:
        raise InputError(f"Cannot read '{file.name}': {error.strerror or error}.") from None
    if ending not in ("json", "jsonl"):
        return read_text_table(content, file.name, known_titles)
    text = decoded_text(content, file.name)
    try:
        if ending == "jsonl":
            table = _of_json(list(_json_lines(text)))
        else:
            table = _of_json(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"'{file.name}' is not JSON: {error}.") from None
    except (TypeError, LookupError, ValueError, AttributeError):
        raise InputError(f"'{file.name}' is none of these: {_JSON_FORMS}.") from None
    if not table.rows:
        raise InputError(f"'{file.name}' lists no image.")
    table.name = file.name
    table.places = [f"{file.name}, item {number + 1}" for number in range(len(table.rows))]
    return table


def _json_lines(text: str) -> Iterator[Any]:
    for line in re.finditer(r"\S[^\r\n]*", text):
        try:
            yield json.loads(line[0])
        except json.JSONDecodeError as error:  # so that it names the line in the file
            raise json.JSONDecodeError(error.msg, text, line.start() + error.pos) from None


def _of_json(value: Any) -> Table:
    def table(header: list[str], rows: Any, lists_folders: bool = False) -> Table:
        return Table("", header, list(rows), [], lists_folders)

    if isinstance(value, list):
        header = list(dict.fromkeys(key for record in value for key in record.keys()))  # noqa: SIM118
        return table(header, ([record.get(key) for key in header] for record in value))
    if "class_roots" in value:
        pairs = zip(value["class_roots"], value["class_names"], strict=True)
        return table(["path", "label"], pairs, lists_folders=True)
    if "image_labels" in value:
        labels = _named(value["image_labels"], value.get("label_names", []))
        return table(["path", "label"], zip(value["image_names"], labels, strict=True))
    if all(map(plain_split, value)):
        rows = ((row[0], row[-1], split) for split in value for row in value[split] if row.copy())
        return table(["path", "label", "split"], rows)
    if all(isinstance(paths, list) for paths in value.values()):
        return table(["path", "label"], ((path, name) for name in value for path in value[name]))
    return table(["path", "label"], value.items())


def _named(numbers: list[Any], names: list[str]) -> list[Any]:
    """Each number's name, if the names are distinct and there is one for every number."""
    fits = all(isinstance(number, int) and number < len(names) for number in numbers)
    if not (fits and len(set(names)) == len(names)):
        return numbers
    return [names[number] if number >= 0 else None for number in numbers]


def parquet_images(path: Path) -> list[tuple[Any, str]]:
    """For a dataset plugin: each row's image, as `fsz.Sample` takes it, and its label."""
    return [
        (row.image, row.label) for row in rows_of(_read_parquet(on_disk(path, path.parent)), None)
    ]


def _read_parquet(file: File) -> Table:
    """Images stay in the file until they are asked for. Hugging Face's class names are used."""
    import pyarrow
    from pyarrow import parquet

    try:
        opened = parquet.ParquetFile(file.open())
        schema, columns = opened.schema_arrow, []
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        for column in schema:
            binary = pyarrow.types.is_binary(column.type) or pyarrow.types.is_large_binary(
                column.type
            )
            if binary or (pyarrow.types.is_struct(column.type) and "bytes" in column.type.names):
                columns.append(_ImageColumn(opened, column.name).cells())
            else:
                values = opened.read([column.name])[0].to_pylist()
                feature = features.get(column.name)
                names = feature.get("names") if isinstance(feature, dict) else None
                columns.append(_named(values, names) if names else values)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"Cannot read '{file.name}': {error}.") from None
    rows = list(zip(*columns, strict=True))
    if not rows:
        raise InputError(f"'{file.name}' has no rows.")
    places = [f"{file.name}, row {number + 1}" for number in range(len(rows))]
    return Table(file.name, schema.names, list(rows), places)


class _ImageColumn:
    # Shared by all files, so that memory holds the few groups of rows being decoded and no more.
    _lock = threading.Lock()

    def __init__(self, opened: Any, name: str) -> None:
        self.opened, self.name = opened, name

    def cells(self) -> list[Any]:
        groups = range(self.opened.num_row_groups)
        sizes = [self.opened.metadata.row_group(group).num_rows for group in groups]
        return [partial(self.read, group, row) for group in groups for row in range(sizes[group])]

    def read(self, group: int, row: int) -> bytes:
        with self._lock:
            cell = _row_group(self, group)[row].as_py()
        if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise InputError("the row holds no image bytes")
        return content


@lru_cache(4)
def _row_group(column: _ImageColumn, group: int) -> Any:
    return column.opened.read_row_group(group, [column.name])[0]
