"""A digest of the source code behind a part, so that no cache outlives an edit."""

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from fsz.files import digest, file_digest

_PACKAGE = Path(__file__).parent


def source_digest(targets: Iterable[type]) -> str:
    """Covers each class's module, its bases' modules, and the author's modules that they import."""
    files: dict[Path, str] = {}
    for base in {base for target in targets for base in getattr(target, "__mro__", [target])}:
        module = sys.modules.get(base.__module__)
        file = getattr(module, "__file__", None)
        if file and base.__module__.partition(".")[0] not in ("fsz", "torch", "abc"):
            depth = base.__module__.count(".") + (Path(file).stem == "__init__")
            _collect(Path(file), Path(file).parents[depth], base.__module__.split(".")[0], files)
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
    for place, names in _imports(file, root):
        if place != root or not installed or names[:1] == [package]:
            path = place.joinpath(*names)
            _collect(path / "__init__.py", root, package, files)
            _collect(path.with_suffix(".py"), root, package, files)


def _imports(file: Path, root: Path) -> Iterator[tuple[Path, list[str]]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((root, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            place = file.parents[node.level - 1] if node.level else root
            module = node.module.split(".") if node.module else []
            yield place, module
            yield from ((place, [*module, alias.name]) for alias in node.names)
