"""The clearing rule for eyes and patients. Clearing needs evidence: silence is none.

An eye is cleared only when a gradable image shows its macula, no image of it raises a concern,
and each unread image of it has a gradable retake of the same kind. A patient is cleared only when
each expected eye is, no file failed, and all images are of one patient.
"""

from collections.abc import Collection, Sequence

from maculens.analysis import wording
from maculens.analysis.referral import ACTIONS, PRIORITIES, merged, referral
from maculens.analysis.results import Referral
from maculens.analysis.study import Eye, Instance
from maculens.analysis.volume import DENSE
from maculens.bundle.vocabulary import NORMAL
from maculens.imaging.header import Header, Laterality

SIDES: tuple[Laterality, ...] = ("R", "L")
# Such a file may hold the other eye, or the far periphery, so no ordinary retake makes up for it.
_IRREPLACEABLE = ("several_photographs", "several_scans", "false_colour")
REPEATED = "The same file was given for both eyes, so one of them was not seen."
MIXED = "These images are of more than one patient, so no finding is sure to be this patient's."


def judge_eyes(
    instances: Sequence[Instance], expected: Collection[Laterality]
) -> dict[Laterality, Eye]:
    return {side: _eye(instances, side, side in expected) for side in ("L", "R")}


def judge_patient(
    instances: Sequence[Instance], eyes: dict[Laterality, Eye], faults: Sequence[str] = ()
) -> Referral:
    """`faults` are those of the study as a whole, in words."""
    parts = [(side, answer) for side in SIDES if (answer := eyes[side].referral)]
    loose = [i for i in instances if i.laterality is None and i.counts]
    objections = [
        each for each in (i.referral for i in sorted(loose, key=_gravity)) if each.required
    ]
    sentences = [
        f"{wording.EYES[side]}: {wording.lower(wording.briefly(answer))}"
        for side, answer in sorted(
            [*((None, each) for each in _leading(objections)), *parts],
            key=lambda part: ACTIONS.index(part[1].action),
        )
    ]
    objections += [referral("retake", fault, ["incomplete"]) for fault in faults]
    answers = [*(answer for _, answer in parts), *objections]
    return merged(answers, [*faults, *sentences])


def is_one_patient(headers: Sequence[Header]) -> bool:
    """Devices spell a name in their own ways, so it counts only where there is no id."""

    def values(keyword: str) -> set[str]:
        found = (header.identity.get(keyword, "").strip("^= ") for header in headers)
        return {value.casefold() for value in found if value}

    with_id = all("PatientID" in header.identity for header in headers if header.identity)
    keywords = (
        "PatientID",
        "IssuerOfPatientID",
        "PatientBirthDate",
        *["PatientName"] * (not with_id),
    )
    return all(len(values(keyword)) <= 1 for keyword in keywords)


def unread_lines(instances: Sequence[Instance]) -> list[str]:
    lines = []
    for image in instances:
        if image.counts and image.note:
            others = [i for i in instances if i.laterality and i.laterality == image.laterality]
            replaced = _is_replaced(image, [*filter(_is_gradable, others)])
            lines.append(
                wording.about_image(image.name, wording.RETAKEN if replaced else image.note)
            )
    return lines


def _is_gradable(instance: Instance) -> bool:
    return bool(instance.result and instance.result.diagnosis and not instance.result.cause)


def _eye(instances: Sequence[Instance], side: Laterality, expected: bool) -> Eye:
    sent = [n for n, instance in enumerate(instances) if instance.laterality == side]
    places = sorted((n for n in sent if instances[n].counts), key=lambda n: _gravity(instances[n]))
    images = [instances[place] for place in places]
    gradable = [image for image in images if _is_gradable(image)]
    standing = [image for image in images if not _is_replaced(image, gradable)]
    answers = [image.referral for image in standing]
    unread = any(not _is_gradable(image) for image in standing)
    if not any(image.shows_macula for image in gradable) and not unread and (expected or images):
        answers.append(referral("retake", _lacking(instances, sent, images), ["incomplete"]))
    read = next((i.result for i in standing if i.result and i.result.diagnosis), None)
    said = [part for each in _leading(answers) for part in each.parts]
    if answers and not any(each.required for each in answers):
        sentence = max((each.sentence for each in answers), key=lambda s: "referral" in s)
        said = [sentence.replace(" in this image", "")]
        said += [wording.ONE_B_SCAN] * all(image.kind == "b_scan" for image in gradable)
    pictured = images or any(instances[n].note for n in sent)
    order = sorted(places, key=lambda n: not any(instances[n] is image for image in standing))
    return Eye(
        status="ok" if read else "ungradable" if pictured else "not_imaged",
        diagnosis=read and read.diagnosis,
        referral=merged(answers, said) if answers else None,
        instances=[
            instances[n].sop_instance_uid for n in sent if instances[n].outcome != "skipped"
        ],
        images=order,
    )


def _leading(answers: list[Referral]) -> list[Referral]:
    """What to say of several images: the gravest, any other urgent news, and one to take again."""
    found = [each for each in answers if each.action in ("urgent", "refer", "review")]
    said = found[:1]
    for each in found[1:]:
        if each.urgent_news.difference(*(earlier.urgent_news for earlier in said)):
            said.append(each)
    return said + [each for each in answers if each.action == "retake"][:1]


def _lacking(instances: Sequence[Instance], sent: list[int], images: list[Instance]) -> str:
    if images:
        return "No image shows the macula well. Take one that is centred on it."
    if any(instances[n].note for n in sent):
        return "No image is of a kind that can be read. Take a colour photograph or a macular scan."
    if any(i.laterality is None and i.counts for i in instances):
        return "No image is marked as this eye. Say which eye each image shows, or take one."
    return "No image was sent."


def _is_replaced(image: Instance, gradable: list[Instance]) -> bool:
    """Whether it went unread, and has been taken again."""
    result = image.result
    if image.outcome == "failed" or (
        result and (result.diagnosis or result.cause in _IRREPLACEABLE)
    ):
        return False
    return any(_same_kind(image, retake) for retake in gradable)


def _same_kind(unread: Instance, retake: Instance) -> bool:
    if unread.kind == "photograph":
        return retake.kind == "photograph" and retake.shows_macula == unread.shows_macula
    if unread.kind == "volume":
        needed = min(len((unread.result and unread.result.frames) or range(DENSE)), DENSE)
        return len((retake.result and retake.result.frames) or ()) >= needed
    return unread.kind == "b_scan" and retake.kind in ("b_scan", "volume")


def _gravity(instance: Instance) -> tuple[object, ...]:
    """The most pressing first. Ties are broken by content, so that order never matters."""
    answer, result = instance.referral, instance.result
    diagnosis = result and result.diagnosis
    sick = diagnosis and (
        1 - diagnosis.probability if diagnosis.label == NORMAL else 1 + diagnosis.probability
    )
    return (
        ACTIONS.index(answer.action),
        -PRIORITIES.index(answer.priority) if answer.action != "refer" else 0,
        not instance.shows_macula and not answer.required,
        -(sick or 0),
        answer.sentence,
        result.source.sha256 if result else "",
    )
