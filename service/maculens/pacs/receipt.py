"""The reply to a STOW-RS request (PS3.18 10.5.3)."""

from xml.etree.ElementTree import Element, SubElement, tostring

from pydicom import Dataset

from maculens.analysis.study import Instance

_CANNOT_UNDERSTAND = 0xC000
_REASONS = {"unsupported_encoding": 0xC122, "upload_too_large": 0xA700, "image_too_large": 0xA700}


def receipt(instances: list[Instance], *, xml: bool) -> tuple[int, bytes]:
    """The HTTP status and the body."""
    sequences: dict[str, list[Dataset]] = {"ReferencedSOPSequence": [], "FailedSOPSequence": []}
    for instance in instances:
        item, keyword = Dataset(), "ReferencedSOPSequence"
        if instance.sop_instance_uid:
            item.ReferencedSOPClassUID = instance.sop_class_uid
            item.ReferencedSOPInstanceUID = instance.sop_instance_uid
        if instance.outcome == "failed" and instance.problem:
            item.FailureReason = _REASONS.get(instance.problem.code, _CANNOT_UNDERSTAND)
            keyword = "FailedSOPSequence" if instance.sop_instance_uid else "OtherFailuresSequence"
        sequences.setdefault(keyword, []).append(item)
    reply = Dataset()
    for keyword, items in sequences.items():
        if items:
            setattr(reply, keyword, items)
    taken = len(sequences["ReferencedSOPSequence"])
    status = 200 if taken == len(instances) else 202 if taken else 409
    if xml:
        return status, tostring(_native_model(reply, Element("NativeDicomModel")), "utf-8")
    return status, reply.to_json().encode()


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
