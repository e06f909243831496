"""Ordinary classification of all the training classes."""

from dataclasses import dataclass

from torch import Tensor

import fsz


@dataclass(kw_only=True)
class Supervised(fsz.Learner):
    size_options = ("batch",)

    batch: fsz.Count = 128

    def check(self, model: fsz.Model) -> None:
        if not model.head.fixed_classes or model.needs_maps:
            raise fsz.InputError(
                "The learner 'supervised' needs a head over the training classes, and vectors. "
                "Set its stage's option `head` to classifier."
            )

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        batch = data.batch(step, self.batch)
        return self.descend(model, data, data.features(batch), data.labels(batch))

    def descend(
        self, model: fsz.Model, data: fsz.TrainingData, features: Tensor, labels: Tensor
    ) -> Tensor:
        loss = model.criterion(features[None], data.all_classes(), labels[None])
        loss.backward()
        return loss
