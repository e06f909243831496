"""A stage's option `compile`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fsz.model.model import Model


class Compiled:
    """The model's heavy methods, compiled. They stand in for training batches, and nothing else."""

    def __init__(self, model: Model, as_graphs: bool) -> None:
        mode = "reduce-overhead" if as_graphs else "default"
        self.model = model
        self.methods = {
            name: torch.compile(getattr(model, name), mode=mode, dynamic=False)
            for name in ("embed", "criterion")
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        torch.compiler.cudagraph_mark_step_begin()
        vars(self.model).update(self.methods)
        try:
            yield
        finally:
            for name in self.methods:
                del vars(self.model)[name]
