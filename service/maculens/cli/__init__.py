"""The `maculens` command. Each subcommand imports what it needs, and nothing else."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from maculens.bundle.runtime import Device
from maculens.errors import MaculensError, describe

app = typer.Typer(
    help="Retinal image analysis. For research use; not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Models = Annotated[
    Path | None,
    typer.Option(
        help="A bundle, or a folder of them.", envvar="MACULENS_MODELS", show_default="shipped"
    ),
]
DeviceFlag = Annotated[Device, typer.Option(envvar="MACULENS_DEVICE")]
Labels = Annotated[
    Path, typer.Option(help="A CSV file, a workbook, or a folder with a folder for each class.")
]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
OneBundle = Annotated[Path, typer.Argument(help="A bundle's folder, or 'fundus' or 'oct'.")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", help="A change to the recipe: schedule.epochs=5")
]
_OPTIONAL = (
    "python_calamine",
    "torch",
    "timm",
    "onnx",
    "onnxscript",
    "sklearn",
    "scipy",
    "matplotlib",
    "jinja2",
)


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    models: Models = None,
    device: DeviceFlag = "auto",
) -> None:
    """Serve the models over HTTP."""
    import uvicorn

    from maculens.api.app import create_app
    from maculens.api.audit import LOGGING
    from maculens.settings import Settings

    flags = {"host": host, "port": port, "models": models, "device": device}
    settings = Settings(**{k: v for k, v in flags.items() if v is not None})  # type: ignore[arg-type]
    # The access log would record URLs, and callers put patients' names in those.
    uvicorn.run(
        create_app(settings),
        host=settings.host,
        port=settings.port,
        access_log=False,
        log_config=LOGGING,
    )


@app.command()
def analyze(
    paths: Annotated[list[Path], typer.Argument(help="Image files, or folders to search.")],
    out: Annotated[
        Path | None, typer.Option(help="A .jsonl or .csv file. If it exists, the run resumes.")
    ] = None,
    format: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option(show_default="by the name of --out, else jsonl"),
    ] = None,
    overlays: Annotated[Path | None, typer.Option(help="A folder for each map, drawn.")] = None,
    modality: Literal["auto", "fundus", "oct"] = "auto",
    passes: int | None = None,
    maps: Literal["raw", "overlay", "none"] = "raw",
    explain: bool = False,
    histograms: bool = False,
    model: str | None = None,
    models: Models = None,
    device: DeviceFlag = "auto",
) -> None:
    """Analyse images with no server. Exits with 1 if any file could not be analysed."""
    from maculens.analyzer import Analyzer
    from maculens.cli.files import analyze_files, find_images
    from maculens.settings import Settings

    files = find_images(paths, overlays)
    if not files:
        raise typer.BadParameter("They hold no image.", param_hint="PATHS")
    limits = Settings(host="localhost").limits
    failures = analyze_files(
        Analyzer(models, device=device, limits=limits),
        files,
        {
            "modality": modality,
            "passes": passes,
            "maps": maps,
            "explain": explain,
            "histograms": histograms,
            "model": model,
        },
        out=out,
        as_csv=format == "csv" if format else bool(out and out.suffix.lower() == ".csv"),
        overlays=overlays,
    )
    raise typer.Exit(1 if failures else 0)


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(help="A TOML file, or a name such as 'fundus' or 'oct'.")
    ],
    labels: Labels,
    out: Out,
    split: Annotated[
        str | None, typer.Option(help="The split to report on.", show_default="test, else val")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(help="A bundle, 'fundus', 'oct' or a checkpoint to start from.")
    ] = None,
    teacher: Annotated[
        list[Path] | None, typer.Option(help="A checkpoint or bundle to distil from.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="A column to learn as a further class.")
    ] = None,
    lesion: Annotated[
        list[str] | None, typer.Option(help="A column to learn as a further lesion.")
    ] = None,
    changes: Changes = None,
) -> None:
    """Train, export, calibrate and evaluate a model. Run it again to resume."""
    from maculens_training.recipes.schema import read_recipe
    from maculens_training.stages import train_bundle

    folder = train_bundle(
        read_recipe(recipe, changes or ()),
        labels,
        out,
        report_split=split,
        start_from=start_from,
        teachers=teacher or (),
        classes=classes or (),
        lesions=lesion or (),
    )
    if folder:
        typer.echo(f"The bundle is in {folder}")


@app.command()
def calibrate(
    bundle: OneBundle,
    labels: Labels,
    out: Annotated[Path, typer.Option(help="A new folder for the new bundle.")],
    split: Annotated[
        str | None, typer.Option(help="The split to fit on.", show_default="val")
    ] = None,
    risk: Annotated[
        float | None,
        typer.Option(help="The share of diseased eyes that may be cleared.", show_default="0.01"),
    ] = None,
    rule: Annotated[
        Literal["risk", "percentile"] | None, typer.Option(show_default="the bundle's")
    ] = None,
) -> None:
    """Copy a bundle, with thresholds fitted on your own labels."""
    from maculens.validation.recalibration import calibrate_bundle

    changes = {k: v for k, v in {"disease_cleared": risk, "rule": rule}.items() if v is not None}
    calibrate_bundle(bundle, labels, out, split, changes).show()
    typer.echo(f"The bundle is in {out}")


@app.command()
def evaluate(
    bundle: OneBundle,
    labels: Labels,
    out: Out,
    split: Annotated[str, typer.Option(help="train, val or test.")] = "test",
) -> None:
    """Measure a bundle through the serving code, and write report.html and report.json."""
    from maculens.validation.report import evaluate_bundle

    evaluate_bundle(bundle, labels, split, out)
    typer.echo(f"The report is {out / 'report.html'}")


@app.command()
def compare(
    recipes: Annotated[list[str], typer.Argument(help="TOML files or recipe names.")],
    labels: Labels,
    out: Out,
    other: Annotated[Path | None, typer.Option(help="Labels from other sources.")] = None,
    folds: Annotated[int, typer.Option(min=2)] = 4,
    changes: Changes = None,
) -> None:
    """Cross-validate recipes by patient, and test their differences. Run it again to resume."""
    from maculens_training.comparison.summary import compare_recipes
    from maculens_training.recipes.schema import read_recipe

    chosen = [read_recipe(recipe, changes or ()) for recipe in recipes]
    for table in compare_recipes(chosen, labels, other, folds, out):
        table.show()


@app.command()
def openapi(
    postman: Annotated[bool, typer.Option(help="As a Postman collection.")] = False,
) -> None:
    """Print the OpenAPI description of the service."""
    from maculens.api.app import bare_app
    from maculens.api.postman import postman_collection

    description = bare_app().openapi()
    typer.echo(json.dumps(postman_collection(description) if postman else description, indent=2))


def main() -> None:
    try:
        app()
    except (MaculensError, OSError) as error:
        sys.exit(f"maculens: {error}")
    except ValidationError as error:
        sys.exit(f"maculens: {error.title}: {describe(error.errors())}")
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL:
            raise
        extras = "the 'train' extra to train, or 'reports' to calibrate and evaluate"
        sys.exit(f"maculens: {error.name} is missing. Install {extras}.")
