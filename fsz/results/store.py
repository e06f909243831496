"""Run directories: claiming one, saving into it, and finding and reading them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash
from pydantic import ValidationError
from safetensors.numpy import save

from fsz.errors import InputError, listed
from fsz.results.migrations import migrated_result
from fsz.results.result import FORMAT_VERSION, Result
from fsz.runtime.files import PARTIAL, file_digest, locked, write_whole

RESULT, MODEL = "result.json", "model.safetensors"
SUPPORT = "support.safetensors"
"""Beside `MODEL`, it makes a directory a saved classifier."""
LOGS = "logs"
"""The folder in a run's directory that holds one for each tracker."""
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
        stored = migrated_result(stored, path.stat().st_mtime)
        for view_of_the_settings in Result.model_computed_fields:
            stored.pop(view_of_the_settings, None)
        return Result.model_validate(stored | {"directory": path.parent})
    except (KeyError, AttributeError) as error:
        raise InputError(f"'{path}' is damaged: check {error}.") from None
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


def holds_a_run(directory: Path) -> bool:
    return (directory / _MARKER).exists()


def holds_a_classifier(directory: str | Path) -> bool:
    return (Path(directory).expanduser() / SUPPORT).is_file()


def is_whole(result: Result) -> bool:
    """Whether each file of a run is as it was saved."""
    paths = {result.directory / name: checksum for name, checksum in result.files.items()}
    return all(path.is_file() and file_digest(path) == saved for path, saved in paths.items())


@contextmanager
def claim(directory: Path, run_key: str) -> Iterator[Result | None]:
    """Hold a directory for one run. Yields the result if that run is already there, and whole."""
    if stored := _finished(directory, run_key):
        yield stored
        return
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
        yield _finished(directory, run_key)  # by whoever held the lock


def _finished(directory: Path, run_key: str) -> Result | None:
    if not (directory / RESULT).exists():
        return None
    stored = load_result(directory)
    if stored.run_key != run_key:
        raise InputError(
            f"'{directory}' holds a different run: its options, data or code are not these. "
            "Choose another --out."
        )
    return stored if is_whole(stored) else None


def _refuse_foreign_files(directory: Path) -> None:
    names = set(os.listdir(directory)) if directory.exists() else set()  # noqa: PTH208
    if _MARKER in names:  # an unfinished run's files are ours to replace
        names = {name for name in names - _FILES - {LOGS} if not name.endswith(PARTIAL)}
    if foreign := sorted(n for n in names if not n.startswith((_MARKER, ".DS_Store"))):
        raise InputError(
            f"'{directory}' holds other files: {listed(foreign, 4)}. Choose another --out."
        )


def save_run(directory: Path, result: Result, model: bytes) -> Result:
    """Returns the result as it is now stored."""
    files = {MODEL: model}
    for name, arrays in result.unsaved.items():
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        files[f"{name}.safetensors"] = save(contiguous)
    checksums = {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}
    text = result.model_copy(update={"files": checksums}).model_dump_json(indent=1) + "\n"
    return _write(directory, files | {RESULT: text.encode()})


def _write(directory: Path, files: Mapping[str, bytes]) -> Result:
    """`result.json` comes last, so a directory that has it is whole."""
    for name in (*_FILES - {RESULT}, RESULT):
        write_whole(directory / name, files[name])
    for leftover in directory.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            leftover.unlink()
    return load_result(directory)


def pack_run(directory: Path) -> dict[str, bytes]:
    logs = [path for path in (directory / LOGS).rglob("*") if path.is_file()]
    names = [*_FILES, *(path.relative_to(directory).as_posix() for path in logs)]
    return {name: (directory / name).read_bytes() for name in names}


def unpack_run(files: Mapping[str, bytes], directory: Path) -> Result:
    with claim(directory, json.loads(files[RESULT])["run_key"]) as stored:
        for name in files.keys() - _FILES:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(directory / name, files[name])
        return stored or _write(directory, files)
