"""A digest of the code behind a cached thing, so that no cache outlives an edit.

The code is found by following imports from the module or class that makes the thing. So a file
may move, and one that is never imported from there does not count. Nor do comments.
"""

import ast
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fsz.runtime.files import digest, file_digest

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE.parent
_NUMERICAL_LIBRARIES = ("numpy", "pillow", "torch")
_first_seen: WeakKeyDictionary[type | ModuleType, str] = WeakKeyDictionary()


class _Import(NamedTuple):
    level: int
    """The dots of a relative import."""
    names: tuple[str, ...]


def code_digest(*makers: type | str) -> str:
    """`makers` are classes, or the names of imported modules."""
    found = []
    for maker in makers:
        target = sys.modules[maker] if isinstance(maker, str) else maker
        files, libraries = dependencies(target)
        now = digest(sorted(files.values()), [_version(name) for name in sorted(libraries)])
        # After an edit, a running program may hold the old code or the new, so it keys by both.
        found.append((_first_seen.setdefault(target, now), now))
    return digest(found)


def dependencies(target: type | ModuleType) -> tuple[dict[Path, str], set[str]]:
    """The digest of each file that `target` needs, and the libraries that those import."""
    files: dict[Path, str] = {}
    libraries = set(_NUMERICAL_LIBRARIES)
    waiting = _own_files(target)
    files_at = cache(_files_at)  # for this call alone, since files come and go
    while waiting:
        file, root, package = waiting.pop()
        if file in files:
            continue
        if file.suffix != ".py":
            files[file] = file_digest(file)
            continue
        files[file], imports = _parsed(file.read_bytes())
        # Beside an installed package lie other people's libraries; beside a checkout, the author's.
        installed = root.name in ("site-packages", "dist-packages")
        for level, names in imports:
            if level:
                waiting += [(f, root, package) for f in files_at(file.parents[level - 1], names)]
            elif names[0] == "fsz":
                home = _public_homes().get(names, names)
                waiting += [(f, _ROOT, "fsz") for f in files_at(_PACKAGE, home[1:])]
            elif names[0] == package or (not installed and files_at(root, names)):
                waiting += [(f, root, package) for f in files_at(root, names)]
            elif package != "fsz" and names[0] not in sys.stdlib_module_names:
                libraries.add(names[0])
    return files, libraries


def _own_files(target: type | ModuleType) -> list[tuple[Path, Path, str]]:
    """The files of a module, or of a class and its bases: each with its import root and package."""
    if isinstance(target, ModuleType):
        modules = [target.__name__]
    else:
        modules = [base.__module__ for base in getattr(target, "__mro__", [target])]
    found = []
    for module in modules:
        package, *below = module.split(".")
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        if file.is_file() and package != "torch":
            found.append((file, file.parents[len(below) + (file.stem == "__init__")], package))
    return found


def _files_at(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [file for file in _candidates(folder, names) if file.is_file()]


@cache
def _candidates(folder: Path, names: tuple[str, ...]) -> list[Path]:
    path = folder.joinpath(*names)
    return [path / "__init__.py", path.with_suffix(".py")] if names else [path / "__init__.py"]


@cache
def _public_homes() -> dict[tuple[str, ...], tuple[str, ...]]:
    """The module behind each public name, such as `fsz.root`."""
    stub = ast.parse((_PACKAGE / "__init__.pyi").read_bytes())
    return {
        ("fsz", alias.name): ("fsz", *node.module.split("."))
        for node in stub.body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }


@cache
def _version(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None


@cache
def _parsed(source: bytes) -> tuple[str, set[_Import]]:
    """A digest of what a file runs, and what it imports."""
    reader = _RunningCode()
    tree = reader.visit(ast.parse(source))
    used = {_Import(0, ("fsz", name)) for owner, name in reader.attributes if owner in reader.fsz}
    return digest(ast.dump(tree, annotate_fields=False)), reader.imports | used


class _RunningCode(ast.NodeTransformer):
    """Drops docstrings and `if TYPE_CHECKING`, and notes the imports of the rest."""

    def __init__(self) -> None:
        self.imports: set[_Import] = set()
        self.attributes: set[tuple[str, str]] = set()
        self.fsz = {"fsz"}
        """The names under which the file knows fsz."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING":
            node.body = []
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            self.imports.add(_Import(0, tuple(alias.name.split("."))))
            if alias.name == "fsz" and alias.asname:
                self.fsz.add(alias.asname)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        module = tuple(node.module.split(".")) if node.module else ()
        self.imports.add(_Import(node.level, module))
        self.imports.update(_Import(node.level, (*module, alias.name)) for alias in node.names)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name):
            self.attributes.add((node.value.id, node.attr))
        return self.generic_visit(node)
