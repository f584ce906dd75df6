import csv
import json

import pytest
from typer.testing import CliRunner

from dicoms import dicom
from generated import encoded, fundus, volume
from maculens import Analyzer
from maculens.cli import app
from maculens.errors import LabelError, OutputError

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


def test_linked_folders_and_unknown_pictures_get_rows(run, tmp_path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "eye.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "deep" / "linked").symlink_to(elsewhere)
    (tmp_path / "deep" / "loop").symlink_to(tmp_path / "deep")
    ended = run(".")
    names = [json.loads(line)["file"] for line in ended.stdout.splitlines()]
    assert names[2:] == ["deep/IM0001", "deep/linked/eye.heic"]
    assert "1 .txt" in ended.stderr


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_changed_file_replaces_its_row_and_other_options_are_refused(run, tmp_path, name):
    run("=1+1.png", "--out", name)
    (tmp_path / "=1+1.png").write_bytes(encoded(fundus()))
    run("=1+1.png", "--out", name)
    text = (tmp_path / name).read_text()
    assert (text.count("=1+1.png"), '"normal"' in text) == (1, True)
    with pytest.raises(OutputError, match="options"):
        run("=1+1.png", "--out", name, "--modality", "oct")


def test_a_worklist_has_a_row_and_a_report_for_each_study_most_urgent_first(run, tmp_path):
    (tmp_path / "day").mkdir()
    visits = {
        "=A": (fundus(), fundus(1)),
        "B/../": (fundus(), None),
        "C": (fundus(), fundus(spot=(0.31, 0.69))),
    }
    for number, (patient, eyes) in enumerate(visits.items()):
        for side, picture in zip("RL", eyes, strict=True):
            if picture:
                file = dicom(
                    picture, PatientID=patient, ImageLaterality=side, StudyInstanceUID=f"1.{number}"
                )
                (tmp_path / "day" / f"{number}{side}").write_bytes(file)
    assert run("day", "--by-patient", "--out", "list.csv", "--reports", "pdf").exit_code == 0
    rows = [*csv.DictReader((tmp_path / "list.csv").read_text("utf-8-sig").splitlines())]
    assert [(row["patient"], row["action"], row["left_eye"]) for row in rows] == [
        ("C", "refer", "refer"),
        ("B/../", "retake", "retake"),
        ("'=A", "none", "none"),
    ]
    assert (rows[0]["name"], rows[0]["date"]) == ("Müller, Jürgen", "2026-01-02")
    assert {row["report"] for row in rows} == {path.name for path in (tmp_path / "pdf").iterdir()}


def test_a_table_says_whose_each_picture_is_and_a_lost_one_stops_clearing(run, tmp_path):
    (tmp_path / "day").mkdir()
    for seed, name in enumerate("abcde"):
        fundus(seed).save(tmp_path / "day" / f"{name}.png")
    rows = "a.png;1;OD;31.1.2026\nb.png;1;left;31-Jan-2026\nc.png;2;R;\nd.png;2;L;\nlost.png;2;L;\n"
    (tmp_path / "t.csv").write_text(f"Image;Patient ID;Eye;Date\n{rows}")
    ended = run("day", "--by-patient", "--table", "t.csv")
    actions = {row["patient"]: row["action"] for row in csv.DictReader(ended.stdout.splitlines())}
    assert (actions, ended.exit_code) == ({"1": "none", "2": "retake", "": "retake"}, 1)
    faults = {
        "a.png,1,01/02/2026,": "row 2: the date .* is not plain",
        "a.png,1,2026-02-01,\nb.png,1,,": "row 3: give each of this patient's rows a date",
        "a.png,1,,Ann\nb.png,1,,Bob": "row 3: .* another name",
    }
    for rows, words in faults.items():
        (tmp_path / "t.csv").write_text(f"image,patient,date,name\n{rows}\n")
        with pytest.raises(LabelError, match=words):
            run("day", "--by-patient", "--table", "t.csv")
