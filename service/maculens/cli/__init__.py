"""The `maculens` command. Each subcommand imports what it needs, and nothing else."""

import json
import logging.config
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from maculens.audit import LOGGING, keep_warnings_quiet, logger
from maculens.bundle.runtime import Device
from maculens.errors import MaculensError, OutOfTime, PacsNotConfigured, describe
from maculens.notices import notice

app = typer.Typer(
    help="Retinal image analysis. For research use; not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Models = Annotated[
    str | None,
    typer.Option(
        help="Bundles, folders of them, or the shipped 'fundus' and 'oct', parted by commas.",
        envvar="MACULENS_MODELS",
        show_default="shipped",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", help="Which heading of the table holds a column: image='File name'"),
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
    workers: Annotated[int | None, typer.Option(show_default="one for each core")] = None,
) -> None:
    """Serve the models over HTTP."""
    from maculens.api.server import serve
    from maculens.settings import Settings

    flags = {"host": host, "port": port, "models": models, "device": device, "workers": workers}
    serve(Settings(**{k: v for k, v in flags.items() if v is not None}))  # type: ignore[arg-type]


@app.command()
def watch(
    once: Annotated[
        bool, typer.Option(help="Report what is there, and exit with 1 if any failed.")
    ] = False,
    settle: Annotated[
        float,
        typer.Option(
            min=0, help="Seconds for which a study must gain no image.", envvar="MACULENS_SETTLE"
        ),
    ] = 60,
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%d", "%Y%m%d"],
            help="The first study date.",
            show_default="all",
            envvar="MACULENS_SINCE",
        ),
    ] = None,
    modality: Annotated[
        list[str], typer.Option(help="What marks an eye study.", envvar="MACULENS_MODALITIES")
    ] = ["OP", "OPT"],  # noqa: B006
    metrics_port: Annotated[int | None, typer.Option(help="Serves Prometheus metrics.")] = None,
    models: Models = None,
    device: DeviceFlag = "auto",
) -> None:
    """Report each of the PACS's eye studies once it has stopped growing."""
    from prometheus_client import start_http_server

    from maculens.analyzer import Analyzer
    from maculens.pacs.watcher import Watcher
    from maculens.settings import Settings

    settings = Settings(gateway_auth=True)  # it takes no requests, so it needs no keys
    if not settings.pacs_url:
        raise PacsNotConfigured("No PACS is configured. Set MACULENS_PACS_URL.")
    logging.config.dictConfig(LOGGING)
    analyzer = Analyzer(models, device=device, threads=settings.threads, limits=settings.limits)
    for gap in analyzer.gaps:
        logger.warning(gap)
    watcher = Watcher(settings, analyzer, settle, f"{since:%Y%m%d}" if since else None, modality)
    if metrics_port:
        start_http_server(metrics_port, settings.host, watcher.registry)
    if once:
        raise typer.Exit(0 if watcher.run_once() else 1)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: watcher.stop.set())
    watcher.run()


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
    by_patient: Annotated[
        bool, typer.Option(help="Write a worklist: one CSV row for each study.")
    ] = False,
    reports: Annotated[
        Path | None, typer.Option(help="With --by-patient: a folder for each study's PDF.")
    ] = None,
    table: Annotated[
        Path | None, typer.Option(help="With --by-patient: each image's patient and eye.")
    ] = None,
    column: Columns = None,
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

    if by_patient and (overlays or format == "jsonl" or (out and out.suffix.lower() != ".csv")):
        raise typer.BadParameter(
            "It writes a .csv file, and PDFs with --reports.", param_hint="--by-patient"
        )
    if not by_patient and (reports or table or column):
        raise typer.BadParameter(
            "They need --by-patient.", param_hint="--reports, --table, --column"
        )
    files = find_images(paths, overlays)
    if not files:
        raise typer.BadParameter("They hold no image.", param_hint="PATHS")
    analyzer = Analyzer(models, device=device, limits=Settings(host="localhost").limits)
    for gap in analyzer.gaps:
        notice(gap)
    options = {
        "modality": modality,
        "passes": passes,
        "maps": maps,
        "explain": explain,
        "histograms": histograms,
        "model": model,
    }
    if by_patient:
        from maculens.cli.worklist import write_worklist

        asked = analyzer.check_options(options)
        failures = write_worklist(
            analyzer, files, asked, table=table, columns=_meanings(column), out=out, reports=reports
        )
    else:
        as_csv = format == "csv" if format else bool(out and out.suffix.lower() == ".csv")
        failures = analyze_files(
            analyzer, files, options, out=out, as_csv=as_csv, overlays=overlays
        )
    raise typer.Exit(1 if failures else 0)


