"""A fitted classifier as one ONNX file."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from fsz.api.predictor import Predictor
from fsz.data.features import Rescaling
from fsz.data.pixels.preprocessing import WIDEST_CROPPED, Preprocessing
from fsz.data.store import as_input
from fsz.errors import InputError
from fsz.evaluate.novelty import is_unknown
from fsz.runtime.outputs import Output

_FITTING = {
    "crop": "crop the central square",
    "squash": "take the whole image",
    "pad": "pad it with black to a square",
    "auto": f"crop the central square unless one side is over {WIDEST_CROPPED} times the other",
}


def _in_words(how: Preprocessing) -> dict[str, object]:
    """What the caller must do to an image."""
    ground = "white" if how.ground == "white" else "white, or on black if all that shows is white"
    deep = "map `levels` to 0 and 255 in an image of more than 8 bits; " * isinstance(
        how.levels, tuple
    )
    steps = (
        f"Apply the EXIF rotation; {deep}put transparency on {ground}; convert to grey if channels "
        f"is 1, else RGB; {_FITTING[how.fit]}; resize to size x size with Pillow's LANCZOS, or "
        "BICUBIC when enlarging. Pass uint8 [N, size, size, channels]. The graph does the rest."
    )
    return {key: value for key, value in asdict(how).items() if key != "invert"} | {"steps": steps}


class _Graph(nn.Module):
    def __init__(self, classifier: Predictor, with_novelty: bool) -> None:
        super().__init__()
        self.model, self.support = classifier.model_, classifier.taught_.support
        self.how, self.scale = classifier.preprocessing_, classifier.scale
        self.limits = classifier.taught_.calibration.limits if with_novelty else None
        self.outputs = ["probabilities", "novelty", "unknown"] if self.limits else ["probabilities"]
        if self.limits:
            _ = self.support.positions  # made now, and so a constant of the graph

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        inputs = as_input(rows)
        if isinstance(self.how, Rescaling):
            inputs = (inputs - inputs.new_tensor(self.how.offset or 0.0)) * self.how.scale
        elif self.how.invert:
            inputs = 1 - inputs
        features = self.model.embed(inputs)
        assert self.support.task
        logits = self.model.score(features[None], self.support.task)[0]
        probabilities = (logits * self.scale).softmax(1)
        if not self.limits:
            return (probabilities,)
        novelty = self.limits.novelty(self.support.signs_at_once(features))
        return probabilities, novelty, is_unknown(novelty)


def export(
    classifier: Predictor | str | Path,
    output: str | Path,
    overwrite: bool = False,
    novelty: bool | None = None,
) -> None:
    """Write a classifier, or the one saved in a directory, with class names and preprocessing.

    With `novelty`, the outputs `novelty` and `unknown` follow `probabilities`. That is the default
    unless the classifier was given a `checkpoint` or a `backbone`, and never saved.
    """
    file = Output(output, [".onnx"], overwrite)
    if isinstance(classifier, str | Path):
        classifier = Predictor.load(classifier, device="cpu", precision="float32")
    model, task = classifier.ready().model_, classifier.taught_.support.task
    how = (
        classifier.preprocessing_ if isinstance(classifier.preprocessing_, Preprocessing) else None
    )
    if novelty is None:
        novelty = bool(classifier.directory_) or not (classifier.checkpoint or classifier.backbone)
    if task is None or model.transductive:
        reason = "takes gradient steps on the support set" if task is None else "is transductive"
        raise InputError(
            f"{model.method} cannot be exported: it {reason}, and an exported graph scores "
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
    graph = _Graph(classifier, novelty).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (example.to(classifier.device_),),
                input_names=["images" if how else "features"],
                output_names=graph.outputs,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"{model.method} cannot be exported to ONNX: {cause}") from error
    assert program
    metadata = {
        "classes": classifier.classes_.tolist(),
        "coarse": classifier.coarse_,
        "above": classifier.taught_.taxonomy.above,
        "preprocessing": how and _in_words(how),
        "method": model.method,
    }
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})
    file.write(program.model_proto.SerializeToString())
