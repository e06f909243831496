"""Run directories: claiming one, saving into it, and finding and reading them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors.numpy import save

from fsz.errors import InputError, listed
from fsz.files import PARTIAL, locked, require_output, write_whole
from fsz.results.result import FORMAT_VERSION, Result

RESULT, MODEL = "result.json", "model.safetensors"
_OUTLINE = "comparison.fsz.json"
_MARKER = ".fsz-run"
_FILES = {RESULT, MODEL, "scores.safetensors", "exhibits.safetensors"}


def require_known_format(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"'{path}' was not written by fsz.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has the format version {version}, and this fsz reads up to "
            f"{FORMAT_VERSION}. Upgrade fsz."
        )


def load_result(directory: str | Path) -> Result:
    """Read the run in a directory."""
    path = Path(directory).expanduser() / RESULT
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"'{directory}' holds no finished run ({RESULT}: {error.strerror})."
        ) from None
    except ValueError as error:
        raise InputError(f"'{path}' is damaged: {error}. Restore it, or remove the run.") from None
    require_known_format((isinstance(stored, dict) and stored.get("format_version")) or None, path)
    try:
        return Result.model_validate(stored | {"directory": path.parent})
    except ValidationError as error:
        fields = listed(dict.fromkeys(problem["loc"][0] for problem in error.errors()))
        raise InputError(f"'{path}' is damaged: check {fields}.") from None


def find_results(places: Iterable[str | Path | Result]) -> list[Result]:
    """Every run below `places`, once each."""
    found: list[Result] = []
    for place in places:
        if isinstance(place, Result):
            found.append(place)
        elif paths := sorted(Path(place).expanduser().rglob(RESULT)):
            found += [load_result(path.parent) for path in paths]
        else:
            raise InputError(f"There is no run below '{place}'. Name a directory that --out made.")
    return list({result.run_key: result for result in found}.values())


@contextmanager
def claim(directory: Path, run_key: str) -> Iterator[Result | None]:
    """Hold a directory for one run. Yields the result if that run is already there."""
    with ExitStack() as stack:
        try:
            if not (directory / RESULT).exists():
                _refuse_foreign_files(directory)
                directory.mkdir(parents=True, exist_ok=True)
                (directory / _MARKER).touch()
                stack.enter_context(locked(directory / _MARKER))
        except OSError as error:
            raise InputError(
                f"Cannot write to '{directory}': {error.strerror}. Choose another --out."
            ) from None
        stored = load_result(directory) if (directory / RESULT).exists() else None
        if stored and stored.run_key != run_key:
            raise InputError(
                f"'{directory}' holds a different run: its options, data or code are not these. "
                "Choose another --out."
            )
        yield stored


def _refuse_foreign_files(directory: Path) -> None:
    names = set(os.listdir(directory)) if directory.exists() else set()  # noqa: PTH208
    if _MARKER in names:  # an unfinished run's files are ours to replace
        names = {name for name in names - _FILES if not name.endswith(PARTIAL)}
    if foreign := sorted(n for n in names if not n.startswith((_MARKER, ".DS_Store"))):
        raise InputError(
            f"'{directory}' holds other files: {listed(foreign, 4)}. Choose another --out."
        )


def save_result(result: Result, **arrays: dict[str, np.ndarray]) -> None:
    """`result.json` comes last, so a directory that has it is whole."""
    for name, named in arrays.items():
        contiguous = {key: np.ascontiguousarray(array) for key, array in named.items()}
        write_whole(result.directory / f"{name}.safetensors", save(contiguous))
    write_whole(result.directory / RESULT, result.model_dump_json(indent=1) + "\n")
    for leftover in result.directory.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            leftover.unlink()


def pack_run(directory: Path) -> dict[str, bytes]:
    return {name: (directory / name).read_bytes() for name in _FILES}


def unpack_run(files: Mapping[str, bytes], directory: Path) -> Result:
    with claim(directory, json.loads(files[RESULT])["run_key"]) as stored:
        for name in () if stored else (*_FILES - {RESULT}, RESULT):
            write_whole(directory / name, files[name])
    return load_result(directory)


class Outline(BaseModel):
    """How a comparison wants its runs presented."""

    title: str | None = None
    baseline: str | None = None
    order: list[str] = []


def save_outline(directory: Path, outline: Outline) -> None:
    if (directory / _MARKER).exists():
        raise InputError(f"'{directory}' holds a single run. Choose another --out.")
    write_whole(require_output(directory / _OUTLINE, [".json"]), outline.model_dump_json(indent=1))


def find_outline(places: Iterable[str | Path | Result]) -> Outline:
    """The outline of the first of `places` that has an intact one."""
    for place in places:
        if not isinstance(place, Result):
            with suppress(OSError, ValidationError):
                return Outline.model_validate_json(
                    (Path(place).expanduser() / _OUTLINE).read_bytes()
                )
    return Outline()
