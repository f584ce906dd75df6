"""One file's way through Maculens: decode, recognise, prepare, infer, decide, render."""

import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, get_args

from maculens.analysis.answer import answer, unanswered
from maculens.analysis.frames import judge, refused
from maculens.analysis.results import Analysis, ModelIdentity, Options, SourceImage
from maculens.analysis.volume import Slice, Volume
from maculens.bundle.folders import open_bundles
from maculens.bundle.model import Bundle
from maculens.bundle.runtime import Device, Neighbours, Runtime
from maculens.bundle.vocabulary import Vocabulary
from maculens.documents.maps import Canvas, render_preview
from maculens.documents.rendering import add_maps
from maculens.errors import InvalidOption, valid_options
from maculens.imaging import photograph
from maculens.imaging.decoding import open_source
from maculens.imaging.header import Modality
from maculens.imaging.preparation import prepare
from maculens.imaging.recognition import recognise
from maculens.imaging.source import Limits, Picture, Refusal, Source
from maculens.parallel import Budget, OrderedPool

PREVIEW_SIDE, FRAME_PREVIEW_SIDE = 2048, 640
HASHED_ASIDE = 2_000_000  # bytes, from which hashing beside the decoder repays a thread
NO_MODEL = "no_model"
KINDS = {"fundus": "a colour fundus photograph", "oct": "an OCT B-scan"}
Stage = Callable[[str], AbstractContextManager[object]]
"""Wraps each named step of the work, to time it or to stop it."""
Canvases = dict[int, Canvas]
"""Small copies of the frames that a document shows, by their numbers."""


class Admission(Protocol):
    def taking(self, amount: int) -> AbstractContextManager[None]: ...


class Analyzer:
    """The service's answers without a server. One instance serves many threads."""

    def __init__(
        self,
        models: str | os.PathLike[str] | None = None,
        *,
        device: Device = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
        neighbours: Neighbours | None = None,
    ) -> None:
        self._runtime = Runtime(device, threads, neighbours)
        self.bundles = open_bundles(models, self._runtime)
        self.limits = limits or Limits()
        on_gpu = any(bundle.device == "cuda" for bundle in self.bundles.values())
        self.callers = self._runtime.threads * (2 if on_gpu else 1)
        """How many threads keep the cores busy: one that waits for a GPU leaves its core idle."""
        cores = neighbours.cores if neighbours else 0  # a lone volume has the whole machine
        self._frame_pool = OrderedPool(max(self.callers, cores), "frames")
        self._hashing = ThreadPoolExecutor(self.callers, "hashes")
        self.memory: Admission = Budget(self.limits.decoding_bytes)

    @property
    def gaps(self) -> list[str]:
        """A warning for each modality that no bundle here reads."""
        return [
            f"No model reads {modality} images, so they will go unread and clear nobody. "
            f"Add '{modality}' to --models, after a comma, for the shipped one."
            for modality in get_args(Modality)
            if not self.default_bundle(modality)
        ]

    def analyze(self, image: bytes | str | os.PathLike[str], **options: Any) -> Analysis:
        """Analyse a file or its bytes. The options are the query parameters of /v1/analyze."""
        asked = self.check_options(options)
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        return self.read(open_source(data, self.limits), asked)

    def read(
        self,
        source: Source,
        asked: Options,
        stage: Stage = nullcontext,
        canvases: Canvases | None = None,
    ) -> Analysis:
        """Analyse an opened file, with options that have been checked."""
        if asked.laterality and set(source.header.sides) - {None, asked.laterality}:
            raise InvalidOption(
                "laterality: the eye that was given is not the one in the file's tags."
            )
        if exclusion := source.header.exclusion:
            detail = f"This is not {' or '.join(KINDS.values())} of the macula. {exclusion.reason}"
            refusal = Refusal("dicom_tags", "unsupported", detail)
            return unanswered(refusal, _identity(source, source, asked, _sha256(source)))
        with self.memory.taking(source.memory(self._frame_pool.ahead + 2)), self._runtime.busy():
            return self._read(source, asked, stage, canvases)

    def _read(
        self, source: Source, asked: Options, stage: Stage, canvases: Canvases | None
    ) -> Analysis:
        pictures, large = source.frames(), sum(map(len, source.parts)) > HASHED_ASIDE
        digest = self._hashing.submit(_sha256, source) if large else None
        with stage("decode"):
            first = next(pictures)
            modality, tidied = recognise(first)
        if source.count > 1 and source.header.modality == "oct":
            modality = "oct"  # a black first frame says nothing
        known = _identity(source, first, asked, digest.result() if digest else _sha256(source))
        known["preview"] = render_preview(first, PREVIEW_SIDE) if asked.preview else None
        if canvases is not None:
            canvases[1] = Canvas(first)
        bundle = self.bundles[asked.model] if asked.model else self.default_bundle(modality)
        if refusal := _mismatch(source, modality, bundle, asked):
            return unanswered(refusal, known)
        assert bundle
        if asked.explain and not bundle.explains:
            raise InvalidOption("explain: this model has no relevance graph. Use its maps.")

        def read_one(numbered: tuple[int, Picture]) -> tuple[Slice, str | None]:
            number, picture = numbered
            wanted = asked.preview and source.count > 1
            with self._runtime.busy():
                piece = _read_frame(
                    number, picture, tidied if number == 1 else None, bundle, asked, stage
                )
            return piece, render_preview(picture, FRAME_PREVIEW_SIDE) if wanted else None

        volume = Volume(source.count, bundle.manifest.vocabulary)
        each = self._frame_pool.map if source.count > 1 else map
        for piece, preview in each(read_one, enumerate(chain([first], pictures), 1)):
            volume.add(piece)
            if volume.frames:
                volume.frames[-1].preview = preview
        if len(sides := source.header.sides) > 1:
            for frame, side in zip(volume.frames, sides, strict=False):
                frame.laterality = side
        with stage("render"):
            conclusion = volume.conclusion()
            if canvases is not None:
                shown = {p.number: p.picture for p in conclusion.evidence.values()}
                canvases |= {n: Canvas(picture) for n, picture in shown.items() if n > 1}
            known["frames"] = volume.frames or None
            known["model"] = bundle_identity(bundle)
            if conclusion.verdict.findings:
                known["explanation"] = add_maps(conclusion, bundle, asked, volume=source.count > 1)
            return answer(conclusion, bundle.manifest, source.header, known)

    def default_bundle(self, modality: str) -> Bundle | None:
        """The bundle that is named after the modality, else the first of that modality."""
        fitting = [b for b in self.bundles.values() if b.manifest.modality == modality]
        return min(fitting, key=lambda b: b.manifest.name != modality, default=None)

    def vocabulary_of(self, analysis: Analysis) -> Vocabulary | None:
        return self.bundles[analysis.model.name].manifest.vocabulary if analysis.model else None

    def check_options(self, options: Mapping[str, Any]) -> Options:
        asked = valid_options(Options, options)
        if asked.model is not None:
            if asked.model not in self.bundles:
                raise InvalidOption(f"model: must be one of {', '.join(self.bundles)}")
            if asked.modality not in ("auto", self.bundles[asked.model].manifest.modality):
                raise InvalidOption("model: it does not read the modality that was asked for")
        return asked


