"""What a classifier says of an image, made from its logits."""

from typing import Any, NamedTuple

from torch import Tensor

from fsz.evaluate.fallback import NO_ANSWER, Candidates
from fsz.evaluate.novelty import Strangeness
from fsz.evaluate.taught import Taught


class Guess(NamedTuple):
    label: Any
    probability: float
    coarse: str | None


class Answer(NamedTuple):
    """The most specific thing that the classifier is sure of."""

    name: Any
    """A class's label, or the name of an ancestor. None if it is sure of nothing."""
    is_class: bool
    lineage: tuple[str, ...]
    """Its own ancestors, from the top."""
    probability: float | None

    def __str__(self) -> str:
        if self.name is None:
            return "not sure"
        return str(self.name) if self.is_class else f"some kind of {self.name}"


class Prediction(NamedTuple):
    path: str
    label: Any
    probability: float
    coarse: str | None
    novelty: float | None
    """Higher is stranger. None for a method that is transductive or adapts its backbone."""
    unknown: bool | None
    """Whether `novelty` is above 1: the image is probably of none of the classes."""
    top: list[Guess]


def answers_of(
    taught: Taught, logits: Tensor, strange: Strangeness | None, confidence: float
) -> list[Answer]:
    taxonomy, labels = taught.taxonomy, taught.labels
    candidates = Candidates.of(logits.softmax(1), taxonomy).given(strange)
    answers = []
    for row, level in enumerate(candidates.levels_at(confidence).tolist()):
        place, probability = (each[row, level].item() for each in candidates)
        if level == NO_ANSWER:
            answers.append(Answer(None, False, (), None))
        elif level == taxonomy.depth:
            answers.append(
                Answer(labels[place], True, taxonomy.parents[place].lineage, probability)
            )
        else:
            *above, name = taxonomy.nodes[place]
            answers.append(Answer(name, False, tuple(above), probability))
    return answers


def guesses_of(taught: Taught, logits: Tensor, count: int) -> list[list[Guess]]:
    names, coarse = taught.labels, taught.taxonomy.coarse
    best = logits.topk(min(count, len(names))).indices
    probabilities = logits.softmax(1).gather(1, best)
    return [
        [Guess(names[way], p, coarse[way]) for way, p in zip(ways, values, strict=True)]
        for ways, values in zip(best.tolist(), probabilities.tolist(), strict=True)
    ]
