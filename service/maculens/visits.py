"""A study's way through Maculens: its files to instances, and those to one verdict."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from maculens.analysis import wording
from maculens.analysis.answer import scope_of
from maculens.analysis.clearing import (
    MIXED,
    REPEATED,
    SIDES,
    is_one_patient,
    judge_eyes,
    judge_patient,
    unread_lines,
)
from maculens.analysis.results import Analysis, Options, Problem
from maculens.analysis.study import Instance, Study, identity_of
from maculens.analyzer import Analyzer, Canvases
from maculens.documents.visit import Image, Visit
from maculens.errors import NoPixels, OwnResult, RequestError
from maculens.imaging.decoding import header_in, open_source
from maculens.imaging.header import Header, Laterality
from maculens.imaging.source import Source
from maculens.imaging.volumes import by_eye, joined, volume_groups


class Read(Protocol):
    def __call__(
        self, source: Source, asked: Options, *, canvases: Canvases | None
    ) -> Analysis: ...


@dataclass(frozen=True)
class File:
    load: Callable[[], bytes]
    header: Header
    """From a PACS's listing, or from the file as far as it can be read."""
    name: str | None = None
    side: Laterality | None = None
    """What the sender says."""


class Visits:
    """Reads studies. Their documents need `pictures`; `each` may be a pool's `map`."""

    def __init__(
        self,
        analyzer: Analyzer,
        asked: Options | None = None,
        *,
        read: Read | None = None,
        each: Callable[[Any, Iterable[Any]], Iterator[Any]] = map,
        pictures: bool = False,
    ) -> None:
        self._analyzer, self._limits, self._asked = analyzer, analyzer.limits, asked or Options()
        self._read, self._each, self._pictures = read or analyzer.read, each, pictures

    def file(self, data: bytes, name: str | None = None, side: Laterality | None = None) -> File:
        return File(lambda: data, header_in(data, self._limits), name, side)

    def read(
        self,
        files: Sequence[File],
        expected: Collection[Laterality] = SIDES,
        stated: Mapping[str, str] | None = None,
    ) -> Visit:
        """`stated` holds attributes of the patient that the sender gives beside the files."""
        images = self.images(files)
        instances = [image.instance for image in images]
        theirs = [image.header for image in images if not image.header.own]
        counted = [image.header for image in images if image.instance.outcome != "skipped"]
        first = next((h for h in counted + theirs if h.identity), next(iter(theirs), Header()))
        header = Header({**first.identity, **(stated or {})}, first.issuers, first.study_uid)
        said = Header({k: v for k, v in (stated or {}).items() if k == "PatientID"})
        if not is_one_patient([first, said]):  # no document may join one's id to another's study
            header = Header(stated or {})
        faults = {MIXED: not is_one_patient([*counted, said]), REPEATED: _is_repeated(images)}
        eyes = judge_eyes(instances, expected)
        study = Study(
            **identity_of(header),
            referral=judge_patient(instances, eyes, [f for f, holds in faults.items() if holds]),
            eyes=eyes,
            unknown_laterality=[
                i.sop_instance_uid for i in instances if i.counts and not i.laterality
            ],
            unread=unread_lines(instances),
            not_assessed=[
                wording.about_image(i.name, i.note)
                for i in instances
                if i.outcome == "skipped" and i.note
            ],
            instances=instances,
        )
        return Visit(study, header, images)

    def images(self, files: Sequence[File]) -> list[Image]:
        """In the files' order. A file with both eyes gives two."""
        groups = volume_groups(
            [replace(f.header, sides=(f.side,)) if f.side else f.header for f in files]
        )
        placed = [
            pair
            for pairs in self._each(lambda group: self._group({n: files[n] for n in group}), groups)
            for pair in pairs
        ]
        order = sorted(range(len(placed)), key=lambda n: placed[n][0])
        places = {placed[n][0]: rank for rank, n in enumerate(order)}
        for _, image in placed:
            if image.instance.part_of is not None:
                image.instance.part_of = places[image.instance.part_of]
        return [placed[n][1] for n in order]

    def _group(self, files: dict[int, File]) -> list[tuple[int, Image]]:
        done, sources, size = [], {}, 0
        for place, file in files.items():
            header = file.header
            if header.own or (header.exclusion and header.exclusion.kind != "unknown"):
                done.append((place, _skipped(file, header)))
                continue
            try:
                self._limits.check_bytes(size, volume=True)
                data = file.load()
                size += len(data)
                opened = self._opened(data, file)
            except RequestError as error:
                if error.status >= 500:  # the PACS, or the service itself: no fault of the file's
                    raise
                opened = _failed(file, header, error)
            if isinstance(opened, Source):
                sources[place] = opened
            else:
                done.append((place, opened))
        if not sources:
            return done
        first, *others = sources
        try:
            halves = by_eye(joined([*sources.values()], self._limits))
            whole = len(halves) == 1 and not others
            read = [self._analysed(source, files[first], whole=whole) for source in halves]
        except RequestError as error:
            return done + [
                (n, _failed(files[n], each.header, error)) for n, each in sources.items()
            ]
        for place in others:
            shared = read[0].instance.model_dump(include={"outcome", "kind", "laterality"})
            part = Instance(**_names(files[place], sources[place].header) | shared, part_of=first)
            done.append((place, Image(part, sources[place].header)))
        return done + [(first, image) for image in read]

    def _opened(self, data: bytes, file: File) -> Source | Image:
        try:
            source = open_source(data, self._limits)
        except (NoPixels, OwnResult) as error:
            header = header_in(data, self._limits)
            # A private class that holds no picture, or a listing that did not give the class.
            if header.own or (header.exclusion and header.sop_class):
                return _skipped(file, header)
            return _failed(file, header, error)
        if (exclusion := source.header.exclusion) and exclusion.kind != "unknown":
            return _skipped(file, source.header)
        return source

    def _analysed(self, source: Source, file: File, *, whole: bool) -> Image:
        asked = self._asked.model_copy(update={"laterality": file.side})
        canvases: Canvases = {}
        result = self._read(source, asked, canvases=canvases if self._pictures else None)
        model = result.model and self._analyzer.bundles[result.model.name].manifest.modality
        instance = Instance(
            **_names(file, source.header),
            outcome="unread" if result.status == "unsupported" else "analysed",
            kind=result.scope
            or scope_of(model or source.header.modality, several=source.count > 1),
            shows_macula=not source.header.off_macula and result.shows_macula is not False,
            note=result.detail,
            result=result,
        )
        return Image(instance, source.header, self._analyzer.vocabulary_of(result), canvases, whole)


def _is_repeated(images: list[Image]) -> bool:
    right, left = (
        {
            i.result.source.sha256
            for i in images
            if i.whole and i.result and i.instance.laterality == side
        }
        for side in SIDES
    )
    return bool(right & left)


def _names(file: File, header: Header) -> dict[str, Any]:
    return {
        "sop_instance_uid": header.instance_uid or None,
        "sop_class_uid": header.sop_class or None,
        "file": file.name,
        "laterality": header.laterality or file.side,
    }


def _skipped(file: File, header: Header) -> Image:
    exclusion = None if header.own else header.exclusion
    note = exclusion.reason if exclusion and exclusion.kind != "irrelevant" else None
    return Image(Instance(**_names(file, header), outcome="skipped", note=note), header)


def _failed(file: File, header: Header, error: RequestError) -> Image:
    instance = Instance(
        **_names(file, header),
        outcome="unread" if isinstance(error, NoPixels) else "failed",
        kind=scope_of(header.modality, several=header.frames > 1),
        shows_macula=not header.off_macula,
        note=str(error),
        problem=Problem.of(error),
    )
    return Image(instance, header)