def bundle_identity(bundle: Bundle) -> ModelIdentity:
    manifest = bundle.manifest
    return ModelIdentity(name=manifest.name, version=manifest.version, sha256=bundle.sha256)


def _mismatch(
    source: Source, modality: Modality, bundle: Bundle | None, asked: Options
) -> Refusal | None:
    # Some converters file a photograph under the tomography class, so that tag is not held to.
    tagged = source.header.modality if source.header.modality == "fundus" else None
    for wanted in (tagged, asked.modality, bundle and bundle.manifest.modality):
        if wanted and wanted not in ("auto", modality):
            detail = f"The picture is not {KINDS[wanted]}, as the request or its tags say."
            return Refusal("modality", "unsupported", detail)
    if bundle is None:
        detail = f"The picture could only be {KINDS[modality]}, and no model here reads those."
        return Refusal(NO_MODEL, "unsupported", detail)
    return photograph.SEVERAL if modality == "fundus" and source.count > 1 else None


def _read_frame(
    number: int,
    picture: Picture,
    tidied: Picture | None,
    bundle: Bundle,
    asked: Options,
    stage: Stage,
) -> Slice:
    with stage("prepare"):
        tidied = tidied or recognise(picture)[1]
        if tidied.refusal and not tidied.refusal.only_of_a_retina:
            return Slice(number, refused(tidied.refusal), picture)
        prepared = prepare(tidied, bundle.manifest.preprocessing)
    with stage("trunk"):
        encoded = bundle.encode(prepared)
    with stage("head"):
        samples = bundle.sample(encoded, asked.passes or 0)
        fault = photograph.fault_in(prepared, bundle.manifest.modality)
        verdict = judge(samples, bundle.manifest, asked, fault)
        return Slice(
            number, verdict, picture, prepared, samples.maps, encoded if asked.explain else {}
        )


def _sha256(source: Source) -> str:
    digest = hashlib.sha256()
    for part in source.parts:
        digest.update(part)
    return digest.hexdigest()


def _identity(
    source: Source, size: Source | Picture, asked: Options, sha256: str
) -> dict[str, Any]:
    return {
        "laterality": source.header.laterality or asked.laterality,
        "source": SourceImage(
            sha256=sha256,
            width=size.width,
            height=size.height,
            sop_instance_uid=source.header.instance_uid or None,
        ),
    }
