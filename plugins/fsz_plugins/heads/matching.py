"""Matching Networks (Vinyals et al. 2016, Eq. 1 and Appendix A)."""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz


class Matching(fsz.Head):
    """A query attends over all shots, and a class gets the attention on its own.

    With `reads` above 0 it uses full context embeddings: a bidirectional LSTM over the support
    set, and an LSTM that reads that set so many times for each query.
    """

    def __init__(
        self,
        context: fsz.Context,
        reads: fsz.Repeats = 0,
        scale: PositiveFloat = 20.0,
        normalise: Literal["both", "support"] = "both",
    ) -> None:
        super().__init__()
        self.reads, self.scale, self.normalise = reads, scale, normalise
        self.order_matters = bool(reads)
        if reads:
            self.forwards, self.backwards = (
                nn.LSTM(context.dim, context.dim, batch_first=True) for _ in "fb"
            )
            self.reader = nn.LSTMCell(2 * context.dim, context.dim)

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        shots, units, padding = task.once(self._support)
        if self.reads:
            query = self._read(query, shots, padding)
        query = F.normalize(query, dim=2) if self.normalise == "both" else query
        similar = torch.baddbmm(padding.mT, units, query.mT, alpha=self.scale)
        return similar.unflatten(1, task.mask.shape[1:]).logsumexp(2).mT

    def _support(self, task: fsz.Task) -> tuple[Tensor, Tensor, Tensor]:
        """The shots in their context, the same at unit length, and the log of their mask."""
        shots, real = task.support.flatten(1, 2), task.mask.flatten(1)
        if self.reads:
            places = torch.arange(real.shape[1], device=real.device)
            ahead = _run(self.forwards, shots, real, places)
            shots = shots + ahead + _run(self.backwards, shots, real, -places)
        return shots, F.normalize(shots, dim=2), real.to(shots.dtype).log().unsqueeze(1)

    def _read(self, query: Tensor, shots: Tensor, padding: Tensor) -> Tensor:
        # The LSTM cell, with the part of its gates that never changes computed once.
        cell = self.reader
        of_query, of_read = cell.weight_ih.chunk(2, 1)
        constant = F.linear(query, of_query, cell.bias_ih + cell.bias_hh)
        read_gates = F.linear(shots, of_read)
        hidden, state = query, torch.zeros_like(query)
        for _ in range(self.reads):
            attention = torch.baddbmm(padding, hidden, shots.mT).softmax(2)
            gates = torch.baddbmm(constant, attention, read_gates) + F.linear(
                hidden, cell.weight_hh
            )
            admit, keep, candidate, emit = gates.chunk(4, 2)
            state = keep.sigmoid() * state + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * state.tanh() + query
        return hidden


def _run(lstm: nn.LSTM, shots: Tensor, real: Tensor, places: Tensor) -> Tensor:
    """The LSTM's outputs over the real shots in the order of `places`, with padding last."""
    order = (places + 2 * len(places) * ~real).argsort(1).unsqueeze(2)
    return lstm(shots.take_along_dim(order, 1))[0].take_along_dim(order.argsort(1), 1)
