import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from generated import b_scan, encoded, fundus
from handmade import CHECKS, OCT, label, write_bundle
from maculens import Analyzer
from maculens.documents.maps import read_levels
from maculens.errors import InvalidOption

SPOTTED = encoded(fundus(spot=(0.31, 0.69)))


def test_a_spot_is_diagnosed_and_located_in_the_original(analyzer):
    picture = ImageOps.expand(fundus(spot=(0.31, 0.69), side=1200), (900, 50, 100, 50))
    analysis = analyzer.analyze(encoded(picture, "JPEG"))
    assert (analysis.diagnosis.label, analysis.diagnosis.supported_by) == ("amd", ["drusen"])
    drusen = analysis.lesions["drusen"].map
    assert drusen.box == pytest.approx((900, 50, 2100, 1250), abs=8)
    assert drusen.peak == pytest.approx((900 + 372, 50 + 828), abs=20)
    assert np.asarray(read_levels(drusen))[5, 2] > 220
    assert analysis.classes["dr"].map.peak is None
    assert np.all(np.asarray(read_levels(analysis.classes["dr"].map)) == 2)  # 255 * sigmoid(-5)


def test_a_path_gives_the_answer_of_its_bytes(analyzer, tmp_path):
    (tmp_path / "eye").write_bytes(SPOTTED)
    assert analyzer.analyze(tmp_path / "eye") == analyzer.analyze(SPOTTED)


@pytest.mark.parametrize(
    ("picture", "modality", "scope"),
    [
        (fundus(), "fundus", "photograph"),
        (b_scan(), "oct", "b_scan"),
        (b_scan().convert("RGB"), "oct", "b_scan"),
    ],
)
def test_the_modality_is_found_from_the_picture(analyzer, picture, modality, scope):
    analysis = analyzer.analyze(encoded(picture))
    assert (analysis.modality, analysis.scope, analysis.diagnosis.label) == (
        modality,
        scope,
        "normal",
    )
    assert not analysis.referral.required


@pytest.mark.parametrize(
    ("picture", "options", "status", "cause"),
    [
        (fundus(), {"modality": "oct"}, "unsupported", "modality"),
        (b_scan(), {"model": "fundus"}, "unsupported", "modality"),
        (Image.new("RGB", (99, 99), "blue"), {}, "unsupported", "foreign"),
        (fundus().point(lambda level: level // 6), {}, "ungradable", "dark"),
    ],
)
def test_no_diagnosis_is_always_referred(analyzer, picture, options, status, cause):
    analysis = analyzer.analyze(encoded(picture), **options)
    assert (analysis.status, analysis.cause, analysis.diagnosis) == (status, cause, None)
    assert analysis.findings == {}
    assert analysis.detail
    assert (analysis.referral.required, analysis.referral.reasons) == (True, [status])


def test_a_modality_with_no_model_gets_no_diagnosis_and_is_named(models):
    analyzer = Analyzer(models / "fundus")
    assert analyzer.analyze(encoded(b_scan())).cause == "no_model"
    assert [gap[:18] for gap in analyzer.gaps] == ["No model reads oct"]


def test_one_bundle_can_be_replaced_and_the_other_kept(models, shipped):
    analyzer = Analyzer(f"{models / 'fundus'},oct")
    assert analyzer.bundles["oct"].sha256 == shipped.bundles["oct"].sha256
    assert (analyzer.bundles["fundus"].manifest.version, analyzer.gaps) == ("1.0.0", [])


def test_answers_repeat_in_a_new_analyzer(analyzer, models):
    assert Analyzer(models).analyze(SPOTTED, passes=300) == analyzer.analyze(SPOTTED, passes=300)


@pytest.mark.parametrize("passes", [10, 250, 1000])
def test_passes_change_no_decision_or_map(analyzer, passes):
    usual, other = (
        analyzer.analyze(SPOTTED),
        analyzer.analyze(SPOTTED, passes=passes, histograms=True),
    )
    assert other.passes == sum(other.classes["amd"].histogram) == passes
    for name, finding in other.findings.items():
        spread = {"interval", "histogram"}
        assert finding.model_dump(exclude=spread) == usual.findings[name].model_dump(exclude=spread)


def test_overlays_mark_the_lesion_and_carry_no_metadata(analyzer):
    data = encoded(fundus(spot=(0.31, 0.69)), "JPEG", comment="Patient 4711")
    overlay = base64.b64decode(analyzer.analyze(data, maps="overlay").lesions["drusen"].map.overlay)
    assert b"4711" not in overlay
    drawn = Image.open(io.BytesIO(overlay))
    assert drawn.getpixel((159, 353))[2] > 180
    assert drawn.getpixel((353, 159))[2] < 70


def test_maps_can_be_left_out(analyzer):
    assert analyzer.analyze(SPOTTED, maps="none").lesions["drusen"].map is None


def test_the_bundle_named_after_the_modality_is_its_default(tmp_path):
    write_bundle(tmp_path / "a", name="clinic")
    write_bundle(tmp_path / "b")
    analyzer = Analyzer(tmp_path)
    assert analyzer.analyze(SPOTTED).model.name == "fundus"
    assert analyzer.analyze(SPOTTED, model="clinic").model.name == "clinic"


def test_a_bad_option_is_named(analyzer):
    with pytest.raises(InvalidOption, match="passes"):
        analyzer.analyze(SPOTTED, passes=5)


def test_a_retina_like_no_known_class_is_other_and_is_not_cleared(tmp_path):
    classes = OCT["classes"] | {"amd": label(), "other": label(catch_all=True)}
    unlike = {"cause": "unknown_disease", "status": "ok", "detail": "", "limit": 0}
    answers = [
        Analyzer(
            write_bundle(
                tmp_path / check["cause"],
                "oct",
                vocabulary={"exclusive": True, "classes": classes, "lesions": {}},
                weights=([0.1] * 4, [-9, -9, 0, -9]),
                gate=[check, CHECKS[1]],
            )
        ).analyze(encoded(b_scan()))
        for check in (CHECKS[0], unlike)
    ]
    said = [(each.diagnosis.label, each.referral.action) for each in answers]
    assert said == [("normal", "none"), ("other", "review")]
