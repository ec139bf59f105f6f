"""Files as they are published: other formats and encodings, and rows that hold no data."""

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.io

from node_train.identification.parts import usable_parts, whole_parts
from node_train.identification.readers import Source, read_series

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **keys):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_series(Source.from_keys({"path": path, "time": "t", "observed": "y"} | keys))

    return read


def assert_holds(records, times, values):
    np.testing.assert_array_equal(records.times, times)
    np.testing.assert_allclose(records.observed[:, 0], values, rtol=1e-14)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_named_and_never_guessed(read, encoding):
    content = "t\ty\tµ\r\n0\t1.5\t1\r\n1\t2.5\t2\r\n".encode(encoding)
    with pytest.raises(ValueError, match=r"data\.encoding="):
        read(content)
    assert_holds(read(content, encoding=encoding, inputs="µ"), [0, 1], [1.5, 2.5])
    with pytest.raises(ValueError, match=r"data\.encoding is 'klingon'"):
        read(content, encoding="klingon")


@pytest.mark.parametrize("header", ["", "% t y\n", "Trial 3\nt y\n"])
def test_names_replace_a_header_that_is_short_or_absent(read, header):
    content = f"{header} 7 0 1.5\n 7 1 2.5\n"
    with pytest.raises(ValueError, match=r"data\.names="):
        read(content, observed="z")
    assert_holds(read(content, names=["run", "t", "z"], observed="z"), [0, 1], [1.5, 2.5])


@pytest.mark.parametrize("separator", [",", " "])
def test_marks_of_missing_values(read, separator):
    content = "t,y\n0,1\n1,-999.0\n2,BQL\n3,.\n4,5\n".replace(",", separator)
    assert_holds(read(content, missing=[-999, "BQL"]), range(5), [1, NAN, NAN, NAN, 5])


@pytest.mark.parametrize("units", ["s,m", "[s],", "date,1/s"])
def test_a_row_of_units_is_skipped_with_a_notice(read, capsys, units):
    assert_holds(read(f"t,y\n{units}\n0,1.5\n1,2.5\n"), [0, 1], [1.5, 2.5])
    assert "row 2 is skipped" in capsys.readouterr().err


def test_a_first_row_with_nothing_observed_is_data(read, capsys):
    assert_holds(read("id,y\na,NA\na,2\n", time=None, dt=1, id="id"), [0, 1], [NAN, 2])
    assert not capsys.readouterr().err


def test_a_totals_row_is_noticed_by_its_label_or_its_sums(read, capsys):
    rows = "id,t,y\na,0,1\na,1,2.5\nb,0,4\nb,2,3\n"
    assert read(rows + "Total,3,10.5\n", id="id").ids == ("a", "b")
    assert "row 6 is skipped" in capsys.readouterr().err
    read(rows + "Gesamt,3,10.5\n", id="id")
    assert "row 6 holds the sums" in capsys.readouterr().err
    assert "Total" in read(rows + "Total,0,5\nTotal,1,6\n", id="id").ids


def test_a_spreadsheets_short_dates(read):
    assert read("t,y\n05-Feb-24,1\n06-Mar-24,2\n").times.tolist() == [19758, 19788]


def test_a_dose_shares_its_time_with_an_observation_in_the_files_order(read):
    records = read("t,amt,y\n0,100,.\n0,.,0\n1,.,5\n1,50,.\n2,7,4\n", doses="amt")
    assert_holds(records, [0, 1, 2], [0, 5, 4])
    assert records.doses[..., 0].tolist() == [[100, 0], [0, 50], [7, 0]]


TABLE = pd.DataFrame({"t": [0, 0.1, 0.2], "y": [1 / 3, NAN, 1e-9]})


def test_workbooks(read):
    def write(path):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="Notes")
            TABLE.to_excel(book, sheet_name="Data", index=False, startrow=2)

    with pytest.raises(ValueError, match=r"'Notes', 'Data'.*data\.sheet="):
        read(write, "data.xlsx")
    assert_holds(read(write, "data.xlsx", sheet="Data"), TABLE.t, TABLE.y)


def test_parquet_and_mat_files(read):
    assert_holds(read(TABLE.set_index("t").to_parquet, "data.parquet"), TABLE.t, TABLE.y)
    arrays = {"t": TABLE.t.to_numpy()[None], "rig": {"y": TABLE.y.to_numpy()[:, None]}}
    records = read(lambda path: scipy.io.savemat(path, arrays), "data.mat", observed="rig.y")
    assert_holds(records, TABLE.t, TABLE.y)


@pytest.mark.parametrize("name", ["data.xlsx", "data.mat", "data.parquet"])
def test_a_damaged_file_is_named(read, name):
    with pytest.raises(ValueError, match=f"{name} is not a"):
        read("t,y\n0,1\n" * 40, name)


def test_a_file_too_large_for_memory_gets_a_message(read, monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=10)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(MemoryError, match=r"not enough free memory to read .*data\.csv"):
        read("t,y\n0,1\n1,2\n")


@pytest.fixture
def parts(tmp_path):
    table = pd.DataFrame({"id": np.arange(100) // 25 + 1, "t": np.arange(100), "y": 1.0})
    table.to_csv(tmp_path / "data.csv", index=False)
    data = {"path": tmp_path / "data.csv", "time": "t", "observed": "y"}

    def parts(**keys):
        whole = whole_parts(data | keys, 0.2, 0.2, hold=True)
        found = usable_parts(whole, data | keys, from_first_row=False)
        ends = {
            name: (x.times[x.bounds[:-1]], x.times[x.bounds[1:] - 1]) for name, x in found.items()
        }
        return {name: np.transpose(x).tolist() for name, x in ends.items()}

    return parts


def test_parts_by_rows_and_by_names(parts):
    assert parts(training={"rows": [30, 80]}, test={"rows": [[0, 20], [90, 100]]}) == {
        "training": [[30, 69]],
        "validation": [[70, 79]],
        "test": [[0, 19], [90, 99]],
    }
    # A gap that a held-out part leaves is not simulated across.
    assert parts(validation={"rows": [40, 50]}, test={"rows": [90, 100]})["training"] == [
        [0, 39],
        [50, 89],
    ]
    assert parts(id="id", validation={"series": 2}, test={"series": [1, 4]}) == {
        "training": [[50, 74]],
        "validation": [[25, 49]],
        "test": [[0, 24], [75, 99]],
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training": {"rows": [0, 60]}, "test": {"rows": [59, 100]}}, "shares rows"),
        ({"test": {"rows": [50, 101]}}, "the file's 100 rows"),
        ({"test": {"rows": 50}}, r"Give \[FIRST,END\]"),
        ({"id": "id", "test": {"series": [5]}}, "names '5'"),
    ],
)
def test_parts_that_cannot_be_are_refused(parts, keys, message):
    with pytest.raises(ValueError, match=message):
        parts(**keys)
