"""`fsz predict` and `fsz export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fsz
from fsz import progress
from fsz.cli.options import Overwrite, for_api, with_run_options
from fsz.cli.output import AsJson, console, line, print_json, stdout_kept_clean, table
from fsz.errors import InputError
from fsz.runtime.outputs import Output
from fsz.settings.request import MODEL_OPTIONS

if TYPE_CHECKING:
    from fsz.api.answers import Answer, Prediction
    from fsz.api.predictor import Predictor

Calibrate = Annotated[bool, typer.Option(help="Without it, probabilities are the head's own.")]
Saved = Annotated[Path | None, typer.Option(help="The classifier that `fsz fit` saved.")]
Support = Annotated[
    Path | None, typer.Option(help="Or labelled examples: a folder, an archive or a table.")
]


def _classifier(model: Path | None, support: Path | None, **options: Any) -> "Predictor":
    from fsz.api.predictor import Predictor

    if model and (support or options.get("checkpoint")):
        raise InputError(
            "--model holds a model and its support set, so leave out --support and --checkpoint. "
            "`fsz fit PHOTOS --model` adds photos to it."
        )
    if model:
        return Predictor.load(model, **options)
    if support:
        return Predictor(**options).fit(support)
    return Predictor(**options).ready()


@with_run_options(*MODEL_OPTIONS)
def predict(
    images: Annotated[list[Path], typer.Argument(help="Images, or folders or archives of them.")],
    model: Saved = None,
    support: Support = None,
    output: Annotated[Path | None, typer.Option(help="Write the answers to this .csv.")] = None,
    overwrite: Overwrite = False,
    top: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 3,
    confidence: Annotated[
        float | None,
        typer.Option(help="Also give the most specific answer that is so probable, such as 0.95."),
    ] = None,
    calibrate: Calibrate = True,
    balanced_queries: Annotated[
        bool, typer.Option("--balanced-queries", help="Promise about as many images of each class.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Classify images, with a saved classifier or with a few labelled examples of each class."""
    from fsz.data.queries import Paths
    from fsz.report.spreadsheet import as_csv

    if absent := [path for path in images if not path.exists()]:
        raise InputError(f"There is no image or folder '{absent[0]}'.")
    file = Output(output, [".csv"], overwrite) if output else None
    fsz.tune_allocator()
    with stdout_kept_clean(), progress.showing():
        chosen = for_api(options) | {"balanced_queries": balanced_queries, "calibrate": calibrate}
        classifier = _classifier(model, support, **chosen)
        judged = classifier.judge(Paths(images), top, confidence)
    predictions = [prediction for prediction, _ in judged]
    if file:
        file.write(as_csv([_flat(*each) for each in judged]))
    if as_json:
        print_json([_nested(*each) for each in judged])
        return
    if file:
        line(f"Wrote {output}, with {len(predictions):,} images.")
    else:
        sure = () if confidence is None else (f"{100 * confidence:g}% sure",)
        header = ("Image", *sure, "Class", "Probability", "Novelty", "Next")
        console.print(table(header, (_row(*each) for each in judged)))
    if unknown := sum(bool(each.unknown) for each in predictions):
        line(
            f"Unknown: {unknown:,}. With a novelty above 1, an image is probably of no known class."
        )
    if classifier.model_.transductive:
        line("This method is transductive: each prediction depends on the other images.")


def _nested(prediction: "Prediction", answer: "Answer | None") -> dict[str, Any]:
    record = prediction._asdict() | {"top": [guess._asdict() for guess in prediction.top]}
    return record | {"answer": answer._asdict()} if answer else record


def _flat(prediction: "Prediction", answer: "Answer | None") -> dict[str, Any]:
    record = prediction._asdict()
    for place, guess in enumerate(record.pop("top")[1:], 2):
        record |= {f"label_{place}": guess.label, f"probability_{place}": guess.probability}
    if answer:
        record |= {
            "answer": answer.name,
            "answer_is_class": answer.is_class,
            "answer_probability": answer.probability,
        }
    return record


def _row(found: "Prediction", answer: "Answer | None") -> tuple[str, ...]:
    name = f"{found.label} ({found.coarse})" if found.coarse else str(found.label)
    return (
        found.path,
        *([str(answer)] if answer else []),
        f"unknown; nearest {name}" if found.unknown else name,
        "–" if found.unknown else f"{found.probability:.1%}",
        "–" if found.novelty is None else f"{found.novelty:.2f}",
        ", ".join(f"{guess.label} {guess.probability:.1%}" for guess in found.top[1:]),
    )


@with_run_options(*(name for name in MODEL_OPTIONS if name not in ("device", "precision")))
def export(
    output: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    model: Saved = None,
    support: Support = None,
    calibrate: Calibrate = True,
    novelty: Annotated[
        bool | None, typer.Option(help="Give `novelty` and `unknown` too. Default: with --model.")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write a classifier as one ONNX file."""
    Output(output, [".onnx"], overwrite)  # refused now, and not after the embedding
    with progress.showing():
        chosen = for_api(options) | {
            "device": "cpu",
            "precision": "float32",
            "calibrate": calibrate,
        }
        classifier = _classifier(model, support, **chosen)
        fsz.export(classifier, output, overwrite, novelty)
    line(f"Wrote {output}, with {len(classifier.classes_)} classes.")
