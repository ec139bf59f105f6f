from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from node_train.identification.readers import Source, read_series

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "data.npz", **content)
        else:
            (path := tmp_path / "data.csv").write_text(content)
        return read_series(Source.from_keys({"path": path, "time": "t", "observed": "y"} | keys))

    return read


def table(times):
    return "t;y\n" + "".join(f"{time};{i}\n" for i, time in enumerate(times))


def test_shuffled_rows_become_series_in_order_of_name_and_time(read):
    records = read(
        "Run,T,Y,U,note\n10,0.5,NA,1,\n2,3,30,,x\nNA,0,7,0,\n2,1,10,5,\n10,0,4,,\n2,1.5,,6,\n",
        id="run",
        inputs=["u"],
    )
    assert records.ids == ("2", "10", "NA")
    assert records.lengths.tolist() == [3, 2, 1]
    assert records.times.tolist() == [1, 1.5, 3, 0, 0.5, 0]
    np.testing.assert_array_equal(records.observed[:, 0], [10, NAN, 30, 4, NAN, 7])
    np.testing.assert_array_equal(records.inputs[:, 0], [5, 6, NAN, NAN, 1, 0])


def test_names_that_look_alike_are_joined_if_they_are_the_same_text_else_pointed_out(read, capsys):
    records = read("t,y,id\n0,1,\u00e9\n1,2,e\u0301\n0,3,Aa\n0,4,aa\n", id="id")
    assert records.ids == ("Aa", "aa", "\u00e9")
    assert "'Aa' and 'aa' are read as two series" in capsys.readouterr().err


def test_without_a_time_column_each_series_counts_its_own_rows(read):
    records = read("id,y\na,1\nb,5\n,\na,NA\n\na,3\nb,6\n", time=None, dt=4, id="id")
    assert records.times.tolist() == [0, 4, 8, 0, 4]
    np.testing.assert_array_equal(records.observed[:, 0], [1, NAN, 3, 5, 6])


@pytest.mark.parametrize(
    ("times", "keys"),
    [
        (["2024-02-01", "2024-02-13 12:00"], {}),
        (["2024-02-01T01:00:00+01:00", "2024-02-13T12:00:00Z"], {}),
        (["2024/02/01 00:00", "2024/02/13 12:00"], {}),
        (["01.02.2024 00:00", "13.02.2024 12:00"], {}),
        (["2/1/2024 12:00 AM", "2/13/2024 12:00 PM"], {}),
        (["01-02-2024 00:00:00.000", "13-02-2024 12:00:00.000"], {}),
        (["1 Feb 2024", "February 13, 2024 12:00"], {}),
        (["2024020100", "2024021312"], {"time_format": "%Y%m%d%H"}),
    ],
)
def test_dates_are_days_since_1970(read, times, keys):
    assert read(table(times), **keys).times.tolist() == [19754, 19766.5]


@pytest.mark.parametrize(
    ("times", "spacings"),
    [
        (["01/02/2024", "01/03/2024"], {"%d/%m/%Y": 29, "%m/%d/%Y": 1}),
        (["20240131", "20240201"], {"%Y%m%d": 1, "number": 70}),
        (["13-01-24", "14-01-24"], {"%d-%m-%y": 1, "%y-%m-%d": 365}),
    ],
)
def test_ambiguous_dates_are_refused_with_the_keys_that_settle_them(read, times, spacings):
    with pytest.raises(ValueError, match=r"data\.csv, row 2, column 't'") as error:
        read(table(times))
    for form, spacing in spacings.items():
        assert form in str(error.value)
        assert np.diff(read(table(times), time_format=form).times) == spacing


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (table([1, 2, 1]), {}, r"row 4, column 't': the time 1.0 is also in row 2.*data\.id"),
        (table([1, "", 3]), {}, r"row 3, column 't': the time is missing"),
        (table(["x", 2, 3]), {}, r"row 2, column 't': 'x' is not a number"),
        (table(["2024-02-28", "2024-02-30"]), {}, r"row 3, column 't': '2024-02-30' is not a date"),
        (table(["2024-02-28", "today"]), {}, r"row 3, column 't': 'today' is not a date"),
        (table(["13/01/2024", "01/14/2024"]), {}, r"row 3, column 't'.*form %d/%m/%Y"),
        (table(["10:00", "10:30"]), {}, r"row 2, column 't'.*data\.time_format"),
        (table(["2024-02-01 10:00Z", "2024-02-01 11:00"]), {}, r"row 3, column 't'.*zone"),
        ("t,y,id\n1,1,a\n2,2,\n", {"id": "id"}, r"row 3, column 'id': the series has no name"),
        ("id,t,y\n#1,1,1\nb,2,2\n", {"id": "id"}, r"row 2, column 'id'.*comment"),
        ("t,y,u\n1,1,\n2,2,\n", {"inputs": "u"}, r"row 2, column 'u': this input has no value"),
        ("y\n1\n\n3\n", {"time": None, "dt": 1}, r"row 3, column 'y'.*Write NA"),
    ],
)
def test_bad_series_are_refused_with_file_row_and_column(read, content, keys, message):
    with pytest.raises(ValueError, match=rf"data\.csv, {message}"):
        read(content, **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": None}, r"data\.path=FILE"),
        ({"observed": []}, r"data\.observed"),
        ({"time": None}, r"exactly one of data\.time"),
        ({"dt": 1}, r"exactly one of data\.time"),
        ({"time": None, "dt": -1}, r"data\.dt is -1"),
        ({"inputs": ["y"]}, r"'y' is named twice"),
        ({"observe": "y"}, r"no key data\.observe\b"),
    ],
)
def test_bad_keys_are_named(read, keys, message):
    with pytest.raises(ValueError, match=message):
        read(table([1, 2]), **keys)


