"""A site's own labels: calibrating a bundle, and training on from a shipped one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from generated import b_scan, encoded, volume
from maculens import Analyzer
from maculens.cli import app
from maculens.datasets.sheets import Row, Sheet
from maculens.errors import LabelError, OutputError, TrainingError
from maculens.validation.site import calibrate_bundle, evaluate_bundle
from maculens_training.data.adaptation import with_new_findings
from maculens_training.data.index import Tables
from maculens_training.model.inheritance import read_network
from maculens_training.recipes.schema import read_recipe
from maculens_training.stages import train_bundle


@pytest.fixture
def folders(tmp_path):
    for index, scan in enumerate(volume("x." * 15)):
        folder = tmp_path / "labels" / ("normal" if index % 2 else "amd")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan).save(folder / f"{index}.png")
    return tmp_path / "labels"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_calibrate_writes_a_new_bundle_without_torch(models, folders, tmp_path):
    before = contents(models / "oct")
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "maculens", "calibrate", models / "oct", "--labels", folders]
    ended = subprocess.run(
        [*command, "--out", tmp_path / "new"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "120"},
        capture_output=True,
        text=True,
    )
    assert "amd: sensitivity" in ended.stdout, ended.stderr
    assert "Too few cases for a risk of 1.0%: there are 12" in ended.stderr
    assert contents(models / "oct") == before
    old, new = (
        Analyzer(f).analyze(folders / "amd" / "0.png") for f in (models / "oct", tmp_path / "new")
    )
    assert (new.diagnosis.label, new.model.version) == ("amd", "1.0.0+calibrated")
    assert new.model.sha256 != old.model.sha256


def test_a_table_with_no_split_is_scored_whole_unless_the_model_was_fitted_on_it(
    models, folders, tmp_path, capsys
):
    assert (
        evaluate_bundle(models / "oct", folders, None, tmp_path / "a").sources["all"].images == 30
    )
    assert "Scoring 30 of the 30 rows" in capsys.readouterr().err
    calibrate_bundle(models / "oct", folders, tmp_path / "new", None, {}, report=tmp_path / "a")
    assert (
        evaluate_bundle(tmp_path / "new", folders, None, tmp_path / "b").sources["all"].images == 6
    )


@pytest.mark.parametrize("out", [".", "oct", "oct/inside"])
def test_calibrate_writes_over_no_bundle(models, folders, out):
    with pytest.raises(OutputError):
        calibrate_bundle(models / "oct", folders, models / out, None, {})


def test_a_site_trains_its_own_classes_from_a_shipped_bundle(folders, tmp_path):
    (folders / "amd").rename(folders / "Epiretinal membrane")
    arguments = [
        "train",
        "oct-site",
        "--start-from=oct",
        f"--labels={folders}",
        f"--out={tmp_path}",
    ]
    changes = ["gate=false", "schedule={epochs=1, batch=6, trunk_rate=1e-9}"]
    arguments += [f"--set={change}" for change in changes]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    analysis = Analyzer(tmp_path / "oct").analyze(encoded(b_scan(99)))
    assert (list(analysis.classes), analysis.lesions) == (
        ["normal", "other", "epiretinal_membrane"],
        {},
    )
    assert {"amd", "cnv"} < set(analysis.not_assessed)
    own, shipped = (read_network(path).trunk.backbone for path in (tmp_path / "oct", Path("oct")))
    assert np.allclose(own.conv_stem.weight.detach(), shipped.conv_stem.weight.detach(), atol=1e-3)
    manifest = json.loads((tmp_path / "oct" / "manifest.json").read_text())
    assert "octid" in manifest["sources"]
    assert manifest["training"]["maps"] == read_network(Path("oct")).recipe.maps.model_dump()
    assert (tmp_path / "split.csv").read_text().count(",train") == 18


def test_a_bundle_of_the_other_modality_is_no_start(folders, tmp_path):
    with pytest.raises(TrainingError, match="does not read oct"):
        train_bundle(read_recipe("oct-site"), Tables(folders), tmp_path, start_from=Path("fundus"))


def sheet_of(*rows):
    return Sheet(None, list(rows[0]), [Row(f"row {n}", cells) for n, cells in enumerate(rows, 2)])


def test_a_slip_of_the_pen_is_no_new_class():
    with pytest.raises(LabelError, match="row 3: diagnosis is 'adm'"):
        with_new_findings(read_recipe("oct"), sheet_of({"diagnosis": "AMD"}, {"diagnosis": "ADM"}))


def test_a_further_column_is_learned_only_when_it_is_named(capsys):
    sheet = sheet_of({"amd": "1", "naevus": "no", "atrophy": "yes", "smoker": "yes"})
    vocabulary = with_new_findings(read_recipe("fundus"), sheet, ["Naevus"], ["atrophy"]).vocabulary
    assert (list(vocabulary.classes)[-1], list(vocabulary.lesions)[-1]) == ("naevus", "atrophy")
    assert "atrophy" not in vocabulary.not_assessed
    assert "Not learned: smoker." in capsys.readouterr().err
