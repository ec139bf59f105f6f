import io
import zipfile

import numpy as np
import pytest

from node_train.data import files, read_arrays, read_table

VALUES = [[0.5, 1200.25], [-1.5, 3.0], [2.0, 0.004]]
SAVED = {
    "clean": "a,b\n0.5,1200.25\n-1.5,3\n2,4e-3\n",
    "tabs": "a\tb\n0.5\t1200.25\n-1.5\t3\n2\t0.004\n",
    "spaces": "  a   b\n0.5 1200.25\n-1.5   3 \n\n 2 0.004\n",
    "decimal commas": "a;b\n0,5;1200,25\n-1,5;3\n2;4,0E-03\n",
    "semicolons with points": "a;b\n0.5;1200.25\n-1.5;3\n2;0.004\n",
    "tabs with decimal commas": "a\tb\n0,5\t1200,25\n-1,5\t3\n2\t0,004\n",
    "quoted decimal commas": 'a,b\n"0,5","1200,25"\n"-1,5",3\n2,"0,004"\n',
    "thousands": 'a,b\n0.5,"1,200.25"\n\u22121.5,3\n2,0.004\n',
    "european thousands": "a;b\n0,5;1.200,25\n-1,5;3\n2;0,004\n",
    "mark and crlf": "\ufeffa,b\r\n0.5,1200.25\r\n-1.5,3\r\n2,0.004\r\n",
    "titles": 'The 5" a b rig,\nRate,100\n\na,b\n0.5,1200.25\n-1.5,3\n2,0.004',
    "comments": "# a,b\na,b\n0.5,1200.25\n# one, two, three, four\n-1.5,3\n#9,9\n2,0.004\n",
    "numpy header": "# made today\n# a,b\n0.5,1200.25\n-1.5,3\n2,0.004\n",
    "blank rows": "\na,b\n\n0.5,1200.25\n,\n-1.5,3\n  \n2,0.004\n,,,\n\n",
    "trailing commas": "a,b\n0.5,1200.25,,\n-1.5,3,\n2,0.004,\n",
    "padding": '"a" , "b"\n 0.5 , 1200.25 \n-1.5, 3\n2, "0.004"\n',
    "row labels": ",a,b\n0,0.5,1200.25\n1,-1.5,3\n2,2,0.004\n",
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("columns", [None, ["a", "b"]])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(save, form, columns):
    names, values = read_table(save(SAVED[form]), columns)
    assert names == ("a", "b")
    np.testing.assert_allclose(values, VALUES, rtol=1e-15)


def test_case_and_spaces_in_names_count_only_where_they_tell_columns_apart(save):
    path = save("t,T, Flow  Rate ,note\n1,2,3,fine\n")
    assert read_table(path, ["T", "flow rate", "t"])[1].tolist() == [[2, 3, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# c\na,b\n1,2\n\n# c\n3,oops\n", r"row 6, column 'b': 'oops' is not a number"),
        ("a,b\n1,2\n#DIV/0!,3\n", r"row 3, column 'a': '#DIV/0!' is not a number"),
        ("a,b\n1,2\n3,\n", r"row 3, column 'b': the value is missing"),
        ("a,b\n1,2\nNA,NA\n", r"row 3, column 'a': the value is missing"),
        ("a,b\n1,inf\n", r"row 2, column 'b': 'inf' is not a finite"),
        ("title\na,bb\n1,2\n", r"row 2: there is no column 'b'.*Did you mean 'bb'"),
        ("x,y\n1,2\n", r"row 1: there is no column 'a'. The columns are 'x', 'y'"),
        ("a,b,b\n1,2,3\n", r"columns 2 and 3 are both named 'b'"),
        ("a,b\n1,5,2,5\n", r"row 2, column 3: the row has more cells"),
        ("a,b\n" + "1,2\n" * 600 + "1,5,2,5\n", r"row 602, column 3: the row has more cells"),
        ("a b\n1 2\n3\n4 5\n", r"row 3: it has fewer than 2 cells"),
        ("a;b\n1,5;2\n3;2.5\n", r"row 3, column 'b': '2.5' has the decimal mark"),
        ('a,b\n1,2\n3,"4\n5,6\n', r"row 3: a double quote is never closed"),
        ("1,2\n3,4\n", r"Add a line of column names"),
        ("a,b\n", r"no rows of data"),
        ("", r"is empty"),
        ("a,b\n1,2\n3,4 \u00b0C\n".encode("cp1252"), r"row 3: this is not UTF-8"),
        ("a,b\n1,2\x005\n", r"row 2: this is not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_table_is_refused_with_the_file_and_the_place(save, content, message):
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read_table(save(content), ["a", "b"])


def test_a_mark_that_could_be_decimals_or_thousands_needs_the_key(save):
    path = save("a\tb\n1\t900\n2\t1,250\n")
    with pytest.raises(ValueError, match=r"row 3, column 'b'.*'1,250'.*data\.decimal=comma"):
        read_table(path)
    assert read_table(path, decimal="comma")[1][1, 1] == 1.25
    assert read_table(path, decimal="point")[1][1, 1] == 1250


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit of 1 GiB"):
        read_table(path)


def test_a_small_file_that_would_fill_a_huge_table_is_refused(save):
    path = save(",".join(f"c{i}" for i in range(5000)) + "\n" + "1\n" * 50_000)
    with pytest.raises(ValueError, match="cells, over the limit"):
        read_table(path, ["c0"])


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv"):
        read_table(tmp_path / "nowhere.csv")
    with pytest.raises(ValueError, match="not an ordinary file"):
        read_table(tmp_path)


def test_arrays_keep_their_shape_and_optional_ones_may_be_absent(tmp_path):
    x = np.arange(6, dtype=">f4").reshape(2, 3)
    np.savez_compressed(tmp_path / "d.npz", x=x, y=[1, 0], unused=np.array([{}]))
    arrays = read_arrays(tmp_path / "d.npz", ["x"], optional=["y", "x_test"])
    assert {k: v.tolist() for k, v in arrays.items()} == {"x": x.tolist(), "y": [1, 0]}
    assert arrays["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": [1]}, "no array 'x'. It has: z"),
        ({"x": np.array([{}])}, "pickled Python objects"),
        ({"x": [[1, 2], [np.nan, 3]]}, r"index \[1, 0\]: nan is not a finite"),
        ({"x": ["a"]}, "Save real numbers"),
        ({"x": []}, "it is empty"),
    ],
)
def test_bad_arrays_are_refused_by_name(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ValueError, match=rf"d\.npz.*{message}"):
        read_arrays(tmp_path / "d.npz", ["x"])


def test_a_cut_off_npz_is_refused(tmp_path):
    path = tmp_path / "d.npz"
    np.savez(path, x=np.ones(100))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="not a complete NPZ"):
        read_arrays(path, ["x"])


def test_an_npz_that_declares_a_huge_array_is_refused_before_it_is_allocated(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match="over the limit of 4 GiB"):
        read_arrays(tmp_path / "d.npz", ["x"])
