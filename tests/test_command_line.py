import csv
import json

import pytest
from typer.testing import CliRunner

from dicoms import dicom
from generated import encoded, fundus, volume
from maculens import Analyzer
from maculens.cli import app
from maculens.errors import OutputError

SICK = encoded(fundus(spot=(0.31, 0.69)))


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep").mkdir()
    (tmp_path / ".trash").mkdir()
    (tmp_path / ".trash" / "old.png").write_bytes(SICK)
    files = {
        "=1+1.png": SICK,
        "broken.jpg": b"text",
        "deep/IM0001": dicom(volume("..x")),
        "notes.txt": b"text",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return lambda *arguments: CliRunner().invoke(
        app, ["analyze", "--models", str(models), *arguments], catch_exceptions=False
    )


def test_a_folder_gives_the_answers_of_the_service_past_a_bad_file(run, analyzer):
    ended = run(".")
    sick, broken, scan = map(json.loads, ended.stdout.splitlines())
    assert sick == {"file": "=1+1.png", **analyzer.analyze(SICK).model_dump(mode="json")}
    assert (broken["code"], scan["scope"], ended.exit_code) == ("not_an_image", "volume", 1)
    assert "broken.jpg" in ended.stderr
    assert run("deep").exit_code == 0


def test_a_missing_file_is_reported(run):
    assert json.loads(run("absent.png").stdout)["code"] == "unreadable_file"


def test_a_csv_cell_never_starts_a_formula(run):
    sick, broken, _ = csv.DictReader(run(".", "--format", "csv").stdout.splitlines())
    assert (sick["file"], sick["diagnosis"], sick["referral"]) == ("'=1+1.png", "amd", "yes")
    assert float(sick["p_drusen"]) > 0.5
    assert (broken["status"], broken["referral"]) == ("error", "")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_interrupted_run_resumes(run, tmp_path, monkeypatch, name):
    run(".", "--out", name)
    whole = (tmp_path / name).read_text()
    (tmp_path / name).write_text(whole[:-40])
    seen, analyze = [], Analyzer.analyze
    monkeypatch.setattr(
        Analyzer, "analyze", lambda s, data, **o: seen.append(data) or analyze(s, data, **o)
    )
    assert run(".", "--out", name).exit_code == 1
    assert (tmp_path / name).read_text() == whole
    assert (len(seen), SICK in seen) == (2, False)


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_someone_elses_file_is_left_alone(run, tmp_path, format):
    with pytest.raises(OutputError):
        run("deep", "--out", "notes.txt", "--format", format)
    assert (tmp_path / "notes.txt").read_text() == "text"


def test_overlays_are_saved_and_not_analysed_in_turn(run, tmp_path):
    lines = [run(".", "--overlays", "drawn").stdout.splitlines() for _ in range(2)]
    assert lines[0] == lines[1]
    assert next(tmp_path.glob("drawn/=1+1-*-drusen.overlay.jpg")).read_bytes()[:2] == b"\xff\xd8"
