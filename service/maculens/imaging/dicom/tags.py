"""What DICOM tags say of an object: whose it is, its eye, and whether a model here may read it."""

from collections.abc import Iterable, Mapping, Sequence

from pydicom import config, uid

from maculens.imaging.dicom.elements import Elements
from maculens.imaging.header import Exclusion, Header, Laterality, Modality

MANUFACTURER = "Maculens"
WIDEST_FIELD = 62  # degrees
# What results take from their source. The first are written even when they are empty.
ALWAYS_COPIED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_ALSO_COPIED = ("IssuerOfPatientID", "StudyDescription", "TimezoneOffsetFromUTC")
_UNIVERSAL = ("UniversalEntityID", "UniversalEntityIDType")
_ISSUERS = {
    "IssuerOfPatientIDQualifiersSequence": (*_UNIVERSAL, "IdentifierTypeCode"),
    "IssuerOfAccessionNumberSequence": (*_UNIVERSAL, "LocalNamespaceEntityID"),
}
_MODALITIES: dict[str, Modality] = {
    uid.OphthalmicPhotography8BitImageStorage: "fundus",
    uid.OphthalmicPhotography16BitImageStorage: "fundus",
    uid.OphthalmicTomographyImageStorage: "oct",
}
_OTHER_IMAGE_TYPES = {
    "a red-free photograph": ("REDFREE",),
    "a red-light photograph": ("RED",),
    "a blue-light photograph": ("BLUE",),
    "an infrared image": ("INFRARED", "IR"),
    "an autofluorescence image": ("AUTOFLUORESCENCE", "FAF", "AF"),
    "a fluorescein angiogram": ("FA",),
    "an indocyanine green angiogram": ("ICG",),
    "a montage": ("MONTAGE",),
}
# PS3.16 CID 4202, 4209, 4210 and 4211, with the SNOMED RT codes that came before SNOMED CT.
_ANTERIOR_DEVICES = {
    "a slit lamp": ("397247004", "A-2B201"),
    "an external camera": ("409903006", "R-1021B"),
    "a specular microscope": ("409899004", "R-1021C"),
    "an operating microscope": ("102321001", "A-2B210"),
    "a keratoscope": ("397522002", "A-00FCA"),
    "a pupillograph": ("420827006", "A-00FF4"),
    "a corneal topographer or tomographer": ("111945", "111946", "111947"),
    "a Scheimpflug camera": ("111626",),
}
_ANTERIOR_ANATOMY = {
    "the anterior chamber": ("31636006", "T-AA050"),
    "the ciliary body": ("29534007", "T-AA400"),
    "the conjunctiva": ("29445007", "T-AA860"),
    "the cornea": ("28726007", "T-AA200", "65431007", "T-AA260", "15775008", "T-AA220"),
    "the eyelid": ("80243003", "T-AA810", "62736007", "38934000", "T-AA820", "T-AA830"),
    "the iris": ("41296002", "T-AA500"),
    "the tear ducts": ("43045000", "13561001", "3954005"),
    "the lens": ("78076003", "T-AA700"),
    "the sclera": ("18619003", "T-AA110"),
}
_OTHER_DEVICES = {
    "a scanning laser polarimeter": ("392007007", "A-00E8C"),
    "a retinal thickness analyser": ("416567007", "R-FAB5A"),
}
_DISC = {"81016008", "T-AA630"}
# CID 4207: the disc, the periphery, and the standard fields other than the macula's.
_OFF_MACULA = {
    *("111901", *map(str, range(111904, 111920)), "111622", "111623"),
    *("408734008", "410435000", "410436004", "410437008", "410438003", "410439006"),
    *("R-10229", "R-1022B", "R-1022C", "R-1022E", "R-1022F", "R-10231"),
}
_SIDES: dict[str, Laterality] = {"L": "L", "R": "R", "OS": "L", "OD": "R"}


