"""`fsz predict` and `fsz export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fsz
from fsz import progress
from fsz.cli.options import Overwrite, for_api, with_run_options
from fsz.cli.output import AsJson, console, line, print_json, stdout_kept_clean, table
from fsz.errors import InputError
from fsz.runtime.outputs import Output
from fsz.settings.request import MODEL_OPTIONS

Support = Annotated[Path, typer.Option(help="Labelled examples: a folder, an archive or a table.")]


@with_run_options(*MODEL_OPTIONS)
def predict(
    images: Annotated[list[Path], typer.Argument(help="Images, or folders or archives of them.")],
    support: Support,
    top: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 3,
    balanced_queries: Annotated[
        bool, typer.Option("--balanced-queries", help="Promise about as many images of each class.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Classify images, given a few labelled examples of each class."""
    from fsz.api.predictor import Predictor
    from fsz.data.queries import Paths

    if absent := [path for path in images if not path.exists()]:
        raise InputError(f"There is no image or folder '{absent[0]}'.")
    fsz.tune_allocator()
    with stdout_kept_clean(), progress.showing():
        classifier = Predictor(**for_api(options), balanced_queries=balanced_queries)
        classifier.fit(support)
        queries = classifier.queries(Paths(images))
        guessed = classifier.top_k(queries, top)
    pairs = list(zip(queries.names, guessed, strict=True))
    if as_json:
        print_json(
            [
                {"path": name, **guesses[0]._asdict(), "top": [g._asdict() for g in guesses]}
                for name, guesses in pairs
            ]
        )
        return
    rows = [
        (
            name,
            f"{best.label} ({best.coarse})" if best.coarse else best.label,
            f"{best.probability:.1%}",
            ", ".join(f"{guess.label} {guess.probability:.1%}" for guess in others),
        )
        for name, (best, *others) in pairs
    ]
    console.print(table(("Image", "Class", "Probability", "Next"), rows))
    if classifier.model_.transductive:
        line("This method is transductive: each prediction depends on the other images.")


@with_run_options(*(name for name in MODEL_OPTIONS if name not in ("device", "precision")))
def export(
    support: Support,
    output: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write a model and its support set as one ONNX file."""
    Output(output, [".onnx"], overwrite)  # refused now, and not after the embedding
    with progress.showing():
        classifier = fsz.Classifier(**for_api(options), device="cpu", precision="float32")
        classifier.fit(support)
        fsz.export(classifier, output, overwrite)
    line(f"Wrote {output}, with {len(classifier.classes_)} classes.")