@pytest.mark.parametrize(
    ("arrays", "keys"),
    [
        ({"t": [0, 1, 2, 0, 1], "y": [1, 2, 3, 4, 5], "id": [0, 0, 0, 1, 1]}, {"id": "id"}),
        ({"t": [[0, 1, 2], [0, 1, NAN]], "y": [[1, 2, 3], [4, 5, NAN]]}, {}),
        ({"t": [[0, 1, 2], [0, 1, NAN]], "y": [[[1], [2], [3]], [[4], [5], [NAN]]]}, {}),
    ],
)
def test_npz_series_may_be_end_to_end_or_padded(read, arrays, keys):
    records = read(arrays, **keys)
    assert records.ids == ("0", "1")
    assert records.times.tolist() == [0, 1, 2, 0, 1]
    assert records.observed.tolist() == [[1], [2], [3], [4], [5]]


def test_the_times_show_which_axis_of_an_npz_array_is_which(read):
    y = np.arange(6).reshape(3, 2)
    channels = read({"t": [0, 1, 2], "y": y})
    assert (channels.observed_names, channels.observed.tolist()) == (("y[0]", "y[1]"), y.tolist())
    assert read({"t": [0, 1], "y": y}).lengths.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"Save it as \[series, times, channels\]"):
        read({"t": [0, 1], "y": y[:2]})
    with pytest.raises(ValueError, match=r"array 't': its shape \(2,\) does not go with"):
        read({"t": [0, 1], "y": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"index \[1\], array 't': the time is missing"):
        read({"t": [0, NAN, 2], "y": [1, 2, 3]})


def test_the_benchmark_files_read_unchanged(data_dir):
    path = Path(data_dir, "cascaded_tanks.csv")
    tanks = read_series(Source(str(path), ("yEst",), dt=4, inputs=("uEst",)))
    truth = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(2, 0))
    np.testing.assert_allclose(np.hstack([tanks.observed, tanks.inputs]), truth, rtol=1e-15)
    path = Path(data_dir, "hudson_bay_lynx_hare.csv")
    pelts = read_series(Source(str(path), ("lynx", "hare"), time="year"))
    truth = np.loadtxt(path, delimiter=",", skiprows=3)
    np.testing.assert_allclose(np.column_stack([pelts.times, pelts.observed]), truth, rtol=1e-15)


def log(times, **columns):
    return pd.DataFrame({"t": times, "y": np.arange(len(times)), **columns}).to_csv(index=False)


def stamps(start, form="%F %T", zone=None):
    return pd.date_range(start, periods=100, freq="121s", tz=zone).strftime(form)


@pytest.mark.parametrize(
    ("times", "keys", "row"),
    [
        (stamps("2024-01-01 22:00", "%T"), {"time_format": "%H:%M:%S"}, 62),
        (stamps("2024-10-27 01:00", zone="Europe/Berlin"), {}, 62),
        (np.r_[0:600:10, 3:400:10], {}, 62),
        (np.r_[0:600:10, 3], {}, 62),
        (np.r_[40:100, 0:40], {}, 62),
        (np.arange(300) * 1001 % 65536, {}, 68),
        (np.r_[0:600:10, 3:400:10][::-1], {}, 42),
    ],
    ids=["midnight", "summer", "reset", "at the end", "one turn", "counter", "newest first"],
)
def test_a_clock_that_steps_back_is_refused_with_its_row(read, times, keys, row):
    with pytest.raises(ValueError, match=rf"data\.csv, row {row}, column 't': the clock steps"):
        read(log(times), **keys)


