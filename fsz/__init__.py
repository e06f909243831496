"""A fast, plugin-based zoo of few-shot image classifiers. Names load when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsz.errors import FszError, InputError, listed
from fsz.hookspecs import API_VERSION, Entry, hookimpl

_LAZY = {
    "fsz.allocator": ("tune_allocator",),
    "fsz.data.download": ("Remote", "fetch"),
    "fsz.data.memory": ("Features",),
    "fsz.data.source": ("CHARACTERS", "PHOTOS", "Augmentation", "Sample", "Source"),
    "fsz.data.summary": ("data_info",),
    "fsz.engine.classifier": ("Classifier",),
    "fsz.engine.export": ("export",),
    "fsz.engine.grid": ("Comparison", "compare"),
    "fsz.report.figure": ("Figure",),
    "fsz.report.writing": ("write_report",),
    "fsz.data.tree": ("is_image", "is_zip", "walk", "zip_members"),
    "fsz.engine.device": ("images_per_batch", "working_bytes"),
    "fsz.engine.learner": ("Learner", "TrainingData"),
    "fsz.engine.model": ("Model",),
    "fsz.engine.runner": ("run",),
    "fsz.housekeeping": ("cache_usage", "clear_cache"),
    "fsz.parts": (
        *("IGNORED", "Adapter", "Backbone", "Context", "Episodes", "Head", "Prototypes", "Task"),
        *("Transform", "Wrapper", "best_slot", "cross_entropy", "masked_mean", "root"),
        "squared_distances",
    ),
    "fsz.results.result": ("Result",),
    "fsz.results.statistics": ("difference",),
    "fsz.results.store": ("load_result",),
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names}
__all__ = ["API_VERSION", "Entry", "FszError", "InputError", "hookimpl", "listed", *_HOMES]

if TYPE_CHECKING:
    # ruff: noqa: F401
    from fsz.allocator import tune_allocator
    from fsz.data.download import Remote, fetch
    from fsz.data.memory import Features
    from fsz.data.source import CHARACTERS, PHOTOS, Augmentation, Sample, Source
    from fsz.data.summary import data_info
    from fsz.data.tree import is_image, is_zip, walk, zip_members
    from fsz.engine.classifier import Classifier
    from fsz.engine.device import images_per_batch, working_bytes
    from fsz.engine.export import export
    from fsz.engine.grid import Comparison, compare
    from fsz.engine.learner import Learner, TrainingData
    from fsz.engine.model import Model
    from fsz.engine.runner import run
    from fsz.housekeeping import cache_usage, clear_cache
    from fsz.parts import (
        IGNORED,
        Adapter,
        Backbone,
        Context,
        Episodes,
        Head,
        Prototypes,
        Task,
        Transform,
        Wrapper,
        best_slot,
        cross_entropy,
        masked_mean,
        root,
        squared_distances,
    )
    from fsz.report.figure import Figure
    from fsz.report.writing import write_report
    from fsz.results.result import Result
    from fsz.results.statistics import difference
    from fsz.results.store import load_result
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fsz' has no attribute '{name}'")
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
