"""The hooks that a plugin may implement.

Each returns light descriptions, so that listing parts imports no torch. A plugin's methods are
rows of the `registry.toml` in its package.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pluggy

API_VERSION = 1
"""A plugin's module may set `FSZ_API` to the version that it was written for."""

hookspec = pluggy.HookspecMarker("fsz")
hookimpl = pluggy.HookimplMarker("fsz")


class Entry(NamedTuple):
    """A part's description.

    `target` is `"module:Class"`, imported only when a run needs it, or the class itself. A name
    that ends in `/*` claims a family: `timm/*` gets `timm/resnet18` as its option `variant`. A
    method's target is its row.
    """

    name: str
    summary: str
    target: Any
    plugin: str = ""
    """Who offers it. fsz fills this in."""


@hookspec
def fsz_backbones() -> Iterable[Entry]:
    """Subclasses of `fsz.Backbone`: images to feature maps."""
    return ()


@hookspec
def fsz_transforms() -> Iterable[Entry]:
    """Subclasses of `fsz.Transform`: features to features."""
    return ()


@hookspec
def fsz_prototypes() -> Iterable[Entry]:
    """Subclasses of `fsz.Prototypes`: support features to one or more slots a class."""
    return ()


@hookspec
def fsz_heads() -> Iterable[Entry]:
    """Subclasses of `fsz.Head`: query features and the task to logits."""
    return ()


@hookspec
def fsz_wrappers() -> Iterable[Entry]:
    """Subclasses of `fsz.Wrapper`: any method's logits to better ones."""
    return ()


@hookspec
def fsz_adapters() -> Iterable[Entry]:
    """Subclasses of `fsz.Adapter`: how weights change within an episode."""
    return ()


@hookspec
def fsz_learners() -> Iterable[Entry]:
    """Subclasses of `fsz.Learner`: one stage of training."""
    return ()


@hookspec
def fsz_datasets() -> Iterable[Entry]:
    """Subclasses of `fsz.Source`: images with their classes, hierarchy and splits."""
    return ()


@hookspec
def fsz_protocols() -> Iterable[Entry]:
    """Subclasses of `fsz.Protocol`: what is held out, and the tasks that test a model."""
    return ()


@hookspec
def fsz_trackers() -> Iterable[Entry]:
    """Subclasses of `fsz.Tracker`: they get a run's learning curves as it trains."""
    return ()


@hookspec
def fsz_figures() -> Iterable[Entry]:
    """Subclasses of `fsz.Figure`: a picture in the report, drawn from a stored run."""
    return ()


KINDS = tuple(name.removeprefix("fsz_") for name in list(globals()) if name.startswith("fsz_"))
