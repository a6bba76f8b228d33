import datetime

import pytest

from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.data.series import read_series


@pytest.mark.parametrize(
    "text",
    [
        "a,DATE,b\n0.25,02/29/2024,3\n1.5,01/31/2024,-2000",
        "day\ta\tb\n31.01.2024\t1,5\t-2.000\n29.02.2024\t0,25\t3",
        'date,a,b\n"Jan 31, 2024",1.5,-2000\n29-Feb-24,0.25,3',
        "date,a,b\n2024-01-31,1.5,-2000\n2024-02-29,0.25,3\n",
        "Export;;\n\nDate;a;b\n2024/2/29 0:00;0,25;3\n2024/1/31 0:00;1,5;-2000\n;;\n",
        ',time,a,b\n0,2024-01-31,1.5e0,"-2,000.0"\n1,2024-02-29,.25,+3\n',
    ],
)
def test_forms_of_a_csv(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    series = read_series(tmp_path / "a.csv")
    assert (series.names, series.values.tolist()) == (["a", "b"], [[1.5, -2000], [0.25, 3]])
    assert series.next_times(2) == [datetime.datetime(2024, 3, 31), datetime.datetime(2024, 4, 30)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,a\n2024-01-01,1\n2024-01-02,\n2024-01-03,1", "line 3, has nothing in the column 'a'"),
        ("date,city\n2024-01-01,Oslo", "has 'Oslo' in the column 'city'.*--columns"),
        ("date,a,b\n2024-01-01,1,n/a\n2024-01-02,2,3", "line 2, has 'n/a' in the column 'b'.*--columns"),
        ("a\n12,5\n13,25\n14,5", "'12,5', which may be a header or a number with a decimal comma"),
        ("date,a\n2024-01-01,NaN", "has 'NaN'"),
        ("date;a\n2024-01-01;1,234", "decimal mark or a thousands separator"),
        ("date;a\n2024-01-01;987\n2024-01-02;1.034", "line 3, has '1.034', which may have a decimal mark"),
        (
            "date,a\n2024-01-01,1\n2024-01-02,1\n2024-01-03,1\n2024-01-09,1",
            "line 5, has '2024-01-09' after '2024-01-03': a gap",
        ),
        ("date,a\n1/30/24,1\n1/31/24,1\n1/31/24,1\n2/1/24,1", "line 4, .* a gap or a repeat"),
        ("time,a\n10,1\n20,1\n30,1\n50,1", "line 5, .* a gap"),
        ("date,a\n2024-01-03,1\n,1\n2024-01-01,1", "line 3, has '' in the column 'date'"),
        ("a\n#DIV/0!\n2", "line 2, has '#DIV/0!' in the column 'a', which needs a number"),
        ("a\n1\n\n3", "line 3, is empty"),
        ("date,a\n2024-01-01,1\n2024-01-09,1\n2024-01-05,1", "line 4, is out of order"),
        ("0.5,1.5\n2.5,3.5", "needs a header"),
    ],
)
def test_bad_csvs(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(JaxmpError, match=message):
        read_series(tmp_path / "a.csv")


@pytest.mark.filterwarnings("ignore:.*the time '190020'")
def test_day_and_month_are_told_apart_by_the_steps_and_gaps_can_be_allowed(tmp_path):
    (path := tmp_path / "a.csv").write_text("date,a\n01/02/2024 23:00,1\n02/02/2024 00:00,2\n02/02/2024 01:00,3")
    assert read_series(path).times[0] == datetime.datetime(2024, 2, 1, 23)
    path.write_text("date,a\n01/02/2024 01:00,1\n01/02/2024 02:00,2")
    with pytest.warns(JaxmpWarning, match="line 2, has the time '01/02/2024 01:00', whose day and month.*2024-01-31"):
        assert read_series(path).times is None
    for times in (["1990.5", "1991", "1991.5"], ["190000", "190010", "190020"], ["20240131", "20240201", "20240202"]):
        path.write_text("time,a\n" + "".join(f"{time},{n}\n" for n, time in reversed(list(enumerate(times)))))
        assert read_series(path).values.tolist() == [[0], [1], [2]]
    path.write_text("date,a\n2024-01-08,3\n2024-01-05,2\n2024-01-04,1")
    assert read_series(path, allow_gaps=True).values.tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_one_series_as_pandas_writes_it(end, tmp_path):
    (tmp_path / "a.csv").write_text(end.join([",sales", "2024-01-01,5", "2024-01-02,6", "2024-01-03,8", ""]))
    series = read_series(tmp_path / "a.csv")
    assert (series.names, series.values.tolist()) == (["sales"], [[5], [6], [8]])


@pytest.fixture
def series_at(tmp_path):
    def series_at(times, name="date"):
        rows = [f'"{time}",{index}' for index, time in enumerate(times)]
        (tmp_path / "a.csv").write_text("\n".join([f"{name},a", *rows]), encoding="utf-8")
        return read_series(tmp_path / "a.csv")

    return series_at


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (["2024-01-01", "2024-02-01"], "2024-03-01"),
        (["2024-01-01 11:00 PM", "2024-02-01 11:00 PM"], "2024-03-01 23:00"),
        (["2023-11", "2023-12"], "2024-01-01"),
        (["202311", "202312"], "2024-01-01"),
        (["2023年9月", "2023年12月"], "2024-03-01"),
        (["2024年1月2日", "2024年1月3日"], "2024-01-04"),
        (["2024年1月2日 11:00 PM", "2024年1月3日 11:00 PM"], "2024-01-04 23:00"),
        (["2024/1/2 9:00", "2024/1/2 10:00"], "2024-01-02 11:00"),
        (["2024.01.02_09:00", "2024.01.02_10:00"], "2024-01-02 11:00"),
        (["20240131", "20240201"], "2024-02-02"),
        (["45292", "45293"], "2024-01-03"),
        (["45292.0833", "45292.0417", "45292"], "2024-01-01 03:00"),
        (["45292,010417", "45292,020833"], "2024-01-01 00:45"),
        (["45292", "45323", "45352"], "2024-04-01"),
        (["2024-W01-1", "2024-W02-1"], "2024-01-15"),
        (["2023-11-30", "2023-12-30", "2024-01-30"], "2024-02-29"),
        (["2024-03-10T01:00-05:00", "2024-03-10T03:00-04:00"], "2024-03-10 08:00"),
        (["November 2023", "December 2023"], "2024-01-01"),
        (["Feb 27", "Feb 28"], "2000-02-29"),
        (["Mon Jan 01 10:00:00 EST 2024", "Mon Jan 01 11:00:00 EST 2024"], "2024-01-01 12:00"),
    ],
)
@pytest.mark.filterwarnings("ignore:tzname EST")
def test_spellings_of_dates(times, following, series_at):
    assert series_at(times).next_times(1) == [datetime.datetime.fromisoformat(following)]


