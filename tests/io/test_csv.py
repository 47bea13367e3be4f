import csv
import random
from pathlib import Path

import pandas as pd
import pytest
from reading import ITEMS, format_csv, parse_suggested_columns, read_batches, read_items, read_texts
from samples import PROSE

import charrnn
from charrnn.io import csv as csv_reader

ALPHABET = 'ab,;"\t\n é\x1f\u2028'
EXCEL_TSV = (
    'text\tkind\r\n"(1)\tBoil the water.\n(2)\tAdd the leaves.\n(3)\tWait."\tsteps\r\n'
    'Tea is a drink.\tfact\r\n"She said ""more""."\tquote\r\n'
)
AMBIGUOUS_TSV = 'id\ttext\n1\t"Good morning\n2\tand good night."\n3\tplain\n'


def make_random_rows(rng, width, alphabet=ALPHABET):
    def make_cell():
        return "".join(rng.choices(alphabet, k=rng.randrange(7)))

    return [[make_cell() for _ in range(width)] for _ in range(rng.randint(1, 12))]


@pytest.mark.parametrize("chunk", [7, None])
@pytest.mark.parametrize(
    "content",
    [
        format_csv(),
        format_csv(delimiter=";"),
        format_csv().replace("two", "two "),
        format_csv(delimiter="\t"),
        format_csv(quoting=csv.QUOTE_ALL),
        format_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        format_csv().replace(',"', ', "'),
        format_csv(header=(" ID", " NAME\xa0")),
        format_csv().encode("utf-16"),
        format_csv().replace("\r\n", "\r"),
        format_csv().replace("\r\n", "\r\r\n"),
        "\ufeffsep=;\r\n" + format_csv(delimiter=";"),
        "Name\n\nExported today, by hand\n,\n" + format_csv() + ",\n\n",
        "Name,\n" + format_csv(),
        "Report, 2024\n" + format_csv(),
        "Account,1\nDate,today\n" + format_csv(("id", "name", "n"), [(0, x, 0) for x in ITEMS]),
        format_csv(rows=[(0, ITEMS[0])]) + "\ufeff" + format_csv(rows=enumerate(ITEMS[1:])),
        format_csv(header=("id", "name", ""), rows=[(0, item, "") for item in ITEMS]),
        format_csv(header=["name"], rows=[[item] for item in ITEMS], delimiter=";"),
        "sep=,\n# Exported\n# today\n"
        + format_csv(header=["name"], rows=[[item] for item in ITEMS]),
        "My list\n" + format_csv(header=["name"], rows=[[item] for item in ITEMS]),
        format_csv(header=("long", "name"), rows=[("x" * 9000, item) for item in ITEMS]),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_csv_variants_give_same_items(content, chunk):
    assert read_items(content, column="name", chunk=chunk) == ITEMS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", ["MINIMAL", "ALL", "NONNUMERIC", "NONE"])
def test_csv_writer_output_round_trips(delimiter, quoting):
    rng = random.Random(delimiter + quoting)
    alphabet = ALPHABET
    if quoting == "NONE":
        alphabet = [x for x in alphabet if x not in (delimiter, '"', "\n")]
    for _ in range(60):
        width = rng.randint(1 + (quoting == "NONE"), 3)
        header, rows = ["text", "id", "kind"][:width], make_random_rows(rng, width, alphabet)
        rng.shuffle(header)
        content = format_csv(
            header, rows, delimiter=delimiter, quoting=getattr(csv, f"QUOTE_{quoting}")
        )
        name, chunk = rng.choice(["piped", "a.csv", "a.tsv"]), rng.choice([None, None, 5, 40])
        actual = read_texts(content, name, chunk, column="text", lenient=rng.random() < 0.5)
        assert actual == [row[header.index("text")] for row in rows], (name, chunk, content)


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("header", [["text", "kind"], [0, 1]])
def test_pandas_csv_round_trips(sep, header):
    rng = random.Random(sep)
    for _ in range(30):
        frame = pd.DataFrame(make_random_rows(rng, 2), columns=header)
        content = frame.to_csv(sep=sep, index=rng.random() < 0.5)
        options = {"column": str(header[0]), "label_column": str(header[1])}
        try:
            [actual] = read_batches(content, "a.csv", **options)
        except charrnn.SettingError as error:
            assert sep == "\t" and "two ways" in str(error)
            [actual] = read_batches(content, "a.csv", dialect="tab", **options)
        assert list(actual) == [frame[name].tolist() for name in header], content


def test_pandas_series_has_column_0():
    assert read_items(pd.Series(["Ann", "Bob"]).to_csv(), column="0") == ["Ann", "Bob"]


@pytest.mark.parametrize("chunk", [9, None])
def test_excel_tsv_keeps_multiline_cells(chunk):
    steps = "(1)\tBoil the water.\n(2)\tAdd the leaves.\n(3)\tWait."
    expected = [steps, "Tea is a drink.", 'She said "more".']
    assert read_texts(EXCEL_TSV, "a.tsv", chunk, column="text") == expected


def test_ambiguous_quoting_error_names_dialect_option():
    with pytest.raises(charrnn.SettingError, match=r"two ways.*dialect.* unquoted-tab"):
        read_texts(AMBIGUOUS_TSV, "a.tsv", column="text")
    assert [
        read_texts(None, "a.tsv", column="text", dialect=x) for x in ("tab", "unquoted-tab")
    ] == [
        ["Good morning\n2\tand good night.", "plain"],
        ['"Good morning', 'and good night."', "plain"],
    ]


def test_only_ambiguous_quotes_log_warning(caplog):
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC):
        assert (
            read_texts(format_csv(delimiter="\t", quoting=quoting), "a.tsv", column="name") == ITEMS
        )
    assert not caplog.text
    assert read_texts('id\tt\n1\t"Yes"\n2\tNo\n', "a.tsv", column="t") == ["Yes", "No"]
    assert "two ways" in caplog.text


def test_ambiguous_delimiter_logs_warning(caplog):
    assert read_texts("Anna;1,5\nBob;2,5\n", column="1") == ["Anna", "Bob"]
    assert "with a semicolon and with a comma" in caplog.text
    caplog.clear()
    assert read_texts(None, column="1", dialect="comma") == ["Anna;1", "Bob;2"]
    assert read_texts("Smith, John, Jr\t1\n", "a.tsv", column="1") == ["Smith, John, Jr"]
    assert not caplog.text


@pytest.mark.parametrize("header", ["id\ttext", "text"])
def test_unquoted_tsv_keeps_quotes(header):
    lines = [*PROSE.split("\n")[:40], '"Go on', 'and on."', '"Yes"', '"Why?" he said', '"Never']
    rows = [f"{n}\t{line}" if "id" in header else line for n, line in enumerate(lines)]
    assert read_texts("\n".join([header, *rows]), "a.tsv", column="text") == lines


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", format_csv(header=(9, "first"), delimiter=";"), "2", ["first", *ITEMS]),
        ("a.csv", format_csv(header=("id", "2020")), "2020", ITEMS),
        ("a.csv", format_csv(rows=[(1, "x" * 900_000)]), "name", ["x" * 900_000]),
        (
            "a.tsv",
            "id\tt\n" + f"{'1' * 9000}\ta\n" * 200 + '2\t"Hi" he',
            "t",
            [*"a" * 200, '"Hi" he'],
        ),
        ("a.tsv", 'id\tt\n1\t"Yes"\n2\t"No\n', "t", ['"Yes"', '"No']),
        ("a.csv", "word\nhello\nword\nbye\n", "word", ["hello", "word", "bye"]),
        ("a.csv", "text\nhi\nso,text\nbye\n", "text", ["hi", "so,text", "bye"]),
        ("a.csv", "Table: id, name, age\n\nid,name,age\n1,Anna,3\n", "name", ["Anna"]),
        ("a.csv", "Name\n\nname\nAnna\n", "name", ["Anna"]),
        ("a.csv", "id;text\n1;Τι\u037e\n2;Ναι\n", "text", ["Τι;", "Ναι"]),
    ],
    ids=range(10),
)
def test_csv_edge_cases(name, content, column, expected):
    assert read_items(content, name, column=column) == expected
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("type,content\ntext,hello\nimage,a.png\ntext,bye\n", ["type", "content"]),
        ("type,content\r\r\ntext,hello\r\r\nimage,a.png\r\r\n", ["type", "content"]),
        ("type,content\nimage,a.png\n\ntext,hello\n", ["type", "content"]),
        ("Files,,\n,,\nid,type,content\n1,text,hello\n", ["id", "type", "content"]),
        (",type\n0,text\n1,image\n", ["type"]),
        ("type\ntext\nimage\n", ["type"]),
    ],
)
def test_data_row_is_not_detected_as_header(content, columns):
    with pytest.raises(charrnn.SettingError, match="no column text") as caught:
        read_texts(content, column="text")
    assert parse_suggested_columns(caught.value) == columns
    assert all(read_texts(None, column=name) for name in columns)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'id,name\n1,"a\nb"\n2,Smith, John\n', "line 4 .* 3 fields"),
        ("a.csv", 'id,name\n1,a\n2,"never closed\n3,c\n', "line 3 .* never closed"),
        ("a.csv", "name,id\na,1\nTotal\n", "line 3 .* 1 fields"),
        ("a.csv", "name,Name\na,b\n", "two columns"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_error_names_cause(name, content, cause):
    with pytest.raises(charrnn.CharrnnError, match=cause):
        read_items(content, name, column="name")


def test_field_size_limit_is_unchanged_during_and_after_parsing():
    limits = []

    class RecordingLines(list):
        def __iter__(self):
            limits.append(csv.field_size_limit())
            raise KeyboardInterrupt

    original = csv.field_size_limit(10)
    try:
        assert read_texts("name\n" + "x" * 200_000, column="name") == ["x" * 200_000]
        with pytest.raises(KeyboardInterrupt):
            csv_reader._parse(RecordingLines(["a"]), csv_reader.DIALECTS["comma"], at_end=True)
        assert limits == [10] and csv.field_size_limit() == 10
    finally:
        csv.field_size_limit(original)


LEXICON = """;;; # A dictionary, version 1
;;;
alpha  AE L F AH
alpha(2) AA L F AH # variant

#HASH-MARK\tHH AE  SH
(PAREN P ER EH N
"quote K W OW T, ;
"""
PAIR = {"source_column": "1", "target_column": "2"}


@pytest.mark.parametrize("chunk", [5, None])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lexicon_drops_comments_and_variant_numbers(line_end, chunk):
    assert read_texts(
        LEXICON.replace("\n", line_end), "a.dict", chunk, format="lexicon", **PAIR
    ) == [
        "alpha\tAE L F AH",
        "alpha\tAA L F AH",
        "#HASH-MARK\tHH AE SH",
        "(PAREN\tP ER EH N",
        '"quote\tK W OW T, ;',
    ]


@pytest.mark.parametrize("preamble", ["", ";;; A comment\n" * 60])
def test_error_for_a_dictionary_suggests_the_lexicon_format(preamble):
    with pytest.raises(charrnn.CharrnnError, match="`format` lexicon"):
        read_texts(preamble + "alpha AE L F AH\nbravo B R AA V OW\n" * 30, "a.dict", **PAIR)


def test_error_for_parallel_files_suggests_paste():
    Path("par.src").write_text("c a t\nd o g\n")
    Path("par.tgt").write_text("k a t\nd o g\n")
    with pytest.raises(charrnn.SettingError, match=r"par\.src has no column 2\..* paste "):
        charrnn.train(["par.src", "par.tgt"], **PAIR)
