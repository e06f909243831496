"""The plain classifier: MahiNet's fine MLP, and the head of supervised pretraining."""

from torch import Tensor, nn

import fsz


class Classifier(fsz.Head):
    fixed_classes = True

    def __init__(self, context: fsz.Context) -> None:
        super().__init__()
        self.linear = nn.Linear(context.dim, len(context.classes))

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.linear(query)