@pytest.mark.parametrize(
    "times", [["1990", "1991"], ["2024.1", "2024.2"], ["23:00", "00:00"], ["week 2", "week 1"], ["2024Q1", "2024Q2"]]
)
@pytest.mark.filterwarnings("error")
def test_counts_and_labels_are_no_dates(times, series_at):
    series = series_at(times)
    assert series.times is None and series.values.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("time", ["45292", "45293"]),  # perhaps seconds
        ("date", ["45292.04", "45292.08"]),  # too few decimals for the hour
        ("date", ["45292.000012", "45292.000023"]),
        ("date", ["60310", "60311"]),  # a modified Julian date
        ("timestamp", ["1704067200", "1704070800"]),
    ],
)
def test_numbers_that_may_be_dates_get_a_warning(name, times, series_at):
    with pytest.warns(JaxmpWarning, match=f"line 2, has the time '{times[0]}', which may be a count.*step numbers"):
        assert series_at(times, name).times is None


def test_a_column_without_numbers_is_left_out_by_name(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,day,a,note\nshop-7,2024-01-02,2,\nshop-7,2024-01-01,1,rain")
    with pytest.warns(JaxmpWarning, match="no number in 'id', 'note'.*--columns"):
        series = read_series(path)
    assert (series.names, series.values.tolist()) == (["a"], [[1], [2]])
    assert series.next_times(1) == [datetime.datetime(2024, 1, 3)]
    with pytest.raises(JaxmpError, match="line 2, has nothing in the column 'note'"):
        read_series(path, ["a", "note"])
