"""Tables with titles, hints and local number formats give the rows of the clean one."""

import polars as pl
import pytest
from reading import entries, small_blocks

import optax_ext as ox

CLEAN = "label,site,price\n1,a,1.5\n0,b,-0.25\n1,a,1234.125\n0,c,\n"
LOCAL = "label;site;price\n1;a;1,5\n0;b;-0,25\n1;a;1234,125\n0;c;\n"
PRICE = {"numeric": "price"}


@pytest.fixture
def save(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    return lambda content, **features: entries(
        ox.io.read(save(content), ox.io.Features(**features))
    )


ABOVE = {
    "title": "Weekly report\n",
    "padded": "Weekly report,,\n,,\n",
    "indented": ",Weekly report,\n",
    "with-commas": "Clicks, by site, in May\n\n",
    "quoted": '"Clicks, by\nsite",,\n',
    "notes": "Report,,\nExported,2024-03-01,\n\n# by the shop\n",
    "named-like-a-column": "Label,,\n",
    "hint": "sep=,\r\n",
    "hint-and-title": '"sep=,",,\nReport\n',
}


@pytest.mark.parametrize("name", ABOVE)
def test_lines_above_the_header_are_left_out(name, read):
    assert read(ABOVE[name] + CLEAN, **PRICE) == read(CLEAN, **PRICE)
    lines = (ABOVE[name] + CLEAN).count("\n")
    with pytest.raises(ValueError, match=f"line {lines + 1} has 2 cells"):
        read(ABOVE[name] + CLEAN + "1,a\n")


@pytest.mark.parametrize("name", ["title", "padded", "quoted", "hint"])
def test_a_title_is_found_with_no_name_to_go_by(name, read):
    table = CLEAN.replace("label", "click")
    assert read(ABOVE[name] + table, label=0) == read(table, label=0)


def test_rows_above_a_header_are_never_dropped(read):
    with pytest.raises(ValueError, match="numeric names the column 'price'"):
        read("1,a,2\n0,b,3\n" + CLEAN, **PRICE)
    for table in ("y,a,b\n1,x,2\n0,y,3\n\n", "label,site\n1,a\n0,b\n"):
        with pytest.raises(
            ValueError, match=r"numeric names the column 'price'|line 4 has 3 cells"
        ):
            read(table + CLEAN, **PRICE)
    with pytest.raises(ValueError, match="line 2 has 3 cells"):  # As R writes its row names.
        read("label,site\n7,1,a\n8,0,b\n")


@pytest.mark.parametrize(
    "content",
    [
        LOCAL,
        "sep=;\n" + LOCAL,
        "Clicks, May 2024\n" + LOCAL,
        LOCAL.replace("1234,125", "1.234,125"),
        LOCAL.replace("1234,125", "1\u202f234,125"),
        LOCAL.replace("-0,25", "-2,5E-01"),
        LOCAL.replace(";", "\t"),
        CLEAN.replace("1.5", "$1.50").replace("-0.25", "-$0.25"),
        LOCAL.replace("1,5", "1,50\xa0€").replace("-0,25", "-25,0 %"),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace("1234.125", '"1,234.125"'),
        CLEAN.replace("1234.125", "1'234.125"),
    ],
)
def test_numbers_in_a_local_format(content, read):
    assert read(content, **PRICE) == read(CLEAN, **PRICE)


def test_decimal_commas_are_inferred_and_reach_weights_and_rates(save):
    table = "label,w,price\n0.25,1.5,1.125\n1,0.5,2\n0.125,2,0.5\n"
    local = save(table.replace(",", ";").replace(".", ","), "local.csv")
    models = [ox.io.train(path, None, ox.io.Features(weight="w")) for path in (save(table), local)]
    assert models[1].settings["inferred"] == ["price"]
    assert (
        ox.io.predict(models[1], local).tolist() == ox.io.predict(models[0], save(table)).tolist()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LOCAL + "1;a;1.234\n", "line 6 has '1.234' in a table that also has '1,5'"),
        ("label;x\n1;1,200\n0;5,678.5\n", "line 2 has '1,200' in a table that also has '5,678.5'"),
        (CLEAN + '1,a,"1,234"\n', "line 6 has '1,234' .* could mark decimals or thousands"),
        (LOCAL.replace(";", "\t"), "'price' has '1,5', which could be .*--numeric price"),
    ],
)
def test_an_ambiguous_number_is_named(content, message, save):
    with pytest.raises(ValueError, match=message):
        ox.io.train(save(content))


def test_a_thousands_point_is_doubted_in_any_later_block(read):
    with small_blocks(1), pytest.raises(ValueError, match=r"line 42 has '1\.200' in a table"):
        read("label\tprice\n1\t0,5\n" + "0\t950\n" * 39 + "1\t1.200\n", **PRICE)


def test_a_category_keeps_its_comma(read):
    typed = pl.DataFrame({"label": [1], "x": ["1,5"]})
    assert read("label;x\n1;1,5\n") == entries(ox.io.read(typed)) != read("label;x\n1;1.5\n")
