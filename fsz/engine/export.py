"""A fitted classifier as one ONNX file."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fsz.engine.bank import as_input
from fsz.engine.model import Model
from fsz.errors import InputError
from fsz.files import require_output, write_whole
from fsz.parts import Task

if TYPE_CHECKING:
    from fsz.engine.classifier import Classifier

_STEPS = (
    "Apply the EXIF rotation; put transparency on white; convert to grey if channels is 1, else "
    "RGB; crop the central square and resize it to size x size with Pillow's LANCZOS, or BICUBIC "
    "when enlarging. Pass uint8 [N, size, size, channels]. The graph does the rest."
)


class _Graph(nn.Module):
    def __init__(self, model: Model, task: Task, invert: bool) -> None:
        super().__init__()
        self.model, self.task, self.invert = model, task, invert

    def forward(self, rows: Tensor) -> Tensor:
        inputs = as_input(rows)
        features = self.model.embed(1 - inputs if self.invert else inputs)
        return self.model.score(features[None], self.task)[0].softmax(1)


def export(classifier: "Classifier", output: str | Path) -> None:
    """Write the backbone, the head and the support set, with class names and preprocessing."""
    path = require_output(output, [".onnx"])
    model, task, how = classifier.model_, classifier.support_.task, classifier.preprocessing_
    if task is None or model.transductive:
        reason = "takes gradient steps on the support set" if task is None else "is transductive"
        raise InputError(
            f"{model.recipe.method} cannot be exported: it {reason}, and an exported graph scores "
            "each image on its own with fixed weights. Use `fsz predict`."
        )
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError(
            "Exporting needs ONNX. In fsz's folder, run: pip install '.[onnx]'"
        ) from None

    shape = (how.size, how.size, how.channels) if how else model.context.image_shape
    example = torch.zeros(3, *shape, dtype=torch.uint8 if how else torch.float32)
    graph = _Graph(model, task, bool(how and how.invert)).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (example.to(classifier.device_),),
                input_names=["images" if how else "features"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"{model.recipe.method} cannot be exported to ONNX: {cause}") from error
    assert program
    preprocessing = how and {k: v for k, v in asdict(how).items() if k != "invert"} | {
        "steps": _STEPS
    }
    metadata = {
        "classes": classifier.classes_.tolist(),
        "coarse": classifier.coarse_,
        "preprocessing": preprocessing,
        "method": model.recipe.method,
    }
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})
    write_whole(path, program.model_proto.SerializeToString())
