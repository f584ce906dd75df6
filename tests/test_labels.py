import numpy as np
import pytest

from handmade import OCT
from maculens.errors import LabelError
from maculens.evaluation.labels import read_cases
from maculens.inference.vocabulary import Vocabulary

CLEAN = (
    "image,patient,split,diagnosis,cnv\nin/a,p1,train,amd,1\nin/b,p2,val,normal,\nin/c,p3,test,,0\n"
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abc":
        (tmp_path / "in" / name).touch()

    def read(text):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return read_cases(tmp_path / "labels.csv", Vocabulary(**OCT))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.upper().replace("IN/A", "in/a").replace("IN/B", "in/b").replace("IN/C", "in/c"),
        "Clinic export,,,,\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace("/", "\\").replace(",1\n", ",yes\n").replace(",0\n", ",No\n"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    cases = read(text)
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
        ("cnv", "cvn", "column named cnv"),
        ("amd,1", "amd,1,0", "row 2: it has more cells"),
    ],
)
def test_a_fault_is_named_with_its_row(read, old, new, message):
    with pytest.raises(LabelError, match=message):
        read(CLEAN.replace(old, new))