def test_one_reset_is_found_among_many_short_series(read):
    times = np.r_[np.tile([0, 1, 2, 4, 8], 6), 0, 4, 8, 1, 2]
    with pytest.raises(ValueError, match=r"row 35, column 't'.*from 8 in row 34 to 1"):
        read(log(times, id=np.repeat(np.arange(7), 5)), id="id")


@pytest.mark.parametrize(
    "order",
    [
        *(np.random.default_rng(seed).permutation(size) for seed, size in enumerate([4, 20, 300])),
        np.arange(100)[::-1],
        np.r_[1, 0, 2:50, 51, 50, 52:100],
        np.r_[0:30, 31:100, 30],
        sorted(range(1000), key=str),
    ],
    ids=["few", "some", "many", "newest first", "swapped", "a late row", "sorted as text"],
)
def test_rows_that_are_only_out_of_order_are_sorted(read, order):
    records = read("t,y\n" + "".join(f"{time},{2 * time}\n" for time in order))
    assert records.observed[:, 0].tolist() == list(range(0, 2 * len(order), 2))


def test_blocks_are_sorted_if_they_are_of_other_columns_or_of_dates_that_join_up(read):
    blocks = "".join(f"{t},{t},\n" for t in range(30)) + "".join(f"{t},,1\n" for t in range(30))
    assert read("t,y,z\n" + blocks, observed=["y", "z"]).observed.tolist() == [
        [t, 1] for t in range(30)
    ]
    records = read(log(np.roll(stamps("2024-01-01 22:00"), 40)))
    assert records.observed[:, 0].tolist() == [*range(40, 100), *range(40)]


ROWS = "".join(f"{k},{k % 3},{k / 7:.3f}\n" for k in range(20))
LATER = "".join(f"{k},{k % 3},{k / 7:.3f}\n" for k in range(20, 40))
LOGS = {
    "ranges as units": f"t,u,y\ns,0-10V,4-20 mA\n{ROWS}{LATER}",
    "pure number": f"t,u,y\ns,1,m\n{ROWS}{LATER}",
    "two rows of units": f"t,u,y\ns,V,degC\n,Smp,Avg\n{ROWS}{LATER}",
    "restart": f"Logger A\nt,u,y\ns,V,m\n{ROWS}Logger A\nt,u,y\ns,V,m\n{LATER}",
    "joined files": f"\ufefft,u,y\n{ROWS}\ufefft,u,y\n{LATER}t,u,y",
    "percent": f"% rig 2\n% t,u,y\n{ROWS}%valve opened, 3 turns\n{LATER}",
    "closing lines": f"t,u,y\n{ROWS}{LATER}\nEnd of log, by user\nStopped at 12:30:01,,\n",
    "cut in a cell": f"t,u,y\n{ROWS}{LATER}40,1,5.7",
    "cut between cells": f"t,u,y\n{ROWS}{LATER}40,1,",
    "cut in the time": f"t,u,y\n{ROWS}{LATER}4",
    "no last line break": f"t,u,y\n{ROWS}{LATER}".rstrip(),
}


@pytest.mark.parametrize("form", LOGS)
def test_a_log_reads_like_a_clean_table(read, form):
    records = read(LOGS[form], inputs="u")
    assert records.times.tolist() == list(range(40))
    np.testing.assert_allclose(records.observed[:, 0], np.arange(40) / 7, atol=5e-4)


def test_a_name_may_start_as_a_comment_does(read):
    assert read("%RH,t\n40,0\n41,1\n", observed="%RH").observed.tolist() == [[40], [41]]


@pytest.mark.parametrize("separator", [",", " "])
def test_a_date_and_a_time_of_day_are_joined(read, separator):
    text = "day,clock,y\n13.02.2024,18:00,1\n14.02.2024,06:00,2\n".replace(",", separator)
    assert read(text, time=["day", "clock"]).times.tolist() == [19766.75, 19767.25]


@pytest.mark.parametrize("form", ["%d %b %Y %H:%M", "%B %d %Y %I:%M %p", "%H:%M %d %b %Y"])
def test_dates_with_month_names_are_read_right(read, form):
    times = pd.date_range("2024-05-01 01:00", periods=1000, freq="187min")
    assert (read(log(times.strftime(form))).dates == times.to_numpy()).all()


def test_a_whole_header_outranks_given_names_and_a_short_one_does_not(read):
    keys = {"names": ["t", "u", "y"], "inputs": "u"}
    for text in "0,1,2\n1,3,4\n", "t,y,u\n0,2,1\n1,4,3\n", "u,y\n0,1,2\n1,3,4\n":
        assert read(text, **keys).observed.tolist() == [[2], [4]]
    with pytest.raises(ValueError, match=r"row 1: the header has 'y' in another column"):
        read("t,y,pump\n0,2,1\n1,4,3\n", **keys)
