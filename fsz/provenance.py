"""A digest of the source code behind a part, so that no cache outlives an edit."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

from fsz.files import digest, file_digest

_PACKAGE = Path(__file__).parent
_first_seen: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def source_digest(targets: Iterable[type]) -> str:
    """Covers each class's module, its bases' modules, and the author's modules that they import."""
    found = []
    for target in targets:
        now = _digest_now(target)
        # After an edit, a running program may hold the old code or the new, so it keys by both.
        found.append((_first_seen.setdefault(target, now), now))
    return digest(found)


def _digest_now(target: type) -> str:
    files: dict[Path, str] = {}
    for base in getattr(target, "__mro__", [target]):
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        package, *below = base.__module__.split(".")
        if file and package not in ("fsz", "torch"):
            root = Path(file).parents[len(below) + (Path(file).stem == "__init__")]
            _collect(Path(file), root, package, files)
    return digest(sorted(files.values()))


@cache
def engine_digest(*sections: str) -> str:
    """Covers the named subpackages and modules of fsz itself."""
    files = (file for name in sections for file in sorted(_PACKAGE.glob(name)))
    return digest([file_digest(file) for file in files])


def _collect(file: Path, root: Path, package: str, files: dict[Path, str]) -> None:
    if file in files or not file.is_file() or _PACKAGE in file.parents:
        return
    files[file] = file_digest(file)
    if file.suffix != ".py":
        return
    # Beside an installed package lie other people's libraries; beside a checkout, the author's.
    installed = root.name in ("site-packages", "dist-packages")
    for place, names in _imports(file, root, files[file]):
        if place != root or not installed or names[:1] == [package]:
            path = place.joinpath(*names)
            _collect(path / "__init__.py", root, package, files)
            _collect(path.with_suffix(".py"), root, package, files)


@cache
def _imports(file: Path, root: Path, content: str) -> list[tuple[Path, list[str]]]:
    """Each import as a folder and the names below it. `content` keys the memo."""
    found = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            found += [(root, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            place = file.parents[node.level - 1] if node.level else root
            module = node.module.split(".") if node.module else []
            found += [(place, module), *((place, [*module, alias.name]) for alias in node.names)]
    return found
