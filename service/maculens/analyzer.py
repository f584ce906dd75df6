"""One image's way through Maculens: decode, route, prepare, infer, decide, render."""

import hashlib
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from maculens.errors import InvalidOption, describe
from maculens.imaging.decoding import MAX_PIXELS, Picture, decode
from maculens.imaging.preparation import prepare
from maculens.inference.bundle import Bundle, open_bundles
from maculens.inference.decisions import decide_findings, diagnose, refer, refer_unread
from maculens.inference.maps import Canvas, render_map
from maculens.inference.routing import apparent_modality
from maculens.inference.runtime import Device, Runtime
from maculens.inference.sampling import to_probabilities
from maculens.results import Analysis, ModelIdentity, Options, SourceImage

_KINDS = {"fundus": "a colour fundus photograph", "oct": "a greyscale OCT B-scan"}


class Analyzer:
    """The service's answers without a server. One instance serves many threads."""

    def __init__(
        self,
        models: str | os.PathLike[str] | None = None,
        *,
        device: Device = "auto",
        threads: int | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self.bundles = open_bundles(Path(models) if models else None, Runtime(device, threads))
        self.max_pixels = max_pixels

    def analyze(self, image: bytes | str | os.PathLike[str], **options: Any) -> Analysis:
        """Analyse a file or its bytes. The options are the query parameters of /v1/analyze."""
        asked = self.check_options(options)
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        picture = decode(data, max_pixels=self.max_pixels)
        digest = hashlib.sha256(data).hexdigest()
        known: dict[str, Any] = {
            "source": SourceImage(sha256=digest, width=picture.width, height=picture.height),
            "laterality": asked.laterality,
        }
        modality = apparent_modality(picture.image)
        wanted = self.bundles[asked.model].manifest.modality if asked.model else asked.modality
        bundle = self.bundles[asked.model] if asked.model else self.default_bundle(modality)
        if wanted not in ("auto", modality):
            detail = f"The picture is not {_KINDS[wanted]}, which is what was asked for."
        elif bundle is None:
            detail = f"The picture could only be {_KINDS[modality]}, and no model here reads those."
        else:
            return _read(picture, bundle, asked, known)
        referral = refer_unread("unsupported")
        return Analysis(
            status="unsupported", cause="modality", detail=detail, referral=referral, **known
        )

    def default_bundle(self, modality: str) -> Bundle | None:
        """The bundle that is named after the modality, else the first of that modality."""
        fitting = [b for b in self.bundles.values() if b.manifest.modality == modality]
        return min(fitting, key=lambda b: b.manifest.name != modality, default=None)

    def check_options(self, options: dict[str, Any]) -> Options:
        try:
            asked = Options.model_validate(options)
        except ValidationError as error:
            raise InvalidOption(describe(error.errors())) from None
        if asked.model is not None:
            if asked.model not in self.bundles:
                raise InvalidOption(f"model: must be one of {', '.join(self.bundles)}")
            if asked.modality not in ("auto", self.bundles[asked.model].manifest.modality):
                raise InvalidOption("model: it does not read the modality that was asked for")
        if asked.explain:
            raise InvalidOption("explain: no model here has a relevance graph. Use the maps.")
        return asked


def _read(picture: Picture, bundle: Bundle, asked: Options, known: dict[str, Any]) -> Analysis:
    manifest, vocabulary = bundle.manifest, bundle.manifest.vocabulary
    prepared = prepare(picture, manifest.preprocessing)
    encoded = bundle.encode(prepared.pixels)
    check = bundle.failed_check(encoded)
    known["model"] = ModelIdentity(
        name=manifest.name, version=manifest.version, sha256=bundle.sha256
    )
    if not check or check.status != "unsupported":
        known["modality"] = manifest.modality
        known["scope"] = "photograph" if manifest.modality == "fundus" else "b_scan"
    if check:
        referral = refer_unread(check.status)
        return Analysis(
            status=check.status, cause=check.cause, detail=check.detail, referral=referral, **known
        )

    samples = bundle.sample(encoded, asked.passes or 0)
    passes = min(asked.passes or manifest.sampling.passes, len(samples.logits))
    probabilities = to_probabilities(samples.logits, manifest)
    findings = decide_findings(probabilities, manifest, passes=passes, histograms=asked.histograms)
    if asked.maps != "none":
        canvas = Canvas(picture) if asked.maps == "overlay" else None
        for name, cells in samples.maps.items():
            finding = findings[name]
            finding.map = render_map(cells, prepared.box, present=finding.present, canvas=canvas)
    return Analysis(
        status="ok",
        passes=passes,
        diagnosis=diagnose(findings, vocabulary),
        classes={name: findings[name] for name in vocabulary.classes},
        lesions={name: findings[name] for name in vocabulary.lesions},
        not_assessed=list(vocabulary.not_assessed),
        referral=refer(findings, vocabulary),
        **known,
    )
