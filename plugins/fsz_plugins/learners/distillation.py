"""Self-distillation, section 3.3 of Tian et al. 2020."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins.derivatives import under_weights
from fsz_plugins.learners.supervised import Supervised


@dataclass(kw_only=True)
class Distillation(Supervised):
    """The model that the last stage left teaches a student: (1 - β) CE + β T² KL(teacher, student).

    β is `imitation` and T is `temperature`.
    """

    imitation: Annotated[float, Field(ge=0, le=1)] = 0.5
    temperature: PositiveFloat = 4.0
    reborn: bool = True
    """The student starts from random weights, and not from the teacher's. Pretrained ones stay."""

    def start(self, model: fsz.Model, data: fsz.TrainingData) -> None:
        self.state = {name: weight.clone() for name, weight in model.state_dict().items()}
        if self.reborn:
            _forget(model.head if model.backbone.pretraining else model)

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        batch, task = data.batch(step, self.batch), data.all_classes()
        inputs, frozen = data.inputs(batch), model.frozen

        def features() -> Tensor:
            return (inputs if frozen else model.embed(inputs))[None]

        with torch.no_grad():
            model.eval()
            teacher = under_weights(model, self.state, lambda: model.score(features(), task))
            model.train()
        student = features()
        log_p, log_teacher = (
            (logits[0] / self.temperature).log_softmax(1)
            for logits in (model.score(student, task), teacher)
        )
        divergence = F.kl_div(log_p, log_teacher, reduction="batchmean", log_target=True)
        of_labels = model.criterion(student, task, data.labels(batch)[None])
        loss = torch.lerp(of_labels, self.temperature**2 * divergence, self.imitation)
        loss.backward()
        return loss


def _forget(part: nn.Module) -> None:
    for layer in part.modules():
        learns = any(weight.requires_grad for weight in layer.parameters(recurse=False))
        if learns and callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
