import csv
import io
from random import Random

import pytest

from bothways import BothwaysError
from bothways.data.files import InputFile, open_rows


@pytest.fixture
def read(tmp_path):
    def rows(name, content):
        (tmp_path / name).write_text(content)
        with open_rows(InputFile(str(tmp_path / name), ("text",))) as source:
            return [row.text("text") for row in source.rows]

    return rows


@pytest.mark.parametrize("line", ["{0}\t{1}", "{1}\t{0}", "{0}\t{1}\t350"])
@pytest.mark.parametrize("words", [['"Come', "here", 'now."', "she"], ['"', "Go", '"'], ['"Go', 'home"']])
def test_speech_across_the_rows_of_an_unquoted_tsv_merges_nothing(read, line, words):
    header = line.replace("350", "time").format("id", "text")
    assert read("in.tsv", "\n".join([header, *(line.format(*row) for row in enumerate(words))])) == words


def test_a_quoted_cell_of_a_tsv_may_still_have_lines(read):
    assert read("in.tsv", 'id\ttext\n1\t"def f():\n\treturn ""a"""\n2\tb\n') == [
        'def f():\n\treturn "a"',
        "b",
    ]


@pytest.mark.parametrize(
    ("name", "content"), [("in.tsv", 'text\n"Come\nhere"\n'), ("in.csv", 'id,text\n1,"Come\n2,here"\n')]
)
def test_rows_that_might_have_merged_fail_until_the_header_is_quoted(read, name, content):
    with pytest.raises(BothwaysError, match="between two quotes"):
        read(name, content)
    header, _, rest = content.partition("\n")
    [cell] = read(name, '"' + header.replace(",", '","') + '"\n' + rest)
    assert cell.startswith("Come\n")


@pytest.mark.parametrize("line", ["{1}", "{0}\t{1}", "{1}\t{0}"])
@pytest.mark.parametrize(
    "cells",
    [
        ['"Stop that."', '"Stop," he said.'],
        ['"Stop," he said.', '"Stop that."'],
        ['"Stop that."', "He did not."],
        ['"Well, no."', 'He said "no".'],
    ],
)
def test_a_tsv_without_quoting_keeps_every_quote(read, line, cells):
    rows = [("id", "text"), *enumerate(cells)]
    assert read("in.tsv", "".join(line.format(*row) + "\n" for row in rows)) == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize(("name", "delimiter"), [("in.tsv", "\t"), ("in.csv", ",")])
@pytest.mark.parametrize("width", [1, 2])
def test_what_the_csv_module_writes_is_read_back(read, quoting, name, delimiter, width):
    rng = Random(0)
    for _ in range(100):
        parts = ['"Stop that."', "He said, ", "a b", '"', "\t", "it is\nnot so"]
        cells = ["".join(rng.choices(parts, k=rng.randint(1, 3))) + " x" for _ in range(3)]
        cells = [cell for cell in cells if delimiter not in cell or "\n" not in cell] or ["x"]
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerows(row[-width:] for row in [("id", "text"), *enumerate(cells)])
        assert read(name, text.getvalue()) == cells


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.csv", 'id,text\n1,"Stop that."\n2,"Stop" he said.\n', "mid-cell"),
        ("in.tsv", 'text\n"""Stop that."""\n"Stop," he said.\n', "mid-cell"),
        ("in.tsv", "text\nThe cat slept.\t\tcheck this\n", "3 cells"),
        ("in.csv", "text\nThe cat slept.,,check this\n", "3 cells"),
    ],
)
def test_a_row_that_needs_another_reading_than_its_files_fails(read, name, content, words):
    with pytest.raises(BothwaysError, match=words):
        read(name, content)


@pytest.mark.parametrize(
    "table",
    [
        '| id | text |\n|---|---|\n| 1 | "a \\| b |\n| 2 | --- |\n',
        '| id  | text |\n| :-: | ---: |\n| 1 | "a \\| b\n| 2 | --- |\n',
        '| text |\n|------|\n| "a \\| b |\n| --- |\n',
    ],
)
@pytest.mark.parametrize("name", ["in.csv", "in.md"])
def test_a_markdown_tables_rule_is_no_row(read, name, table):
    assert read(name, table) == ['"a | b', "---"]


def test_a_markdown_table_may_have_no_outer_bars(read):
    assert read("in.csv", 'id | text\n--- | ---\n1 | "a \\| b\n2 | ---\n') == ['"a | b', "---"]
