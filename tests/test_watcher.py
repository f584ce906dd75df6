"""`maculens watch` against a stand-in PACS. tests/orthanc has a morning with a real one."""

import numpy as np
import pytest
from prometheus_client import generate_latest

from dicoms import STUDY, dataset, saved
from generated import fundus, volume
from handmade import write_bundle
from maculens import Analyzer
from maculens.pacs.watcher import Watcher
from maculens.settings import Settings

WELL = np.asarray(fundus())


def visit(study=STUDY):
    return [dataset(WELL, ImageLaterality=side, StudyInstanceUID=study) for side in "LR"]


@pytest.fixture
def watch(analyzer, pacs):
    settings = Settings(pacs_url=pacs.url, pacs_attempts=1)
    return lambda reader=analyzer, settle=0: Watcher(settings, reader, settle, None, ["OP"])


def reports(pacs):
    return [made for made in pacs.held if made.get("Modality") == "SR"]


@pytest.mark.parametrize("maker", [None, "azure", "aws"])
def test_each_study_is_reported_once_however_often_it_is_watched(watch, pacs, maker, tmp_path):
    pacs.held, pacs.maker = [made for n in range(5) for made in visit(f"1.2.{n}")], maker
    newer = Analyzer(write_bundle(tmp_path / "b", version="9"))
    assert [watch().run_once(), watch().run_once(), watch(newer).run_once()] == [True] * 3
    assert sorted(made.StudyInstanceUID for made in reports(pacs)) == [f"1.2.{n}" for n in range(5)]
    assert len(pacs.held) == 5 * 4


def test_a_late_image_brings_a_report_that_names_the_one_it_replaces(watch, pacs):
    right, late = visit()
    pacs.held = [right]
    watch().run_once()
    pacs.held.append(late)
    watch().run_once()
    old, new = reports(pacs)
    assert old.SOPInstanceUID in str(new.PredecessorDocumentsSequence[0])
    assert (b"Retake." in saved(old), b"No referral." in saved(new)) == (True, True)
    assert "update 1" in new.SeriesDescription


def test_a_study_that_is_still_growing_waits(watch, pacs):
    pacs.held, watcher = visit(), watch(settle=0.01)
    watcher.stop.wait = lambda _: pacs.held.append(dataset(WELL))
    watcher.run_once()
    assert reports(pacs) == []
    assert b"maculens_watch_waiting_studies 1.0" in generate_latest(watcher.registry)


def test_damaged_files_get_a_report_and_a_bad_study_holds_up_no_other(watch, pacs):
    pacs.held = [*visit("1.1"), *visit("1.2"), *visit("1.3")]
    wrong = {"1.1": saved(pacs.held[-1]), "1.2": b"not DICOM"}
    pacs.gives = lambda made: wrong.get(made.StudyInstanceUID) or saved(made)
    assert not watch().run_once()
    said = {made.StudyInstanceUID: b"Retake." in saved(made) for made in reports(pacs)}
    assert said == {"1.2": True, "1.3": False}


def test_an_outage_or_a_missing_model_is_never_final(watch, pacs, models):
    pacs.held, pacs.statuses = [*visit(), dataset(volume("..x"), ImageLaterality="L")], [503]
    assert not watch().run_once()
    half = watch(Analyzer(models / "fundus"))
    assert (half.run_once(), reports(pacs)) == (False, [])
    assert b'failures_total{code="model_missing"} 1.0' in generate_latest(half.registry)
    assert watch().run_once()
    assert b"Refer urgently." in saved(reports(pacs)[0])
