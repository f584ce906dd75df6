"""The configured PACS, over DICOMweb. What it returns is checked against what was asked for."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from maculens.documents.dicom_file import DicomFile
from maculens.errors import PacsFailed, StudyNotFound, UnreadableFile
from maculens.imaging.decoding import header_in
from maculens.imaging.dicom.elements import Elements, JsonElements
from maculens.imaging.dicom.tags import header_of
from maculens.imaging.header import Header
from maculens.pacs.transport import UNUSABLE, Reply, Transport
from maculens.settings import Settings

PAGE = 100
LARGEST_LISTING = 64_000_000
_JSON = {"Accept": "application/dicom+json"}
_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_NOT_OFFERED = (400, 404, 405, 501)
_DUPLICATE = (45070, 0x0111)  # Azure's reason, and the standard's


class Found(NamedTuple):
    uid: str
    instances: float | None


class Pacs:
    """For one thread. `hold` is told of each piece of a reply, as it arrives."""

    def __init__(
        self,
        settings: Settings,
        request_id: str | None = None,
        hold: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._limits, self._transport = settings.limits, Transport(settings, request_id, hold)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def find_studies(self, modalities: Sequence[str], since: str | None) -> list[Found]:
        found = {}
        for modality in modalities:
            query = {"ModalitiesInStudy": modality, "includefield": "00201208"}
            for row in self._search(
                "studies", query | ({"StudyDate": f"{since}-"} if since else {}), "StudyInstanceUID"
            ):
                uid, listed = row.text("StudyInstanceUID"), row.texts("ModalitiesInStudy")
                if not listed or modality in listed:  # some ignore a key that they cannot match
                    found[uid] = Found(uid, row.number("NumberOfStudyRelatedInstances"))
        return list(found.values())

    def list_study(self, study: str) -> list[Header]:
        """Each instance's header. Unlike a search, metadata is never cut into pages."""
        path = study_path(study)
        reply = self._get(f"{path}/metadata", 204, *_NOT_OFFERED)
        replies = [reply]
        if reply.status in _NOT_OFFERED:  # AWS HealthImaging has it only for a series
            series = self._search(f"{path}/series", {}, "SeriesInstanceUID", 404)
            replies = [
                self._get(f"{study_path(study, row.text('SeriesInstanceUID'))}/metadata")
                for row in series
            ]
        with _understanding():
            listed = {h.instance_uid: h for each in replies for h in map(header_of, _rows(each))}
        if not listed:
            raise StudyNotFound("The PACS has no study with this UID.")
        if any(
            not (h.instance_uid and h.series_uid) or h.study_uid not in ("", study)
            for h in listed.values()
        ):
            raise PacsFailed("The PACS listed an instance without its UIDs, or of another study.")
        return sorted(
            listed.values(), key=lambda h: (h.series_number, h.series_uid, h.number, h.instance_uid)
        )

    def fetch(self, study: str, listed: Header, *, may_be_lost: bool = False) -> bytes:
        """With `may_be_lost`, the PACS's word that it cannot give the file is the file's fault."""
        reply = self._transport.call(
            study_path(study, listed.series_uid, listed.instance_uid),
            {"Accept": _AS_STORED},
            expected=(200, 400, 404, 406, 410) if may_be_lost else (200,),
            limit=self._limits.volume_bytes,
        )
        if reply.status != 200:
            raise UnreadableFile("The PACS lists this file, but cannot give it. Send it again.")
        if len(reply.parts) != 1:
            raise PacsFailed(UNUSABLE)
        # A file with no readable header fails later, as damaged.
        given = header_in(reply.parts[0], self._limits)
        if given != Header() and not _is_as_listed(given, listed, study):
            raise PacsFailed("The PACS returned another instance than the one that was asked for.")
        return reply.parts[0]

    def store(self, results: Sequence[DicomFile]) -> None:
        """One that the PACS already holds counts as stored, since its UID is a hash of it."""
        boundary = uuid.uuid4().hex
        head = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = b"".join(
            [*(p for r in results for p in (head, r.data, b"\r\n")), f"--{boundary}--".encode()]
        )
        content_type = f'multipart/related; type="application/dicom"; boundary={boundary}'
        reply = self._transport.call(
            "studies",
            _JSON | {"Content-Type": content_type},
            expected=(200, 202, 409),
            limit=LARGEST_LISTING,
            body=body,
        )
        with _understanding():
            stored = _confirmed(reply, results)
        if reply.status == 409 and not stored and len(results) > 1:  # it did not say which it holds
            for result in results:
                self.store([result])
            return
        if not stored >= {result.uid for result in results}:
            raise PacsFailed("The PACS did not confirm that it stored the results. Try again.")

    def _get(self, path: str, *tolerated: int) -> Reply:
        return self._transport.call(path, _JSON, expected=(200, *tolerated), limit=LARGEST_LISTING)

    def _search(
        self, path: str, query: Mapping[str, str], key: str, *tolerated: int
    ) -> list[Elements]:
        """A page may be shorter than was asked, so only one with nothing new is the last.

        The first has no limit: Orthanc 1.10 applies one before the offset, and so never gives more.
        """
        rows: dict[str, Elements] = {}
        offset = 0
        while True:
            paging = {"limit": PAGE, "offset": offset} if offset else {}
            reply = self._get(f"{path}?{urlencode({**query, **paging})}", 204, *tolerated)
            with _understanding():
                page = _rows(reply)
                new = {row.text(key): row for row in page if row.text(key) not in rows}
            if not new:
                break
            rows, offset = rows | new, offset + len(page)
        return list(rows.values())


