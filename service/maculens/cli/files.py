"""Find the images, analyse them on every core, and write the results in order."""

import base64
import hashlib
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from maculens.analysis.results import Analysis, Problem
from maculens.analyzer import Analyzer
from maculens.cli.records import Csv, JsonLines, resume
from maculens.errors import RequestError, UnreadableFile
from maculens.imaging.folders import images_below
from maculens.parallel import Crew

Outcome = Analysis | Problem | None  # None: an earlier run has done it


def find_images(paths: list[Path], excluded: Path | None) -> list[Path]:
    """The named files, and the images below the named folders."""
    found = [each for path in paths for each in (images_below(path) if path.is_dir() else [path])]
    skipped = excluded.resolve() if excluded else None
    return [path for path in dict.fromkeys(found) if not _is_overlay(path, skipped)]


def _is_overlay(path: Path, folder: Path | None) -> bool:
    return path.name.endswith(".overlay.jpg") and path.resolve().parent == folder


def analyze_files(
    analyzer: Analyzer,
    files: list[Path],
    options: dict[str, Any],
    *,
    out: Path | None,
    as_csv: bool,
    overlays: Path | None,
) -> int:
    """Returns how many files failed."""
    bundles = analyzer.bundles.values()
    findings = (name for bundle in bundles for name in bundle.manifest.vocabulary.findings)
    layout = Csv(findings) if as_csv else JsonLines()
    if overlays or as_csv:
        options = options | {"maps": "overlay" if overlays else "none"}
    analyzer.check_options(options)
    done = resume(out, layout, {bundle.sha256 for bundle in bundles}) if out else set()

    def work(path: Path) -> Outcome:
        try:
            data = _read(path, analyzer)
            if done and (_name(path), hashlib.sha256(data).hexdigest()) in done:
                return None
            analysis = analyzer.analyze(data, **options)
        except RequestError as error:
            return Problem.of(error)
        if overlays:
            _move_overlays(analysis, overlays / f"{path.stem[:100]}-{analysis.source.sha256[:8]}")
        return analysis

    failures = 0
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    hidden = not console.is_terminal or (not out and sys.stdout.isatty())
    with (
        out.open("a", encoding="utf-8", newline="\n") if out else nullcontext(sys.stdout) as output,
        Progress(console=console, disable=hidden, redirect_stdout=False) as progress,
    ):
        output.write("" if out else layout.header)
        outcomes = zip(files, Crew(analyzer.callers, "files").map(work, files), strict=True)
        for path, outcome in progress.track(outcomes, len(files), description="Analysing"):
            if isinstance(outcome, Problem):
                failures += 1
                console.print(f"{_name(path)}: {outcome.detail}")
            if outcome:
                print(layout.line(_name(path), outcome), end="", file=output, flush=True)
    return failures


def _name(path: Path) -> str:
    """Printable and on one line, whatever bytes the file system allowed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(path))


def _read(path: Path, analyzer: Analyzer) -> bytes:
    try:
        analyzer.limits.check_bytes(path.stat().st_size, volume=True)
        return path.read_bytes()
    except OSError as error:
        raise UnreadableFile(f"The file cannot be read: {error.strerror}.") from None


def _move_overlays(analysis: Analysis, prefix: Path) -> None:
    """From the result into files."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    maps = {name: finding.map for name, finding in analysis.findings.items()}
    for name, drawn in (maps | {"explanation": analysis.explanation}).items():
        if drawn and drawn.overlay:
            Path(f"{prefix}-{name}.overlay.jpg").write_bytes(base64.b64decode(drawn.overlay))
            drawn.overlay = None
