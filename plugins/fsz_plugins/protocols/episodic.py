"""N-way K-shot episodes of classes that training never saw (Vinyals et al. 2016)."""

from dataclasses import dataclass

import fsz

_USUAL_QUERIES = 15
_ROOM_FOR_IMBALANCE = 3
"""By default a class can supply so many times its even share of the queries."""
_VALIDATION_STREAM = 2
_VALIDATION_IMAGES = 6000
_VALIDATION_CLASSES = 300


@dataclass(frozen=True)
class Episodic(fsz.Protocol):
    ways: int = 5
    shots: int = 5
    queries: int | None = None
    episodes: int = 600
    within_coarse: bool = False
    imbalance: float | None = None
    drop_small_classes: bool = False

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        test = everything = dataset.split(split)
        if self.drop_small_classes:
            test = everything.with_at_least(self.shots + (self.queries or 1))
        dropped = sorted(info.name for info in {*everything.classes} - {*test.classes})
        self._require_ways(test)
        return fsz.Division(dataset.split("train"), dataset.split("val"), test, tuple(dropped))

    def _require_ways(self, test: fsz.Subset) -> None:
        """Says what would work instead, which for a user's few classes is not fewer ways."""
        found, dataset = len(test.classes), test.dataset
        if self.ways <= found:
            return
        remedies = [f"pass --ways {found}"] if found >= 2 else []
        if not found and test.name == "test" and len(dataset.split("val").classes) >= 2:
            ways = min(self.ways, len(dataset.split("val").classes))
            remedies.append(f"pass --split val --ways {ways}")
        if not dataset.published and test.name != "all" and len(dataset.classes) >= 2:
            ways = min(self.ways, len(dataset.classes))
            remedies.append(
                "test on new images of all classes with --protocol supervised, and no --ways, "
                "--queries or --episodes"
            )
            remedies.append(
                f"draw episodes from all {len(dataset.classes)} classes with --split all --ways "
                f"{ways} --method protonet --backbone timm/resnet18.a1_in1k, which trains nothing"
            )
        raise fsz.ImpossibleTaskError(
            f"{self.ways} ways need as many classes, and the {test.name} split of {dataset.name} "
            f"has {found}. Instead, {'; or '.join(remedies) or 'use data with more classes'}."
        )

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        spare = int(division.test.counts.min()) - self.shots
        if self.imbalance:
            spare //= _ROOM_FOR_IMBALANCE
        queries = self.queries or max(1, min(_USUAL_QUERIES, spare))
        shape = fsz.Shape(self.ways, self.shots, queries, self.within_coarse, self.imbalance)
        return fsz.EpisodeSampler(division.test, shape, self.episodes, seed)

    def validation(
        self, division: fsz.Division, ways: int, shots: int, count: int
    ) -> fsz.Tasks | None:
        classes = min(len(division.val.classes), _VALIDATION_CLASSES)
        images = max(_VALIDATION_IMAGES // max(1, classes), shots + _USUAL_QUERIES)
        wanted = fsz.Shape(ways, shots, _USUAL_QUERIES)
        if not (fitting := fsz.nearest_shape(division.val.thinned(classes, images), wanted)):
            return None
        subset, shape = fitting
        return fsz.EpisodeSampler(subset, shape, count, seed=0, stream=_VALIDATION_STREAM)
