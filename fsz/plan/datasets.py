"""A run's two datasets, which are mostly the same one."""

import re
from dataclasses import replace

from fsz.data.dataset import Dataset
from fsz.errors import InputError
from fsz.model.loading import ModelLoader
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry


def source_and_target(
    loader: ModelLoader, registry: Registry, shared: Shared
) -> tuple[Dataset, Dataset]:
    """The one that trains, and the one that tests, which is read as the first is."""
    request, checkpoint = loader.data_request(), loader.checkpoint
    if checkpoint:
        request = replace(request, from_benchmark=checkpoint.history.published)
    if not loader.options.crosses_domains:
        dataset = shared.dataset(request, registry)
        return dataset, dataset
    try:
        source = shared.dataset(loader.training_request(), registry)
    except InputError as error:  # its advice names the options of --dataset
        advice = re.sub(r"(?<![\w/.'-])dataset\.(?=\w)", "train_dataset.", str(error))
        raise InputError(advice.replace("--classes", "--train-classes")) from None
    request = replace(request, preprocessing=source.preprocessing, from_benchmark=source.published)
    dataset = shared.dataset(request, registry)
    if dataset.input_shape != source.input_shape:
        raise InputError(
            f"{source.name} has inputs of the shape {list(source.input_shape)}, and {dataset.name} "
            f"of {list(dataset.input_shape)}. Train and test on features of one network."
        )
    return source, dataset