def _meanings(columns: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in columns or ()):
        raise typer.BadParameter("Write it as NAME=HEADING.", param_hint="--column")
    return dict(each.split("=", 1) for each in columns or ())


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
    quality: Annotated[
        Path | None, typer.Option(help="A table of further images, graded for quality.")
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(help="For the prepared pictures.", show_default="OUT/cache")
    ] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="Stop after this time.")] = None,
    column: Columns = None,
    changes: Changes = None,
) -> None:
    """Train, export, calibrate and evaluate a model. Run it again to resume."""
    from maculens.datasets.artefacts import Deadline

    deadline = Deadline(minutes)

    from maculens_training.data.index import Tables
    from maculens_training.recipes.schema import read_recipe
    from maculens_training.stages import train_bundle

    try:
        folder = train_bundle(
            read_recipe(recipe, changes or ()),
            Tables(labels, quality, cache, _meanings(column), classes or (), lesion or ()),
            out,
            report_split=split,
            start_from=start_from,
            teachers=teacher or (),
            deadline=deadline,
        )
    except OutOfTime:
        typer.echo("The time is up, and the work so far is saved. Run the same command to go on.")
    else:
        if folder:
            typer.echo(f"The bundle is in {folder}")


@app.command()
def calibrate(
    bundle: OneBundle,
    labels: Labels,
    out: Annotated[Path, typer.Option(help="A new folder for the new bundle.")],
    split: Annotated[
        str | None, typer.Option(help="The split to fit on, or all.", show_default="val")
    ] = None,
    risk: Annotated[
        float | None,
        typer.Option(
            help="The share of diseased eyes that may be cleared.", show_default="the bundle's"
        ),
    ] = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(
            min=0.01,
            max=1,
            help="An operating point from the report: the share of diseased patients not to clear.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="The --out of evaluate, to use its predictions again.")
    ] = None,
    column: Columns = None,
    rule: Annotated[
        Literal["risk", "percentile"] | None, typer.Option(show_default="the bundle's")
    ] = None,
) -> None:
    """Copy a bundle, with thresholds fitted on your own labels."""
    from maculens.validation.site import calibrate_bundle

    if sensitivity and (risk or rule):
        raise typer.BadParameter(
            "It takes the place of --risk and --rule.", param_hint="--sensitivity"
        )
    asked = {"disease_cleared": risk, "rule": rule, "sensitivity": sensitivity}
    changes = {name: value for name, value in asked.items() if value is not None}
    calibrate_bundle(
        bundle, labels, out, split, changes, columns=_meanings(column), report=report
    ).show()
    typer.echo(f"The bundle is in {out}")


@app.command()
def evaluate(
    bundle: OneBundle,
    labels: Labels,
    out: Out,
    split: Annotated[
        str | None,
        typer.Option(
            help="train, val, test or all.", show_default="test, or all if there is no split"
        ),
    ] = None,
    prevalence: Annotated[
        float | None,
        typer.Option(
            min=0.0001,
            max=0.9999,
            help="The share of your patients with disease.",
            show_default="the table's",
        ),
    ] = None,
    column: Columns = None,
) -> None:
    """Measure a bundle through the serving code, and write report.html and report.json."""
    from maculens.validation.site import evaluate_bundle

    evaluate_bundle(bundle, labels, split, out, columns=_meanings(column), prevalence=prevalence)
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
    keep_warnings_quiet()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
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
