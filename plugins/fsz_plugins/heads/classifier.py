"""The plain classifier: MahiNet's fine MLP, and the head of supervised pretraining."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.metric import cosines


class Classifier(fsz.Head):
    fixed_classes = True

    def __init__(self, context: fsz.Context) -> None:
        super().__init__()
        self.linear = nn.Linear(context.dim, len(context.classes))

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.linear(query)


class CosineClassifier(fsz.Head):
    """The pretraining head of Baseline++ (Chen et al. 2019).

    As in the authors' code, `lengths` lets each class learn a factor on its cosine, and
    `scale_for_many` replaces `scale` above 200 classes.
    """

    fixed_classes = True

    def __init__(
        self,
        context: fsz.Context,
        scale: PositiveFloat = 20.0,
        lengths: bool = False,
        scale_for_many: PositiveFloat | None = None,
    ) -> None:
        super().__init__()
        self.scale = scale_for_many if scale_for_many and len(context.classes) > 200 else scale
        self.directions = nn.Parameter(0.1 * torch.randn(len(context.classes), context.dim))
        self.lengths = nn.Parameter(torch.ones(len(context.classes))) if lengths else 1.0

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.scale * self.lengths * cosines(query, self.directions[None])
