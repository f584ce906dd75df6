"""Find the images, analyse them on every core, and write the results in order."""

import base64
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from rich.console import Console
from rich.progress import Progress

from maculens.analysis.results import Analysis, Problem
from maculens.analyzer import Analyzer
from maculens.cli.records import Csv, Done, JsonLines, resume
from maculens.datasets.artefacts import file_hash
from maculens.errors import RequestError, UnreadableFile
from maculens.imaging.folders import files_below, is_image
from maculens.imaging.source import Limits
from maculens.notices import notice
from maculens.parallel import OrderedPool


def find_images(paths: list[Path], excluded: Path | None) -> list[Path]:
    """The named files, and the images below the named folders. It says what it passes over."""
    below = [each for path in paths if path.is_dir() for each in files_below(path)]
    others = {path for path in below if not is_image(path)}
    if kinds := Counter(path.suffix.lower() or "no extension" for path in others):
        listed = ", ".join(f"{count} {printable(kind)}" for kind, count in kinds.most_common(8))
        notice(f"Passed over, since they are no pictures by name or content: {listed}.")
    found = [*(p for p in paths if not p.is_dir()), *(p for p in below if p not in others)]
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
    if overlays or as_csv:
        options = options | {"maps": "overlay" if overlays else "none"}
    unusual = urlencode(analyzer.check_options(options).model_dump(exclude_defaults=True))
    layout = Csv(findings, unusual) if as_csv else JsonLines(unusual)
    named = {printable(path): path for path in files}

    def is_stale(record: Done) -> bool:
        path = named.get(record.name)
        return bool(path) and not (path and path.is_file() and file_hash(path) == record.sha256)

    done = resume(out, layout, {bundle.sha256 for bundle in bundles}, is_stale) if out else set()
    files = [path for path in files if printable(path) not in done]

    def work(path: Path) -> Analysis | Problem:
        try:
            analysis = analyzer.analyze(read_file(path, analyzer.limits), **options)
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
        outcomes = zip(files, OrderedPool(analyzer.callers, "files").map(work, files), strict=True)
        for path, outcome in progress.track(outcomes, len(files), description="Analysing"):
            if isinstance(outcome, Problem):
                failures += 1
                console.print(f"{printable(path)}: {outcome.detail}")
            print(layout.line(printable(path), outcome), end="", file=output, flush=True)
    return failures


def printable(path: Path | str) -> str:
    """Printable and on one line, whatever bytes the file system allowed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(path))


def read_file(path: Path, limits: Limits) -> bytes:
    try:
        limits.check_bytes(path.stat().st_size, volume=True)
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
