"""What plans that follow each other need not load again."""

from fsz.data.dataset import Dataset
from fsz.data.loading import DataRequest, load_dataset
from fsz.model.model import Model
from fsz.plugins.registry import Registry

_MOST_LENDERS = 4


class Shared:
    def __init__(self) -> None:
        self.datasets: list[tuple[DataRequest, Dataset]] = []
        self.lenders: list[Model] = []
        """Recent models whose frozen backbone the next can share, one for each dataset."""

    def dataset(self, request: DataRequest, registry: Registry) -> Dataset:
        for known, dataset in self.datasets:
            if known.asks_the_same_as(request):
                return dataset
        self.datasets.append((request, load_dataset(request, registry)))
        return self.datasets[-1][1]

    def remember(self, model: Model) -> None:
        if not (model.frozen and model.settings.backbone.identified):
            return
        others = [
            lender
            for lender in self.lenders
            if lender.settings.backbone == model.settings.backbone
            and lender.backbone is not model.backbone
        ]
        self.lenders = [model, *others][:_MOST_LENDERS]
