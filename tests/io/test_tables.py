"""CSV, TSV and frames, against Python's `csv` and the reference `xxhash`."""

import csv
import gzip
import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import entries, index, small_blocks

import optax_ext as ox
from optax_ext._src.io import limits

CLEAN = (
    'label,site,city,hour,seen\n1,a,Zürich,7,true\n0,"b,c",,-9,false\n1,"say ""hi""",Rio,260,true\n'
)


def row(label, **cells):
    return label, {index(name, cell): 1 for name, cell in cells.items()}


EXPECTED = [
    row(1, site="a", city="Zürich", hour="7", seen="true"),
    row(0, site="b,c", hour="-9", seen="false"),
    row(1, site='say "hi"', city="Rio", hour="260", seen="true"),
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", header=True, separator=None, quoting=True, **features):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return entries(
            ox.io.read(
                tmp_path / name,
                ox.io.Features(**features),
                header=header,
                separator=separator,
                quoting=quoting,
            )
        )

    return read


def with_separator(separator, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


AS_SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old-mac": CLEAN.replace("\n", "\r"),
    "no-last-newline": CLEAN.strip(),
    "blank-lines": "\n\n" + CLEAN.replace("\n", "\n \n") + ",,,,\n,,\n",
    "trailing-separator": CLEAN.replace("\n", ",\n"),
    "semicolons": with_separator(";"),
    "tabs": with_separator("\t"),
    "all-quoted": with_separator(",", quoting=csv.QUOTE_ALL),
    "padded": CLEAN.replace(",a,", " , a\xa0,")
    .replace('"b,c"', ' "b,c" ')
    .replace("site", " site "),
    "capitals": CLEAN.replace("label,site", "Label,SITE")
    .replace("true", "TRUE")
    .replace("false", "False"),
    "floats": CLEAN.replace("260", "260.0").replace("-9", "-9.00").replace("\n1,", "\n1.0,"),
    "nan": CLEAN.replace(",,", ",NaN,"),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "boolean-labels": CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,"),
    "unquoted-quotes": CLEAN.replace('"say ""hi"""', 'say "hi"'),
}


@pytest.mark.parametrize("name", AS_SAVED)
@pytest.mark.parametrize("block", [1, 2**22])
def test_a_file_as_users_save_it_gives_the_documented_hashes(name, block, read):
    with small_blocks(block):
        assert read(AS_SAVED[name]) == EXPECTED


def test_gzip_and_tsv_follow_the_extension(read):
    assert read(gzip.compress(with_separator("\t").encode()), "LOG.TSV.GZ") == EXPECTED


def test_a_typed_frame_equals_its_file():
    frame = pl.DataFrame(
        {
            "seen": [True, False, True],
            "hour": [7.0, -9.0, 260.0],
            "city": pl.Series(["Zürich", None, "Rio"], dtype=pl.Categorical),
            "site": ["a", "b,c", 'say "hi"'],
            "label": [True, False, True],
        }
    )
    assert entries(ox.io.read(frame)) == EXPECTED
    floats = pl.DataFrame({"label": [1] * 4, "x": [1e20, 0.5, np.nan, -0.0]})
    assert entries(ox.io.read(floats)) == [
        row(1, x=str(10**20)),
        row(1, x="0.5"),
        row(1),
        row(1, x="0"),
    ]


def test_any_text_survives_any_block_size(read):
    cell = st.text('ab,;"\n é', max_size=6)

    @given(st.lists(st.tuples(cell, cell), min_size=1, max_size=6), st.integers(1, 40))
    def check(table, block):
        file = io.StringIO()
        csv.writer(file).writerows([("p", "label", "q"), *((p, 1, q) for p, q in table)])
        named = [{"p": p.strip(), "q": q.strip()} for p, q in table]
        with small_blocks(block):
            found = read(file.getvalue())
        assert found == [row(1, **{k: v for k, v in cells.items() if v}) for cells in named]

    check()


def test_quotes_inside_cells_are_text(read):
    content = 'label\tx\n1\t5" disk\n0\t"Yes" he said\n1\t"two\nlines"\n0\t3"\n'
    cells = ['5" disk', '"Yes" he said', "two\nlines", '3"']
    assert read(content, "log.tsv") == [row(1 - at % 2, x=cell) for at, cell in enumerate(cells)]


def test_a_frame_whose_names_look_like_patterns():
    frame = pl.DataFrame({"*": [" a"], "^b.*$": [1.0], "label": [1]})
    assert entries(ox.io.read(frame)) == [row(1, **{"*": "a", "^b.*$": "1"})]


