"""`make gpu-check`: the checks that need a card. It exits with 1 if a check fails.

Usage: python benchmarks/gpu.py FOLDER_OF_JPEGS PYTHON_OF_THE_PEERS LABEL_TABLE...
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime

from clients import closed_loop
from maculens import Analysis, Analyzer
from maculens.bundle.runtime import CUDA_PROVIDER, ROWS, usable_cores
from maculens.bundle.sampling import dropout_masks
from maculens.datasets.sheets import read_sheet
from maculens.imaging.preparation import Prepared
from served import MODELS, answered, serve, serve_peer, table

TOLERANCE = 0.01
CLIENTS = (1, 8, 64)
CORES = usable_cores()


def stays_on_the_card(analyzer: Analyzer, scratch: Path) -> bool:
    strays = 0
    for name, bundle in analyzer.bundles.items():
        steps = bundle.manifest.preprocessing
        pixels = np.zeros((steps.height, steps.width, len(steps.mode)), np.uint8)
        tensors = bundle.encode(Prepared(pixels, (0, 0, 1, 1))) | dropout_masks(
            bundle.manifest.sampling, 0, 100
        )
        for graph in ("trunk.onnx", "head.onnx"):
            options = onnxruntime.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, str(scratch / name)
            if graph == "trunk.onnx":
                options.add_free_dimension_override_by_name(ROWS, 1)
            session = onnxruntime.InferenceSession(MODELS / name / graph, options, [CUDA_PROVIDER])
            session.run(None, {each.name: tensors[each.name] for each in session.get_inputs()})
            events = json.loads(Path(session.end_profiling()).read_text())
            nodes = [event["args"] for event in events if "provider" in event["args"]]
            on_cpu = [node["op_name"] for node in nodes if node["provider"] != CUDA_PROVIDER[0]]
            print(f"{name}/{graph}: {len(nodes)} nodes, on the CPU: {on_cpu or 'none'}")
            strays += len(on_cpu) if nodes else 1
    return not strays


def agrees_with_the_cpu(analyzer: Analyzer, labels: Path) -> bool:
    sheet, reference = read_sheet(labels), Analyzer(device="cpu")
    paths = [
        sheet.folder / row.cells["image"] for row in sheet.rows if row.cells["split"] == "test"
    ]
    with ThreadPoolExecutor(CORES) as pool:
        pairs = [
            *zip(pool.map(analyzer.analyze, paths), pool.map(reference.analyze, paths), strict=True)
        ]
    worst = max(
        abs(finding.probability - cpu.findings[name].probability)
        for gpu, cpu in pairs
        for name, finding in gpu.findings.items()
        if name in cpu.findings
    )
    differing = [cpu for gpu, cpu in pairs if _decisions(gpu) != _decisions(cpu)]
    clear = [analysis for analysis in differing if not _near_a_threshold(analysis)]
    print(
        f"{labels}: {len(pairs)} images, largest difference {worst:.4f}, other decisions in "
        f"{len(differing)}, of which {len(clear)} away from a threshold"
    )
    return worst <= TOLERANCE and not clear


def _decisions(analysis: Analysis) -> object:
    flags = [(finding.present, finding.uncertain) for finding in analysis.findings.values()]
    return analysis.status, analysis.referral, flags


def _near_a_threshold(analysis: Analysis) -> bool:
    return any(
        min(abs(f.confidence - f.threshold), abs(f.probability - (f.cutoff or 0.5))) <= TOLERANCE
        for f in analysis.findings.values()
    )


def speeds(folder: Path, python: Path) -> Iterator[list[str]]:
    replicas = max(CORES // 2, 1)
    alone = {"MACULENS_DEVICE": "cuda", "MACULENS_WORKERS": "1", "MACULENS_THREADS": "2"}
    peer = (python, "ordinary", MODELS / "fundus")
    setups = {
        "Maculens, one command": [serve(MACULENS_DEVICE="cuda")],
        f"Maculens, {replicas} replicas": [serve(**alone) for _ in range(replicas)],
        f"LitServe, {CORES} workers": [serve_peer("LitServe", *peer, CORES, "cuda")],
    }
    files: list[bytes] = []
    for name, launches in setups.items():
        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            servers = list(pool.map(stack.enter_context, launches))
            files = files or answered(folder, servers[0])["fundus"]
            closed_loop(
                servers, files, max(CLIENTS), 6, reconnect=True
            )  # each worker plans its kernels
            tallies = [closed_loop(servers, files, clients, 4) for clients in CLIENTS]
            yield [name, *(f"{t.rate():.0f}/s, {t.ms(50):.0f}, {t.ms(99):.0f}" for t in tallies)]


def trains_on_the_card(labels: Path, scratch: Path) -> bool:
    """With the recipe that the table's folder is named after."""
    changes = ("schedule.epochs=1", "schedule.compile=false", "network.pretrained=false")
    command = [
        sys.executable,
        "-m",
        "maculens",
        "compare",
        f"{labels.parent.name}-base",
        "--folds=2",
    ]
    command += [f"--labels={labels}", f"--out={scratch}", *(f"--set={c}" for c in changes)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(*(line for line in output.splitlines() if "Training on" in line), sep="\n")
    return "Training on cuda" in output


def main(folder: Path, python: Path, *tables: Path) -> None:
    subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    analyzer = Analyzer(device="cuda")
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            stays_on_the_card(analyzer, Path(scratch)),
            *(agrees_with_the_cpu(analyzer, labels) for labels in tables),
        ]
        header = [f"{clients} clients: rate, p50 and p99 in ms" for clients in CLIENTS]
        table(["Server", *header], speeds(folder, python))
        passed.append(trains_on_the_card(tables[0], Path(scratch)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
