"""The reply to a STOW-RS request (PS3.18 10.5.3)."""

from xml.etree.ElementTree import Element, SubElement, tostring

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR

from maculens.analysis.study import Instance

_CANNOT_UNDERSTAND = 0xC000
_REASONS = {"unsupported_encoding": 0xC122, "upload_too_large": 0xA700, "image_too_large": 0xA700}


def receipt(
    instances: list[Instance], urls: list[str], study_url: str | None, *, xml: bool
) -> tuple[int, bytes]:
    """The HTTP status and the body. `urls` say where each instance can be retrieved."""
    sequences: dict[str, list[Dataset]] = {"ReferencedSOPSequence": [], "FailedSOPSequence": []}
    for instance, url in zip(instances, urls, strict=True):
        item, keyword = Dataset(), "ReferencedSOPSequence"
        if instance.sop_instance_uid:
            _set(item, "ReferencedSOPClassUID", instance.sop_class_uid)
            _set(item, "ReferencedSOPInstanceUID", instance.sop_instance_uid)
        if instance.outcome == "failed" and instance.problem:
            item.FailureReason = _REASONS.get(instance.problem.code, _CANNOT_UNDERSTAND)
            keyword = "FailedSOPSequence" if instance.sop_instance_uid else "OtherFailuresSequence"
        else:
            _set(item, "RetrieveURL", url)
        sequences.setdefault(keyword, []).append(item)
    reply = Dataset()
    _set(reply, "RetrieveURL", study_url)
    for keyword, items in sequences.items():
        if items:
            setattr(reply, keyword, items)
    taken = len(sequences["ReferencedSOPSequence"])
    status = 200 if taken == len(instances) else 202 if taken else 409
    if xml:
        return status, tostring(_native_model(reply, Element("NativeDicomModel")), "utf-8")
    return status, reply.to_json().encode()


def _set(dataset: Dataset, keyword: str, value: str | None) -> None:
    """Unchecked: a sender's UID goes back as it came."""
    text = "".join(filter(str.isprintable, value or ""))
    dataset.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.IGNORE))


def _native_model(dataset: Dataset, parent: Element) -> Element:
    for element in dataset:
        names = {"tag": f"{element.tag:08X}", "vr": element.VR, "keyword": element.keyword}
        node = SubElement(parent, "DicomAttribute", names)
        if element.VR == "SQ":
            for number, item in enumerate(element.value, 1):
                _native_model(item, SubElement(node, "Item", number=str(number)))
        elif element.value:
            SubElement(node, "Value", number="1").text = str(element.value)
    return parent