def test_stray_quotes_in_tsv_never_swallow_rows(read):
    content = 'label\tq\tc\n1\t"best tv\tx\n0\tfoo\tx\n0\ttv 55"\tx\n'
    with pytest.warns(UserWarning, match=r"lines 2 to 4 could be separate rows.*read as one"):
        assert len(read(content.replace("\t", ","))) == 1
    with pytest.raises(ValueError, match=r"lines 2 to 4 could be separate rows.*--no-quoting"):
        read(content, "log.tsv")
    expected = [row(1, q='"best tv', c="x"), row(0, q="foo", c="x"), row(0, q='tv 55"', c="x")]
    assert read(content, "log.tsv", quoting=False) == expected


def test_the_separator_is_the_one_that_the_lines_agree_on(read):
    found = read("1,Linux; Android; K\n0,curl\n", header=False, label=0)
    assert found == [row(1, **{"0": "Linux; Android; K"}), row(0, **{"0": "curl"})]
    assert read("label;a,b\n1;c,d\n", separator=";") == [row(1, **{"a,b": "c,d"})]


@pytest.mark.parametrize(
    ("number", "text", "spellings"),
    [
        (1e5, "100000", ["1e+05", "1.00E+05", "100000.0"]),
        (1e23, "1" + "0" * 23, ["1e+23"]),
        (1.5e-7, "0.00000015", ["1.5e-07", "1.5e-7"]),
        (-0.0, "0", ["-0.0", "-0", "0e+00"]),
    ],
)
def test_a_number_has_one_hash_however_it_is_spelt(number, text, spellings, read):
    assert entries(ox.io.read(pl.DataFrame({"x": [number]}))) == [row(None, x=text)]
    for spelling in [text, *spellings]:
        assert read(f"x\n{spelling}\n") == [row(None, x=text)]


def test_names_that_look_like_numbers_stay_apart(read):
    cells = ["12e34", "007", "1.10", "1.1"]
    assert read("x\n" + "\n".join(cells)) == [row(None, x=cell) for cell in cells]


@pytest.mark.parametrize("block", [1, 2**22])
def test_without_labels_a_row_of_empty_cells_keeps_its_place(block, read):
    with small_blocks(block):
        found = read(",\na,b\nx,\n,\n\nz,\n", label="click", weight="w")
        assert read("a\nx\n\nz\n") == found
    assert found == [row(None, a="x"), row(None), row(None, a="z")]


def test_an_empty_line_is_a_row_of_one_column_that_starts_with_a_digit(read):
    assert read("7\n\n8\n\n", header=False) == [
        row(None, **x) for x in ({"0": "7"}, {}, {"0": "8"}, {})
    ]


def test_a_saved_row_index_can_be_ignored(read):
    assert read(",0,label\n7,a,1\n", ignore="") == [row(1, **{"0": "a"})]


def test_files_may_move_and_add_named_columns_but_not_change_their_meaning(tmp_path):
    def read(second, **features):
        (tmp_path / "a.csv").write_text("click,mobile,site\n1,0,x\n")
        (tmp_path / "b.csv").write_text(second)
        return entries(ox.io.read(sorted(tmp_path.iterdir()), ox.io.Features(**features)))

    moved = "mobile,click,new\n0,1,y\n"
    with pytest.warns(UserWarning, match="has the columns 'new', 'site'"):
        assert read(moved, label="click")[1] == row(1, mobile="0", new="y")
    with pytest.raises(ValueError, match=r"label columns of .*b\.csv are 'mobile', but .*'click'"):
        read(moved, label=0)
    with pytest.raises(ValueError, match=r"category columns of .*b\.csv are 'other'"):
        read("click,other\n1,y\n", label="click")


def test_text_that_starts_like_zlib(read):
    assert read("x^2,label\na,1\n") == [row(1, **{"x^2": "a"})]


def test_without_a_header_names_skip_the_label(read):
    expected = row(1, **{"0": "a", "1": "b"})
    assert (
        read("a,1,b\n", header=False, label=1)
        == read("1,a,b\n", header=False, label="0")
        == [expected]
    )
    assert read("a,b\n", header=False) == [(None, expected[1])]


def test_numeric_ignored_and_weight_columns(read, tmp_path):
    content = "id,y,price,w,NA\n1,1, 2.5,2,NA\n2,0,NA,0.5,x\n3,0,-1e-2,1,\n"
    features = {"label": "Y", "weight": 3, "ignore": "id", "numeric": ["price"], "bits": 12}
    price, country = index("price", "", 12), index("na", "NA", 12)
    expected = [(1, {price: 2.5, country: 1}), (0, {index("na", "x", 12): 1}), (0, {price: -0.01})]
    assert read(content, **features) == expected
    (rows,) = ox.io.read(tmp_path / "log.csv", ox.io.Features(**features))
    assert rows.weights.tolist() == [2, 0.5, 1]


def test_labels_alone_are_rows_without_features(read):
    assert read("label\n1\n0\n") == [row(1), row(0)]


