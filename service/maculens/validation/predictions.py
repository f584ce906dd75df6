"""What a bundle's graphs say of labelled images. It is stored, since no threshold changes it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from maculens import __version__
from maculens.analysis.answer import answer
from maculens.analysis.decisions import Flags
from maculens.analysis.frames import judge
from maculens.analysis.results import Analysis, Options, SourceImage
from maculens.analysis.volume import Conclusion
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle, Samples
from maculens.bundle.sampling import Scores
from maculens.datasets.artefacts import NO_DEADLINE, Deadline, fingerprint, read_arrays, tabulate
from maculens.datasets.cases import Case, patient_weights
from maculens.imaging.header import Header
from maculens.imaging.photograph import fault_in
from maculens.imaging.source import Pixels, Refusal

_REFUSAL = TypeAdapter[Refusal | None](Refusal | None)


@dataclass(frozen=True)
class Predictions:
    cases: list[Case]
    logits: Scores
    """Images by passes by findings."""
    gate_scores: Scores
    refusals: list[Refusal | None]
    """Those that were plain before the model ran."""
    plain: Scores
    """The logits of one pass without dropout."""
    maps: Pixels
    """Images by maps by rows by columns, as they are served."""
    boxes: NDArray[np.int64]

    @cached_property
    def labels(self) -> Scores:
        return np.array([case.labels for case in self.cases])

    @cached_property
    def patients(self) -> NDArray[np.str_]:
        return np.array([case.patient for case in self.cases])

    @cached_property
    def weights(self) -> Scores:
        return patient_weights(self.cases)

    def analyses(self, manifest: Manifest) -> list[Analysis]:
        """What the service answers with these thresholds, without the maps."""
        asked, results = Options(), []
        for case, logits, scores, refusal in zip(
            self.cases, self.logits, self.gate_scores, self.refusals, strict=True
        ):
            verdict = judge(Samples(scores, logits, {}), manifest, asked, refusal)
            source = SourceImage(sha256=case.digest, width=0, height=0)
            results.append(answer(Conclusion(verdict), manifest, Header(), {"source": source}))
        return results

    def refused(self, manifest: Manifest) -> Flags:
        limits = [np.inf if check.status == "ok" else check.limit for check in manifest.gate]
        return np.asarray(
            (self.gate_scores > limits).any(1) | np.array([*map(bool, self.refusals)])
        )


def graphs_name(manifest: Manifest) -> str:
    """A hash of all that a bundle's predictions depend on. The refusals are this release's."""
    graphs = {name: value for name, value in manifest.checksums.items() if "relevance" not in name}
    sampling = manifest.sampling.model_dump(exclude={"caution"})
    return fingerprint(graphs, sampling, manifest.preprocessing, __version__)


def predict(
    bundle: Bundle, cases: list[Case], folder: Path, deadline: Deadline = NO_DEADLINE
) -> Predictions:
    """Run the trunk once on each image for which `folder` has no prediction by these graphs."""
    prefix = f"predict-{graphs_name(bundle.manifest)}"
    path = folder / f"{prefix}-{fingerprint([case.content for case in cases])}.npz"
    earlier = [] if path.exists() else [*map(read_arrays, folder.glob(f"{prefix}-*.npz"))]
    known = {str(c): (table, row) for table in earlier for row, c in enumerate(table["content"])}

    def work(case: Case) -> dict[str, ArrayLike]:
        if found := known.get(case.content):
            return {name: column[found[1]] for name, column in found[0].items()}
        prepared = case.prepared(bundle.manifest.preprocessing)
        encoded = bundle.encode(prepared)
        samples = bundle.sample(encoded)
        return {
            "content": case.content,
            "logits": samples.logits,
            "gate_scores": samples.gate_scores,
            "refusals": _REFUSAL.dump_json(fault_in(prepared, bundle.manifest.modality)),
            "plain": bundle.plain_logits(encoded),
            "maps": (np.array([*samples.maps.values()]) * 255).round().astype(np.uint8),
            "boxes": prepared.box,
        }

    table = tabulate(path, cases, work, "Predicting", deadline)
    refusals = [_REFUSAL.validate_json(bytes(text)) for text in table["refusals"]]
    names = ("logits", "gate_scores", "plain", "maps", "boxes")
    return Predictions(cases, refusals=refusals, **{name: table[name] for name in names})