def header_of(tags: Elements) -> Header:
    shared = [tags, *tags.items("SharedFunctionalGroupsSequence")]
    per_frame = tags.items("PerFrameFunctionalGroupsSequence")
    frames = [_first(group, "FrameAnatomySequence") for group in per_frame]
    anatomy = [tags, *(a for g in shared for a in g.items("FrameAnatomySequence"))]
    anatomy += filter(None, frames[:1])
    regions = _codes(anatomy, "AnatomicRegionSequence")
    aims = _codes([tags], "RelativeImagePositionCodeSequence")
    contents = filter(None, (_first(group, "FrameContentSequence") for group in per_frame))
    sop_class = tags.text("SOPClassUID")
    return Header(
        identity=_texts(tags, (*ALWAYS_COPIED, *_ALSO_COPIED)),
        issuers={
            sequence: values
            for sequence, keywords in _ISSUERS.items()
            if (item := _first(tags, sequence)) and (values := _texts(item, keywords))
        },
        study_uid=tags.text("StudyInstanceUID"),
        series_uid=tags.text("SeriesInstanceUID"),
        instance_uid=tags.text("SOPInstanceUID"),
        sop_class=sop_class,
        own=tags.text("Manufacturer") == MANUFACTURER,
        modality=_MODALITIES.get(sop_class, "oct" if tags.text("Modality") == "OPT" else None),
        exclusion=_exclusion(tags, sop_class, regions, aims),
        sides=_sides(tags, anatomy, frames),
        off_macula=bool(regions & _DISC or aims & _OFF_MACULA),
        frames=max(int(tags.number("NumberOfFrames") or 1), 1),
        number=tags.number("InstanceNumber") or 0,
        series_number=tags.number("SeriesNumber") or 0,
        replaces=tuple(
            instance.text("ReferencedSOPInstanceUID")
            for study in tags.items("PredecessorDocumentsSequence")
            for series in study.items("ReferencedSeriesSequence")
            for instance in series.items("ReferencedSOPSequence")
        ),
        positions=tuple(filter(None, (each.number("InStackPositionNumber") for each in contents))),
    )


def _sides(
    tags: Elements, anatomy: list[Elements], frames: list[Elements | None]
) -> tuple[Laterality | None, ...]:
    """The frames' own where they differ, else the first tag with a value. "Both" names no eye."""
    own = tuple(_SIDES.get(each.text("FrameLaterality").upper() if each else "") for each in frames)
    if {"L", "R"} <= set(own):
        return own
    values = [tags.text("ImageLaterality"), *(each.text("FrameLaterality") for each in anatomy)]
    return (_SIDES.get(next(filter(None, values), tags.text("Laterality")).upper()),)


def _exclusion(
    tags: Elements, sop_class: str, regions: set[str], aims: set[str]
) -> Exclusion | None:
    general = sop_class == uid.VLPhotographicImageStorage or f"{sop_class}.".startswith(
        f"{uid.SecondaryCaptureImageStorage}."
    )
    if not general and sop_class not in _MODALITIES:
        name = uid.UID(sop_class, config.IGNORE).name
        if name == sop_class:  # an unknown UID is its own name, and is not ours to repeat
            return Exclusion("unknown", "Its SOP class is unknown.")
        pictorial = any(word in name for word in ("Image", "Raw Data", "Map", "B-scan"))
        return Exclusion("not_assessed" if pictorial else "irrelevant", f"Its SOP class is {name}.")
    devices = _codes([tags], "AcquisitionDeviceTypeCodeSequence")
    if region := _named(regions, _ANTERIOR_ANATOMY):
        return Exclusion("irrelevant", f"It shows {region}.")
    if device := _named(devices, _ANTERIOR_DEVICES):
        return Exclusion("irrelevant", f"It was taken with {device}.")
    reasons = (
        (kind := _named({text.upper() for text in tags.texts("ImageType")}, _OTHER_IMAGE_TYPES))
        and f"Its Image Type marks it as {kind}.",
        (device := _named(devices, _OTHER_DEVICES)) and f"It was taken with {device}.",
        (tags.number("HorizontalFieldOfView") or 0) > WIDEST_FIELD and "It is a wide-field image.",
        2 in (tags.number("SamplesPerPixelUsed"), tags.number("SamplesPerPixel"))
        and "It has only two colours, as laser images do.",
        _MODALITIES.get(sop_class) == "fundus"
        and tags.number("SamplesPerPixel") == 1
        and tags.text("PhotometricInterpretation").startswith("MONOCHROME")
        and "It is a photograph in grey, such as a scanner's locator.",
        _MODALITIES.get(sop_class) == "oct"
        and bool(regions & _DISC or "111901" in aims)
        and "It is a scan of the optic disc.",
    )
    return next(
        (Exclusion("not_assessed", each) for each in reasons if isinstance(each, str)), None
    )


def _first(tags: Elements, sequence: str) -> Elements | None:
    return next(iter(tags.items(sequence)), None)


def _texts(tags: Elements, keywords: Iterable[str]) -> dict[str, str]:
    return {keyword: text for keyword in keywords if (text := tags.text(keyword))}


def _codes(holders: Sequence[Elements], keyword: str) -> set[str]:
    return {item.text("CodeValue") for holder in holders for item in holder.items(keyword)}


def _named(codes: set[str], table: Mapping[str, tuple[str, ...]]) -> str | None:
    return next((name for name, known in table.items() if codes.intersection(known)), None)
