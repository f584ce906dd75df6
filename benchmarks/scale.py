"""The commands that read many files, at a usual size and at ten times that.

Usage: python benchmarks/scale.py FOLDER_OF_JPEGS FUNDUS_LABEL_TABLE
With MACULENS_PACS_URL set it also times `watch`. Give it an empty PACS: it stores test studies.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import studies
from served import answered, serve, table

VISITS, ROWS = 20, 300


def timed(*arguments: object) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "maculens", *map(str, arguments)]
    process, peak = (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        0,
    )
    while process.poll() is None:  # ru_maxrss would never be less than this process's own
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = int(found[1]) if found else peak
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return f"{time.perf_counter() - start:.1f} s, {peak / 1000:.0f} MB"


def runs(jpegs: Iterator[bytes], labels: Path, times: int, out: Path) -> Iterator[tuple[str, str]]:
    (clinic := out / "clinic").mkdir()
    for _ in range(VISITS * times):
        study, files = studies.visit([*islice(jpegs, 4)])
        for number, file in enumerate(files):
            (clinic / f"{study}-{number}.dcm").write_bytes(file)
        if "MACULENS_PACS_URL" in os.environ:
            studies.store(files)
    worklist = ("analyze", clinic, "--by-patient", "--out", out / "list.csv")
    yield f"Worklist of {VISITS} visits", timed(*worklist)
    yield "The same with PDFs", timed(*worklist, "--reports", out / "reports")
    if "MACULENS_PACS_URL" in os.environ:
        yield f"`watch --once` on {VISITS} new studies", timed("watch", "--once", "--settle=0")
        yield "Again, with nothing new", timed("watch", "--once", "--settle=0")
    with labels.open(newline="") as source, (out / "labels.csv").open("w", newline="") as target:
        rows = [row for row in csv.DictReader(source) if row["source"] == "odir"][: ROWS * times]
        writer = csv.DictWriter(target, [name for name in rows[0] if name != "split"], "", "ignore")
        writer.writeheader()
        writer.writerows(row | {"image": labels.parent.absolute() / row["image"]} for row in rows)
    common = ("fundus", "--labels", out / "labels.csv", "--split=all", "--out")
    yield f"`evaluate` on {ROWS} images", timed("evaluate", *common, out / "report")
    yield "`calibrate`", timed("calibrate", *common, out / "own")
    yield (
        "`calibrate --report`",
        timed("calibrate", *common, out / "again", "--report", out / "report"),
    )


def main(folder: Path, labels: Path) -> None:
    with serve() as server:
        jpegs = cycle(answered(folder, server)["fundus"])
    columns = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(dict(runs(jpegs, labels, times, Path(scratch))))
    usual, large = columns
    table(["With its start", "Usual", "Ten times that"], ([n, usual[n], large[n]] for n in usual))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
