"""One file's way through Maculens: decode, route, read each frame, decide, render."""

import hashlib
import os
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from maculens.analysis.decisions import diagnose, merge_referrals, refer, refer_unread
from maculens.analysis.frames import FrameReading, Stage, read_frame
from maculens.analysis.results import Analysis, ModelIdentity, Options, SourceImage
from maculens.analysis.routing import apparent_modality
from maculens.analysis.volume import Volume
from maculens.bundle.model import Bundle, open_bundles
from maculens.bundle.runtime import Device, Runtime
from maculens.bundle.vocabulary import Vocabulary
from maculens.documents.maps import render_preview
from maculens.documents.rendering import render
from maculens.errors import InvalidOption, describe
from maculens.imaging.decoding import open_source
from maculens.imaging.source import Limits, Picture, Source
from maculens.parallel import Crew

PREVIEW_SIDE = 2048
_KINDS = {"fundus": "a colour fundus photograph", "oct": "a greyscale OCT B-scan"}


class Analyzer:
    """The service's answers without a server. One instance serves many threads."""

    def __init__(
        self,
        models: str | os.PathLike[str] | None = None,
        *,
        device: Device = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
        batching: bool = False,
    ) -> None:
        self._runtime = Runtime(device, threads, batching=batching)
        self.bundles = open_bundles(Path(models) if models else None, self._runtime)
        self.limits = limits or Limits()
        on_gpu = any(bundle.device == "cuda" for bundle in self.bundles.values())
        self.callers = self._runtime.threads * (2 if on_gpu else 1)
        """How many threads keep the cores busy: one that waits for a GPU leaves its core idle."""
        self._frame_crew = Crew(self.callers, "frames")

    def analyze(self, image: bytes | str | os.PathLike[str], **options: Any) -> Analysis:
        """Analyse a file or its bytes. The options are the query parameters of /v1/analyze."""
        asked = self.check_options(options)
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        return self.read(open_source(data, self.limits), asked)

    def read(self, source: Source, asked: Options, stage: Stage = nullcontext) -> Analysis:
        """Analyse an opened file, with options that have been checked."""
        with self._runtime.reading():
            return self._read(source, asked, stage)

    def _read(self, source: Source, asked: Options, stage: Stage) -> Analysis:
        if source.laterality and asked.laterality not in (None, source.laterality):
            raise InvalidOption("laterality: it contradicts the DICOM tag. Leave it out.")
        if source.unsupported:
            detail = f"This is not {' or '.join(_KINDS.values())}. {source.unsupported}"
            return _unsupported("dicom_tags", detail, _identity(source, source, asked))
        pictures = source.frames()
        with stage("decode"):
            first = next(pictures)
        known = _identity(source, first, asked)
        known["preview"] = render_preview(first, PREVIEW_SIDE) if asked.preview else None
        modality = apparent_modality(first.image)
        bundle = self.bundles[asked.model] if asked.model else self.default_bundle(modality)
        for wanted in (source.modality, asked.modality, bundle and bundle.manifest.modality):
            if wanted and wanted not in ("auto", modality):
                detail = f"The picture is not {_KINDS[wanted]}, as the request or its tags say."
                return _unsupported("modality", detail, known)
        if bundle is None:
            detail = f"The picture could only be {_KINDS[modality]}, and no model here reads those."
            return _unsupported("modality", detail, known)
        if modality == "fundus" and source.count > 1:
            detail = "The file holds several colour pictures. Send each in a file of its own."
            return _unsupported("several_photographs", detail, known)
        if asked.explain and not bundle.explains:
            raise InvalidOption("explain: this model has no relevance graph. Use its maps.")

        def read_one(numbered: tuple[int, Picture]) -> FrameReading:
            with self._runtime.reading():
                return read_frame(*numbered, bundle, asked, stage)

        frames = enumerate(chain([first], pictures), 1)
        readings = (
            self._frame_crew.map(read_one, frames) if source.count > 1 else map(read_one, frames)
        )
        volume = Volume(readings, source.count, bundle.manifest.vocabulary, previews=asked.preview)
        with stage("render"):
            return _conclude(volume, bundle, asked, known)

    def default_bundle(self, modality: str) -> Bundle | None:
        """The bundle that is named after the modality, else the first of that modality."""
        fitting = [b for b in self.bundles.values() if b.manifest.modality == modality]
        return min(fitting, key=lambda b: b.manifest.name != modality, default=None)

    def vocabulary_of(self, analysis: Analysis) -> Vocabulary | None:
        return self.bundles[analysis.model.name].manifest.vocabulary if analysis.model else None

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
        return asked


def _identity(source: Source, size: Source | Picture, asked: Options) -> dict[str, Any]:
    uid = source.header and source.header.get("SOPInstanceUID")
    return {
        "laterality": source.laterality or asked.laterality,
        "source": SourceImage(
            sha256=hashlib.sha256(source.data).hexdigest(),
            width=size.width,
            height=size.height,
            sop_instance_uid=str(uid) if uid else None,
        ),
    }


def _unsupported(cause: str, detail: str, known: dict[str, Any]) -> Analysis:
    referral = refer_unread("unsupported")
    return Analysis(status="unsupported", cause=cause, detail=detail, referral=referral, **known)


def _conclude(volume: Volume, bundle: Bundle, asked: Options, known: dict[str, Any]) -> Analysis:
    manifest, vocabulary, count = bundle.manifest, bundle.manifest.vocabulary, len(volume.frames)
    failed = volume.refusal()
    known["model"] = ModelIdentity(
        name=manifest.name, version=manifest.version, sha256=bundle.sha256
    )
    if failed and failed.status == "unsupported":
        return _unsupported(failed.cause, failed.detail, known)
    single = "photograph" if manifest.modality == "fundus" else "b_scan"
    known |= {"modality": manifest.modality, "scope": "volume" if count > 1 else single}
    known["frames"] = volume.frames if count > 1 else None
    unread = [refer_unread("ungradable")] if volume.incomplete else []
    if failed:
        return Analysis(
            status="ungradable",
            cause=failed.cause,
            detail=failed.detail,
            referral=unread[0],
            **known,
        )
    findings, explanation = render(volume, bundle, asked)
    return Analysis(
        status="ok",
        passes=next(iter(volume.evidence.values())).passes,
        diagnosis=diagnose(findings, vocabulary),
        classes={name: findings[name] for name in vocabulary.classes},
        lesions={name: findings[name] for name in vocabulary.lesions},
        not_assessed=list(vocabulary.not_assessed),
        referral=merge_referrals([refer(findings, vocabulary), *unread]),
        explanation=explanation,
        deciding_frames=volume.deciding if count > 1 else None,
        **known,
    )
