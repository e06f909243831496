"""Finds plugins and holds what they offer. A broken plugin fails only the runs that need it."""

import importlib
import importlib.util
import pkgutil
import sys
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from fsz.errors import BrokenPluginError, InputError, listed, unknown
from fsz.plugins import hookspecs
from fsz.plugins.hookspecs import API_VERSION, KINDS, Entry

LISTS = ("methods", *KINDS)
Rows = dict[str, dict[str, Any]]


@dataclass
class Plugin:
    name: str
    version: str = ""
    errors: list[str] = field(default_factory=list)

    @contextmanager
    def containing(self, activity: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.errors.append(f"{activity}: {type(error).__name__}: {error}")


class Registry:
    """Every installed plugin, and those in `files`: Python files and `registry.toml` files."""

    def __init__(self, files: Iterable[str | Path] = (), rows: Rows | None = None) -> None:
        """`rows` are further methods, which no file holds."""
        self.plugins: list[Plugin] = []
        self._entries: dict[str, dict[str, list[Entry]]] = defaultdict(dict)
        for point in sorted(entry_points(group="fsz"), key=lambda point: point.value):
            dist = point.dist
            plugin = Plugin(dist.name, dist.version) if dist else Plugin(point.name)
            self._add(plugin, point.load, _registry_file(point.module))
        for file in dict.fromkeys(Path(file).expanduser().resolve() for file in files):
            self._add_file(file)
        for name, row in (rows or {}).items():
            self._enter("methods", Entry(name, "", row))

    def _add_file(self, file: Path) -> None:
        if not file.is_file():
            raise InputError(f"There is no plugin file '{file}'.")
        plugin = Plugin(file.name)
        if file.suffix.lower() == ".py":
            self._add(plugin, partial(_import_file, file), None)
        else:
            self._add(plugin, None, file)
        if plugin.errors:
            raise InputError(f"Cannot load '{file}': {'; '.join(plugin.errors)}")

    def _add(self, plugin: Plugin, load: Callable[[], Any] | None, rows: Path | None) -> None:
        self.plugins.append(plugin)
        if load:
            with plugin.containing("loading"):
                self._add_parts(plugin, load())
        if rows:
            with plugin.containing(rows.name):
                self._add_methods(plugin, rows)

    def _add_parts(self, plugin: Plugin, module: ModuleType) -> None:
        version = getattr(module, "FSZ_API", API_VERSION)
        if version != API_VERSION:
            raise InputError(
                f"it was written for plugin API {version}, and this fsz has API {API_VERSION}. "
                "Upgrade the older of the two."
            )
        # One manager a plugin, so that a hook that raises cannot drop another plugin's results.
        manager = pluggy.PluginManager("fsz")
        manager.add_hookspecs(hookspecs)
        manager.register(module)
        with plugin.containing("hooks"):
            manager.check_pending()
        for kind in KINDS:
            with plugin.containing(f"fsz_{kind}"):
                for entries in getattr(manager.hook, f"fsz_{kind}")():
                    for entry in entries:
                        if not isinstance(entry, Entry):
                            raise TypeError("a hook must return a list of fsz.Entry")
                        self._enter(kind, entry._replace(plugin=plugin.name))

    def _add_methods(self, plugin: Plugin, file: Path) -> None:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
        if strange := set(tables) - {"methods", "defaults"}:
            raise unknown("table", min(strange), ["methods"])
        for role, name in tables.get("defaults", {}).items():
            self._enter("defaults", Entry(role, "", name, plugin.name))
        for name, row in tables.get("methods", {}).items():
            if not isinstance(row, dict):
                raise InputError(f"'{name}' must be a table: write [methods.NAME] above it.")
            self._enter("methods", Entry(name, str(row.get("summary", "")), row, plugin.name))

    def _enter(self, kind: str, entry: Entry) -> None:
        self._entries[kind].setdefault(entry.name, []).append(entry)

    def default(self, role: str) -> Any:
        """What the table `defaults` gives, such as the default backbone's name."""
        return self.find("defaults", role).target

    def ready_model(self) -> str:
        """For messages: the options of a model that needs no training."""
        return f"--method {self.default('method')} --backbone {self.default('pretrained_backbone')}"

    def names(self, kind: str) -> list[str]:
        return sorted(self._entries[kind])

    def listing(self, kind: str) -> list[Entry]:
        return [entry for name in self.names(kind) for entry in self._entries[kind][name]]

    def conflicts(self) -> dict[tuple[str, str], str]:
        """A message for each (kind, name) that several plugins claim."""
        return {
            (kind, name): f"'{name}' is among the {kind} of both "
            f"{' and '.join(entry.plugin for entry in entries)}. Uninstall or rename one."
            for kind, named in self._entries.items()
            for name, entries in named.items()
            if len(entries) > 1
        }

    def find(self, kind: str, name: str) -> Entry:
        family = name.partition("/")[0] + "/*" if "/" in name else name
        entries = self._entries[kind].get(family)
        if not entries:
            error = unknown(kind.removesuffix("s"), name, self.names(kind))
            broken = [plugin.name for plugin in self.plugins if plugin.errors]
            hint = f" These plugins failed to load: {listed(broken)}; see `fsz list plugins`."
            raise InputError(f"{error}{hint if broken else ''}")
        if len(entries) > 1:
            raise InputError(self.conflicts()[kind, family])
        return entries[0]

    def load(self, kind: str, name: str) -> Any:
        """Import a part's class."""
        entry = self.find(kind, name)
        if not isinstance(entry.target, str):
            return entry.target
        try:
            return pkgutil.resolve_name(entry.target)
        except Exception as error:
            raise BrokenPluginError(
                f"Cannot load '{name}' of the plugin {entry.plugin}: "
                f"{type(error).__name__}: {error}"
            ) from error


def _registry_file(module: str) -> Path | None:
    spec = importlib.util.find_spec(module.partition(".")[0])
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        # An editable install of the built-ins keeps the file at the root of the checkout.
        for place in (folder, folder.parent.parent) if module == "fsz_plugins" else (folder,):
            if (place / "registry.toml").is_file():
                return place / "registry.toml"
    return None


def _import_file(file: Path) -> ModuleType:
    # Compiled from the text: a bytecode cache misses an edit of equal length within one second.
    module = ModuleType(f"fsz_plugin_{file.stem}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the modules beside it
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module
