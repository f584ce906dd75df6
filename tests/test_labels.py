import numpy as np
import pytest
from openpyxl import Workbook

from dicoms import dicom
from generated import b_scan, tiff, volume
from handmade import FUNDUS, OCT
from maculens.bundle.vocabulary import Vocabulary
from maculens.datasets.labels import cases_of, read_cases
from maculens.datasets.sheets import read_sheet
from maculens.errors import LabelError
from maculens_training.recipes.schema import read_recipe

CLEAN = (
    "image,patient,split,diagnosis,cnv\nin/a,p1,train,amd,1\nin/b,p2,val,normal,\nin/c,p3,test,,0\n"
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate("abc"):
        b_scan(seed).save(tmp_path / "in" / name, "PNG")
    b_scan(0).save(tmp_path / "in" / "twin", "BMP")
    (tmp_path / "in" / "volume").write_bytes(tiff(volume(".x.."), photometric="minisblack"))
    (tmp_path / "in" / "text").write_text("no picture")

    def read(text):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_cases(tmp_path / "labels.csv", Vocabulary(**OCT))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("p1", "Müller").encode("cp1252"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(";1\n", ";1,00\n").replace(";0\n", ";0E+00\n"),
        CLEAN.replace(",", " , "),
        CLEAN.upper().replace("IN/A", "in/a").replace("IN/B", "in/b").replace("IN/C", "in/c"),
        "Clinic export,,,,\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace("/", "\\").replace(",1\n", ",yes\n").replace(",0\n", ",No\n"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    assert_clean(read(text))


def test_a_workbook_reads_as_the_clean_table(read, tmp_path):
    book = Workbook()
    book.active.append(["Notes on this export"])
    sheet = book.create_sheet()
    for row in (
        ["Clinic export"],
        [],
        [None, "Image ", "Patient", "Split", "Diagnosis", "CNV"],
        [None, "in\\a", 1, "Training", "AMD", True],
        [],
        [None, "in/b", 2, "Validation", " Normal"],
        [None, "in/c", 3.0, "test", None, 0],
    ):
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    cases = read_cases(tmp_path / "labels.xlsx", Vocabulary(**OCT))
    assert_clean(cases)
    assert [case.patient for case in cases] == ["1", "2", "3"]
    sheet.merge_cells("C6:C7")
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(LabelError, match="row 7: this test patient is also in val"):
        read_cases(tmp_path / "labels.xlsx", Vocabulary(**OCT))
    book.copy_worksheet(sheet)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(LabelError, match="several sheets"):
        read_cases(tmp_path / "labels.xlsx", Vocabulary(**OCT))


def test_a_stray_cell_far_below_is_named_and_not_loaded(tmp_path):
    book = Workbook()
    book.active.append(["image", "diagnosis"])
    book.active["Z1048576"] = "x"
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(LabelError, match="stray cell in row 1048576"):
        read_sheet(tmp_path / "labels.xlsx")


def test_a_programmes_own_sheet_is_read_by_its_headings_and_grades(read, tmp_path):
    rows = "in/a,7,OD,R2,test\nin/b,7,Left,1,test\nin/c,8,,r3,test\n"
    (tmp_path / "own.csv").write_text(f"File name,Patient ID,Side,Final grade,split\n{rows}")
    sheet = read_sheet(tmp_path / "own.csv", {"image": "File name", "dr_grade": "Final grade"})
    vocabulary = read_recipe("fundus").vocabulary
    cases = cases_of(sheet, vocabulary)
    steps = [list(vocabulary.findings).index(name) for name in vocabulary.scales["dr_grade"].steps]
    assert [(case.patient, case.eye) for case in cases] == [("7", "R"), ("7", "L"), ("8", "")]
    expected = [[1, 1, np.nan, 0], [1, 0, 0, 0], [1, 1, 1, 1]]
    np.testing.assert_array_equal([case.labels[steps] for case in cases], expected)
    with pytest.raises(LabelError, match="no column headed grade"):
        read_sheet(tmp_path / "own.csv", {"image": "File name", "dr_grade": "Grade"})


def assert_clean(cases):
    assert [(case.image.name, case.split) for case in cases] == [
        ("a", "train"),
        ("b", "val"),
        ("c", "test"),
    ]
    expected = [[1, 0, 0, 1], [0, 0, 1, np.nan], [np.nan, np.nan, np.nan, 0]]
    np.testing.assert_array_equal([case.labels for case in cases], expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("p2", "p1", "row 3: this val patient is also in train"),
        ("normal", "glaucoma", "row 3: diagnosis is 'glaucoma'"),
        ("amd,1", "amd,2", "row 2: cnv is '2'"),
        ("in/c", "in/d", "row 4: its image does not exist"),
        ("in/c", "in/text", "row 4: The upload is not"),
        ("in/c", "in/volume", "row 4: its file has 4 frames"),
        ("in/c", "in/twin", "row 4: twin is the same picture as a, which is in train"),
        ("patient", "split", "several columns named split"),
        ("diagnosis", "dx", "need a column named diagnosis"),
        ("cnv", "cvn", "column named cnv"),
        ("amd,1", "amd,1,0", "row 2: it has more cells"),
    ],
)
def test_a_fault_is_named_with_its_row(read, old, new, message):
    with pytest.raises(LabelError, match=message):
        read(CLEAN.replace(old, new))


def test_duplicates_on_one_side_are_named(read, capsys):
    assert len(read(CLEAN + "in/twin,p4,train,macular hole,\n")) == 4
    assert "row 5: twin is the same picture as a, with other labels" in capsys.readouterr().err


def test_a_frame_of_a_volume_is_a_case(read):
    (case,) = read("image,split,frame,diagnosis\nin/volume,train,2,amd\n")
    assert np.array_equal(next(case.opened().frames()).image, volume(".x..")[1])


def test_class_folders_are_split_by_their_dicom_patients(tmp_path):
    for index in range(60):
        folder = tmp_path / ("AMD", "Macular hole", "normal")[index // 2 % 3]
        folder.mkdir(exist_ok=True)
        pixels = np.asarray(b_scan(index, (32, 32)))
        (folder / f"IM{index}").write_bytes(dicom(pixels, PatientID=f"P{index // 2}"))
    (tmp_path / "AMD" / "Thumbs.db").write_text("not an image")
    cases = read_cases(tmp_path, Vocabulary(**OCT))
    assert len({(case.patient, case.split) for case in cases}) == 30
    for split, each in {"train": 12, "val": 4, "test": 4}.items():
        assert sum(case.labels[:3] for case in cases if case.split == split).tolist() == [each] * 3


def test_the_split_ignores_row_order_and_keeps_twins_together(tmp_path):
    for index in range(40):
        b_scan(index // 2 if index < 20 else index, (32, 32)).save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,{('amd', 'normal')[index // 2 % 2]}\n" for index in range(40)]
    sides = []
    for order in (rows, rows[::-1]):
        (tmp_path / "t.csv").write_text("image,diagnosis\n" + "".join(order))
        cases = read_cases(tmp_path / "t.csv", Vocabulary(**OCT))
        sides.append({int(case.image.stem): case.split for case in cases})
    assert sides[0] == sides[1]
    assert all(sides[0][index] == sides[0][index + 1] for index in range(0, 20, 2))


def test_folders_label_independent_classes(tmp_path):
    for seed, name in enumerate(("amd", "normal", "other")):
        (tmp_path / "test" / name).mkdir(parents=True)
        b_scan(seed).save(tmp_path / "test" / name / "1.png")
    labels = [case.labels[:3].tolist() for case in read_cases(tmp_path, Vocabulary(**FUNDUS))]
    assert labels == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
