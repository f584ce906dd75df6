"""The `maculens` command. Each subcommand imports what it needs, and nothing else."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from maculens.errors import MaculensError, describe
from maculens.inference.runtime import Device

app = typer.Typer(
    help="Retinal image analysis. For research use; not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Labels = Annotated[Path, typer.Option(help="The label table, a CSV file.")]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
# The extra that brings each package which the service itself does without.
_EXTRAS = dict.fromkeys(("torch", "timm", "onnx", "onnxscript"), "train")
_EXTRAS |= dict.fromkeys(("sklearn", "scipy", "matplotlib", "jinja2"), "reports")


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    models: Annotated[
        Path | None, typer.Option(help="A bundle, or a folder of them.", show_default="shipped")
    ] = None,
    device: Annotated[Device | None, typer.Option(show_default="auto")] = None,
) -> None:
    """Serve the models over HTTP."""
    import uvicorn

    from maculens.api.app import create_app
    from maculens.settings import Settings

    flags = {"host": host, "port": port, "models": models, "device": device}
    settings = Settings(**{k: v for k, v in flags.items() if v is not None})  # type: ignore[arg-type]
    # The access log would record URLs, and callers put patients' names in those.
    uvicorn.run(create_app(settings), host=settings.host, port=settings.port, access_log=False)


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A TOML file, or 'fundus' or 'oct'.")],
    labels: Labels,
    out: Out,
    split: Annotated[
        str | None, typer.Option(help="The split to report on.", show_default="test, else val")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(help="A checkpoint to take weights from.")
    ] = None,
    teacher: Annotated[Path | None, typer.Option(help="A checkpoint to distil from.")] = None,
) -> None:
    """Train, export, calibrate and evaluate a model. Run it again to resume."""
    from maculens_training.pipeline import train_bundle
    from maculens_training.recipe import read_recipe

    folder = train_bundle(
        read_recipe(recipe), labels, out, report_split=split, start_from=start_from, teacher=teacher
    )
    typer.echo(f"The bundle is in {folder}")


@app.command()
def evaluate(
    bundle: Path,
    labels: Labels,
    out: Out,
    split: Annotated[str, typer.Option(help="train, val or test.")] = "test",
) -> None:
    """Measure a bundle through the serving code, and write report.html and report.json."""
    from maculens.evaluation.report import evaluate_bundle

    evaluate_bundle(bundle, labels, split, out)
    typer.echo(f"The report is {out / 'report.html'}")


@app.command()
def openapi() -> None:
    """Print the OpenAPI description of the service."""
    from maculens.api.app import bare_app

    typer.echo(json.dumps(bare_app().openapi(), indent=2))


def main() -> None:
    try:
        app()
    except MaculensError as error:
        sys.exit(f"maculens: {error}")
    except ValidationError as error:
        sys.exit(f"maculens: {error.title}: {describe(error.errors())}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"maculens: {error.name} is missing. Install the '{_EXTRAS[error.name]}' extra.")