def study_path(*uids: str) -> str:
    """Of a study, a series or an instance. No UID, however odd, leads anywhere else."""
    steps = (quote(uid, "") if uid.strip(".") else "-" for uid in uids)
    return "/".join(
        f"{level}/{step}"
        for level, step in zip(("studies", "series", "instances"), steps, strict=False)
    )


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        AttributeError,
        KeyError,
        IndexError,
        RecursionError,
        ElementTree.ParseError,
    ):
        raise PacsFailed(UNUSABLE) from None


def _rows(reply: Reply) -> list[Elements]:
    if reply.status != 200 or not reply.parts[0].strip():
        return []
    return [JsonElements(dict(row)) for row in json.loads(reply.parts[0])]


def _is_as_listed(given: Header, listed: Header, study: str) -> bool:
    pairs = (
        (listed.sop_class, given.sop_class),
        (listed.identity.get("PatientID"), given.identity.get("PatientID")),
        (study, given.study_uid),
    )
    # What the listing left out cannot be checked, and a cut file may have lost its own.
    return given.instance_uid == listed.instance_uid and all(
        not a or not b or a == b for a, b in pairs
    )


def _confirmed(reply: Reply, results: Sequence[DicomFile]) -> set[str]:
    """The UIDs that a receipt, in JSON or XML, names as stored or as held already."""
    (text,) = reply.parts
    fields = (
        _from_xml(ElementTree.fromstring(text))
        if text.lstrip().startswith(b"<")
        else json.loads(text)
    )
    fields = fields[0] if isinstance(fields, list) else fields
    receipt, said = JsonElements(fields), b"already exists" in text.lower()
    if reply.status == 409 and said and len(results) == 1:
        return {results[0].uid}
    failed = zip(
        receipt.items("FailedSOPSequence"), fields.get("00081198", {}).get("Value", ()), strict=True
    )
    held = [
        item
        for item, raw in failed
        if item.number("FailureReason") in _DUPLICATE or "already exists" in str(raw).lower()
    ]
    return {
        item.text("ReferencedSOPInstanceUID")
        for item in (*receipt.items("ReferencedSOPSequence"), *held)
    }


def _from_xml(item: ElementTree.Element) -> dict[str, Any]:
    """PS3.19's native model, as DICOM JSON."""
    return {
        attribute.attrib["tag"].upper(): {
            "Value": [_from_xml(v) if v.tag.endswith("Item") else v.text for v in attribute]
        }
        for attribute in item
    }
