"""Every sentence that a clinician reads. The viewer, the PDF, DICOM and FHIR all take these."""

from collections.abc import Iterable, Mapping, Sequence

from maculens.analysis.results import Action, Analysis, Finding, Grade, Referral, Scope
from maculens.bundle.vocabulary import Vocabulary
from maculens.imaging.header import Laterality

TITLES: dict[Action, str] = {
    "urgent": "Refer urgently",
    "refer": "Refer",
    "review": "Review",
    "retake": "Retake",
    "none": "No referral",
}
EYES: dict[Laterality | None, str] = {"R": "Right eye", "L": "Left eye", None: "Eye not stated"}
KINDS: dict[Scope | None, str] = {
    "photograph": "photograph",
    "b_scan": "OCT B-scan",
    "volume": "OCT volume",
    None: "file",
}
RETAKEN = "It could not be read. Another image of this eye counts in its place."
REPLACES = "This report replaces an earlier one for the same study."
NOTHING_FOUND = "None of the assessed findings in this image"
NO_DISEASE_NAMED = "No disease named; see the findings"
UNNAMED = "An abnormality that this model does not name"
THIS_IMAGE_ONLY = "This result speaks for this image only."
THIS_STUDY_ONLY = "This report speaks for this study's images only."
ONE_B_SCAN = "One B-scan does not show the rest of the macula."
NOT_ROUTINE = "Overall, the urgency is not known, so do not take the referral as routine."
OFF_MACULA = "It is centred on the disc or the periphery, and does not show the macula well."
BOTH_EYES = "Its frames are of both eyes. Each frame's own eye is given with it."
_UNASSESSED = {"ped": "pigment epithelial detachment", "others": "other lesions"}


class Aside(str):
    """A sentence that a patient's verdict leaves out."""


def percent(probability: float) -> str:
    if not 0.005 <= probability <= 0.995:
        return "under 1%" if probability < 0.5 else "over 99%"
    return f"{probability:.0%}"


def lower(words: str) -> str:
    """For the middle of a sentence. An abbreviation keeps its capitals."""
    return words if words[1:2].isupper() else words[:1].lower() + words[1:]


def possible(words: str) -> str:
    return f"Possible {lower(words.removeprefix('An '))}"


def name_of(name: str, findings: Mapping[str, Finding], vocabulary: Vocabulary) -> str:
    """What to call a finding. Where it may be its lookalike, the words name both."""
    for group in vocabulary.lookalikes:
        if name in group.classes and findings[name].uncertain:
            return group.display
    return UNNAMED if name == vocabulary.catch_all else findings[name].display


def about_findings(
    sure: Sequence[str],
    unsure: Sequence[str],
    findings: Mapping[str, Finding],
    vocabulary: Vocabulary,
) -> list[str]:
    """The first of `sure`, or else of `unsure`, is what set the action."""

    def described(names: Iterable[str]) -> list[str]:
        totals: dict[str, float] = {}
        for name in names:
            words = name_of(name, findings, vocabulary)
            totals[words] = totals.get(words, 0) + findings[name].probability
        return [f"{words} (probability {percent(p)})" for words, p in totals.items()]

    sentences = []
    if found := described(sure):
        sentences.append(f"{found[0]}.")
    if found[1:]:
        sentences.append(Aside(f"Also found: {'; '.join(map(lower, found[1:]))}."))
    if doubted := described(unsure):
        sentences.append(f"{possible(doubted[0])}.")
    if doubted[1:]:
        sentences.append(Aside(f"Also possible: {'; '.join(map(lower, doubted[1:]))}."))
    return sentences


def briefly(answer: Referral) -> str:
    """For a patient's verdict: what set an eye's action, and its first doubt."""
    return " ".join(part for part in answer.parts if not isinstance(part, Aside))


def about_nothing(findings: Mapping[str, Finding], vocabulary: Vocabulary) -> str:
    """For an image that sends nobody on. It may still show what is not referable."""
    grades = {scale.steps[0]: scale for scale in vocabulary.scales.values()}
    noted = [
        f"{grades[name].display}: {lower(grades[name].grades[1])}" if name in grades else f.display
        for name, f in findings.items()
        if f.present and not vocabulary.findings[name].referable
    ]
    return f"Nothing that needs referral. {'. '.join(noted)}." if noted else f"{NOTHING_FOUND}."


def about_b_scans(numbers: Sequence[int], *, confirmed: bool) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    listed = ", ".join("-".join(map(str, run)) for run in runs)
    place = f"B-scan{'s' if len(numbers) > 1 else ''} {listed}"
    return f"See {place}." if confirmed else f"It shows on {place} only."


def conclusion(analysis: Analysis) -> list[str]:
    """For one image: the action, what set it, and what else a reader must know."""
    referral = analysis.referral
    return [f"{referral.title}.", referral.sentence, *analysis.notes, analysis.notice]


def answer_of(finding: Finding) -> str:
    return "Possible" if finding.uncertain else "Found" if finding.present else "Not found"


def about_finding(finding: Finding) -> str:
    words = possible(finding.display) if finding.uncertain else finding.display
    return f"{words} ({percent(finding.probability)})"


def about_grade(grade: Grade) -> str:
    return f"{grade.display}: {lower(grade.name)}{', uncertain' * grade.uncertain}."


def about_other_study(title: str) -> str:
    return f"Another entry for this patient says: {lower(title)}."


def about_image(name: str, note: str) -> str:
    return f"{name}: {lower(note)}"


def not_assessed(names: Sequence[str]) -> str:
    return f"Not assessed: {', '.join(_UNASSESSED.get(n, n.replace('_', ' ')) for n in names)}."
