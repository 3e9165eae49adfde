import io

import openpyxl
import pytest

from metarank_core.errors import InputError
from metarank_core.tables import read_table

PLAIN = "dataset,model,accuracy\nété,vit,93.1\npets,resnet,88\n"


def read(text, encoding="utf-8"):
    return read_table(text.encode(encoding), "results.csv", expected=["dataset", "model", "accuracy"])


def column(values, separator="\t"):
    return read(f"model{separator}accuracy\n" + "".join(f'm{separator}"{value}"\n' for value in values))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ","),
        "sep=;\r\n" + PLAIN.replace(",", ";"),
        "Results, by model, for 2024\nModel\n\n" + PLAIN,
        ",,,\n, Dataset , MODEL,Accuracy ,\n,été, vit ,93.1 %,\n,,,\n,pets,resnet,88%,\n",
        PLAIN.replace("pets", "dataset,model,accuracy\npets"),
        PLAIN.replace("été", ",,(%)\nété") + "Total,,181.1\n",
        PLAIN.replace("été", ",,-\nété"),
        f"```csv\n{PLAIN}```\n",
    ],
)
def test_the_usual_variants_read_the_same(text, encoding):
    table = read(text, encoding)
    assert table.columns == ("dataset", "model", "accuracy")
    assert table.texts("dataset") == ["été", "pets"]
    assert table.numbers("accuracy") == [93.1, 88]


@pytest.mark.parametrize(("last", "files"), [("Total,2,1", ["a", "b", "c"]), ("mean,0,1", ["a", "b", "c", "mean"])])
def test_a_full_last_row_is_one_of_totals_only_if_it_adds_up(last, files):
    assert read_table(f"file,cat,dog\na,1,0\nb,0,1\nc,1,0\n{last}\n".encode(), "labels.csv").texts("file") == files


def test_rows_keep_their_lines_and_their_text():
    table = read('sep=,\nTitle\ndataset,model\n\n"two\nlines",=1+1\n<script>,"../x, y"\nshort\n')
    assert table.rows == ((5, ("two\nlines", "=1+1")), (7, ("<script>", "../x, y")), (8, ("short", "")))


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (["0.931", "", "NA", "n/a", "-", "1e-3"], [0.931, None, None, None, None, 0.001]),
        (["0,931", "1,234"], [0.931, 1.234]),
        (["93,1\u00a0%", "\u22122"], [93.1, -2]),
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
        (["93.125"], [93.125]),
    ],
)
def test_notation_is_decided_for_the_whole_column(values, numbers):
    table = column(values)
    assert table.numbers("accuracy") == numbers
    assert table.has_percent_signs("accuracy") == ("%" in values[0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["7", "1,234"], "line 3: '1,234'.*1234 or 1.234"),
        (["1.234"], "line 2: '1.234'.*1.234 or 1234"),
        (["93,1", "88.2"], "line 2: '93,1'.*line 3"),
        (["93%", "0.88"], "line 3: '0.88'.*percent"),
        (["1", "about 93"], "line 3: 'about 93'.*not a number"),
        (["inf"], "not a number"),
        (["1e999"], "not a number"),
    ],
)
def test_doubtful_numbers_name_line_and_value(values, message):
    with pytest.raises(InputError, match=message):
        column(values, ";").numbers("accuracy")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (PLAIN.encode("cp1252"), "line 2 is not UTF-8"),
        (b"model,accuracy\nvit,93,1\n", "line 2 has more cells"),
        (b'model,accuracy\n"vit,93\nresnet,88\n', "line 2.*quote"),
        (b"model,score\nvit,1\n", "no column 'accuracy'.*model, score"),
        (b"model,accuracy,Accuracy\nvit,1,2\n", "more than one column"),
    ],
)
def test_faulty_tables_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        read_table(data, "results.csv", expected=["model", "accuracy"]).numbers("accuracy")


def test_a_workbook_gives_the_sheet_with_the_expected_columns():
    book = openpyxl.Workbook()
    book.active.append(["About", "these results"])
    sheet = book.create_sheet("results")
    for row in (["Results, 2024"], [], ["Model", "Accuracy"], ["vit; large", 1.234], ["resnet", None]):
        sheet.append(row)
    book.save(buffer := io.BytesIO())
    table = read_table(buffer.getvalue(), "results.xlsx", expected=["model", "accuracy"])
    assert (table.texts("model"), table.numbers("accuracy")) == (["vit; large", "resnet"], [1.234, None])
    assert [row.line for row in table.rows] == [4, 5]
