"""Writes a new plugin package: `fsz plugin new`."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from fsz.errors import InputError
from fsz.plugins.hookspecs import API_VERSION
from fsz.plugins.registry import Registry

_PLACES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "$package/__init__.py",
    "head.py": "$package/head.py",
    "registry.toml": "$package/registry.toml",
    "test.py": "tests/test_conformance.py",
}


def new_plugin(name: str, parent: Path = Path()) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or name in ("none", "plugins"):
        raise InputError(
            f"'{name}' cannot name a plugin. Use lower-case letters, digits and hyphens, as in "
            "my-method."
        )
    registry, folder = Registry(), parent / name
    if name in (*registry.names("methods"), *registry.names("heads")):
        raise InputError(f"A method or a head is already named '{name}'. Choose another name.")
    if folder.exists():
        raise InputError(f"'{folder}' already exists. Choose another name, or move it away.")
    package = "fsz_" + name.replace("-", "_")
    values = {"name": name, "package": package, "api": API_VERSION}
    for source, place in _PLACES.items():
        text = files(__package__).joinpath("template", f"{source}.txt").read_text("utf-8")
        path = folder / Template(place).substitute(values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(values), "utf-8")
    return folder
