import pytest

from sepkit.errors import InputError
from sepkit.io.pulse_tables import parse_table


def read(text):
    table = parse_table(text if isinstance(text, bytes) else text.encode(), "t.csv")
    return [(time, table.names[kind]) for time, _, kind, _ in table.marks.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        "time_s,template\n0.5,=Tür\n1234.25,b\n",
        "\ufeffTime_S;Template\r\n1234,25;b\r\n;\r\n0,5;'=Tür\r\n\r\n",
        'sep=,\n,,\nnote,TEMPLATE , time_s\n"a\nb, c", =Tür,"0,5"\n,b,"1,234.25",,\n',
        '"time_s"\t"template"\tnote; or, so\r0:00.5\t=Tür\r0:20:34,25\tb\r',
        "time_s;template\n5E-1;=Tür\n1.234,25;b",
        "0.5\t0.5\t=Tür\n\\\t100.0\t2000.0\n1234,25\t1234,25\tb\n",
        "0.5\t0.9\tburst 1\n0.5\t0.9\t=Tür\n1234.25\t1234.25\tburst 2\n1234.25\t1234.25\tb\n",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text):
    assert read(text) == [(0.5, "=Tür"), (1234.25, "b")]


def test_one_column_may_have_decimal_commas_or_no_rows():
    assert read("time_s\n1,25\n2\n") == [(1.25, ""), (2, "")] and read("time_s,template\n") == []


def test_a_long_table_is_read_whole():
    assert read("time_s,template\n" + "".join(f"{k / 20},a\n" for k in range(200_000)))[-1] == (9999.95, "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("time,kind\n1,a", "needs a header with the column time_s"),
        ("time_s,time_s\n1,2", "two columns"),
        ("time_s,template\n1,a\n\n#REF!,a", "row 4: '#REF!' is not a time"),
        ("time_s,template\n,a", "row 2: '' is not a time"),
        ("time_s,template\nnan,a", "row 2: 'nan' is not a time"),
        ("time_s,template\n1,5,a", "row 2: it has more cells"),
        ('time_s,template\n1,"a\n2,b', "row 2: it is not valid CSV"),
        ("time_s,template\n1,Tür".encode("cp1252"), "row 2: .* save as CSV UTF-8"),
        ("time_s\n1".encode("utf-16"), "save it as CSV UTF-8"),
        ("2\t1\ta", "row 1: it ends at 1.0 s, before its start"),
        ("1\t2\tburst 1\n3\t4\ta", "row 1: burst 1 has no label of a kind"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