def test_blocks_are_bounded(tmp_path):
    (tmp_path / "log.csv").write_text("label,x\n" + "1,abcdefg\n" * 1000)
    with small_blocks(1000):
        sizes = [len(rows) for rows in ox.io.read(tmp_path / "log.csv")]
    assert (sum(sizes), max(sizes)) == (1000, 101)


START = 'label,x,n\n1,"two\nlines",1\n\n'  # What follows is on line 5.


@pytest.mark.parametrize("block", [1, 2**22])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"0,a", "has 2 cells, but the table starts on line 1 with 3"),
        (b"0,a,1,", "has 4 cells"),
        (b"spam,a,1", "has 'spam' as its label.*--positive"),
        (b"label,x,n", "repeats the header"),
        (b",a,1", "has no label"),
        (b"NaN,a,1", "has no label"),
        (b"inf,a,1", "has the label inf"),
        (b'0,a,"1,500"', "has '1,500' as column 'n', whose comma could mark decimals or thousands"),
        (b"0,a,1e999", "has the value inf"),
        (b'0,"open,1', "opens a quoted cell"),
        (b'0,"open,1\n0,"b",1', "opens a quoted cell"),
        (b"0,a\x81,1", "has a byte that cannot be decoded.*--encoding"),
        (b"0,a\0,1", "has a byte that cannot be decoded"),
    ],
)
def test_a_bad_line_is_named(line, message, block, read):
    with small_blocks(block), pytest.raises(ValueError, match=f"log.csv, line 5 {message}"):
        read(START.encode() + line + b"\n1,b,2\n", numeric="n")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"numeric": "price"}, "numeric names the column 'price'.*'site', 'city'"),
        ("1,a,5\n0,b,x7\n", {"header": False, "label": 0, "numeric": 2}, "'x7' as column 2"),
        (
            "Report\n1,a\n0,b\n",
            {"header": False},
            "line 2 has 2 cells, but the table starts on line 1 with 1.*title",
        ),
        ("Report,May,,,\n" + CLEAN, {"label": 0, "ignore": "x"}, "a title above the header"),
        ("label|x\n1|a\n", {"label": "label", "ignore": "x"}, "give --separator"),
        ("a,b\n1,2\n\ufeffa,b\n", {}, "line 3 repeats the header"),
        (CLEAN, {"separator": "ab"}, "separator must be"),
        (CLEAN, {"ignore": [5]}, "ignore names the column 5"),
        (CLEAN, {"label": 0, "numeric": "label"}, "both label and numeric"),
        ("label,a,A\n1,x,y\n", {}, "two columns called 'a'"),
        (",label\n0,1\n", {}, "column 0, which has no header"),
        ("1,a\n0,b\n", {"label": 0}, "--no-header"),
        ("0,1\n0,b\n", {"label": "0"}, "--no-header"),
        ("ham,a\nspam,b\nham,c\n", {"label": 0, "positive": "spam"}, "--no-header"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], {"name": "log.csv.gz"}, "cut short"),
        (CLEAN, {"name": "log.csv.gz"}, "not compressed as its name says"),
        (CLEAN, {"name": "log.xlsx"}, "is a workbook: save its sheet as CSV"),
        (CLEAN, {"name": "log.txt"}, "--format"),
        (CLEAN, {"bits": 31}, "bits"),
    ],
)
def test_a_bad_table_is_explained(content, options, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("a" * 500, "longer than the limit"), ('"' + "a\n" * 500 + '"', "quoted cell")],
)
def test_a_record_past_the_limit_is_refused(cell, message, read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 100)
    with small_blocks(10), pytest.raises(ValueError, match=f"line 2 .*{message}"):
        read(f"label,x\n1,{cell}\n")


def test_files_without_headers_must_agree_in_width(tmp_path):
    (tmp_path / "a.csv").write_text("1,a,b\n")
    (tmp_path / "b.csv").write_text("1,b\n")
    with pytest.raises(ValueError, match=r"b\.csv are '0', '1', but .*a\.csv are '0', '1', '2'"):
        list(ox.io.read(sorted(tmp_path.iterdir()), header=False))


def test_a_bad_frame_is_explained():
    with pytest.raises(ValueError, match="frame's row 1 has no label"):
        list(ox.io.read(pl.DataFrame({"label": [1, None]})))
    with pytest.raises(TypeError, match="'tags' has dtype List"):
        list(ox.io.read(pl.DataFrame({"tags": [[["a"]]]})))
    with pytest.raises(TypeError, match="'tags' has dtype List"):
        list(ox.io.read(pl.DataFrame({"tags": [[1]]}), ox.io.Features(numeric="tags")))
    with pytest.raises(TypeError, match="Polars DataFrame"):
        ox.io.read({"label": [1]})
