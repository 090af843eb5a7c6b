"""Files as analysts have them, and scores as they need them."""

import bz2
import csv
import io
import json
import sys
from pathlib import Path

import polars as pl
import pytest
from support import assert_same

import optax_ext as ox

FILES = Path(__file__).parent / "files"


@pytest.fixture
def state_of(command):
    def state_of(path, *flags):
        assert command("train", path, *flags, "--save", "model")[0] == 0
        return ox.io.load("model").state

    return state_of


@pytest.mark.parametrize("flags", [[], ["--numeric", "price"]])
@pytest.mark.parametrize(
    "name", ["title-rows.csv", "sep-line.csv", "utf16.tsv", "cp1252.csv", "decimal-comma.csv"]
)
def test_what_a_spreadsheet_saves_gives_the_clean_model(name, flags, state_of):
    clean = (FILES / "clean.csv").read_bytes()
    if name == "utf16.tsv":  # It has one comment in a shorter form.
        clean = clean.replace(b'"too costly, sorry"', b"too costly")
    Path("clean.csv").write_bytes(clean)
    assert_same(state_of(FILES / name, *flags), state_of("clean.csv"))
    expected = ox.io.predict("model", "clean.csv")
    assert_same(ox.io.predict("model", FILES / name), expected)


@pytest.mark.parametrize("name", ["s.csv.bz2", "s.csv.xz", "s.csv.zst"])
def test_compressed_files_give_the_plain_model(name, state_of):
    Path("plain.csv").write_bytes(bz2.decompress((FILES / "s.csv.bz2").read_bytes()))
    assert_same(state_of(FILES / name), state_of("plain.csv"))


@pytest.mark.parametrize(
    ("name", "flags", "classes", "higher"),
    [
        ("yesno.csv", [], "yes, against no", 0),
        ("spam.tsv", ["--positive", "spam"], "spam, against ham", 1),
        ("onetwo.libsvm", [], "2, against 1", 1),
        ("soft.csv", [], None, 1),
    ],
)
def test_labels_as_words_as_1_and_2_and_as_rates(name, flags, classes, higher, command):
    code, output = command("train", FILES / name, *flags, "--save", "model")
    assert (code, f"positive class    {classes}" in output) == (0, bool(classes))
    assert ox.io.predict("model", FILES / name).argmax() == higher
    assert command("train", FILES / name, *flags, "--resume", "model")[0] == 0


def test_labels_in_doubt_name_the_cause(command):
    assert "of 'ham', 'spam', with --positive" in command("train", FILES / "spam.tsv")[0]
    assert "more than two classes" in command("train", FILES / "three.csv")[0]


def test_parquet_times_are_their_csv_text(state_of):
    hours = "".join(f"{1 - at % 2},{'ab'[at % 2]},2024-01-01 0{at}:00:00\n" for at in range(10))
    Path("times.csv").write_text("label,site,ts\n" + hours)
    assert_same(state_of(FILES / "timestamp.parquet"), state_of("times.csv"))
    rows = "1,a,2024-03-01 10:00:00+05:30\n0,b,2024-03-01 11:00:00+05:30\n"
    Path("zone.csv").write_text("label,site,at\n" + rows)
    for flags in ([], ["--ignore", "at"]):
        assert_same(state_of(FILES / "zone.parquet", *flags), state_of("zone.csv", *flags))


def test_a_parquet_list_has_a_feature_for_each_item(state_of):
    state_of(FILES / "list.parquet")
    heaviest = ox.io.inspect("model", FILES / "list.parquet")["heaviest"]
    names = sorted(entry["names"][0] for entry in heaviest)
    assert names == ["site=a", "site=b", "tags=x", "tags=y", "tags=z"]


def test_vowpal_wabbits_text_value_is_one_feature(state_of):
    state_of(FILES / "string_value.vw")
    (entry,) = ox.io.inspect("model", FILES / "string_value.vw")["heaviest"]
    assert entry["names"] == ["city:Rio"]


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_an_unlabelled_row_is_predicted_and_not_learnt_from(loss, command):
    Path("labelled.vw").write_text("1 a| x\n-1 c| y\n")
    summaries = []
    for name, path in (("all", FILES / "unlabelled_row.vw"), ("labelled", "labelled.vw")):
        flags = "--loss", loss, "--json", "--save", name, "--predictions", f"{name}.txt"
        summaries.append(json.loads(command("train", path, *flags)[1]))
    assert_same(ox.io.load("all").state.table, ox.io.load("labelled").state.table)
    assert [(s["rows"], s["unlabelled"]) for s in summaries] == [(3, 1), (2, 0)]
    assert summaries[0]["loss"] == summaries[1]["loss"]
    assert Path("all.txt").read_text().split()[::2] == Path("labelled.txt").read_text().split()
    Path("tags.vw").write_text("1| x\n-1| y\n")
    assert "No row of tags.vw has a label" in command("train", "tags.vw")[0]


def test_free_text_is_pointed_out_and_then_learnt_by_its_words(command):
    rows = [(at % 2, f"Order {at} was {('BAD', 'good')[at % 2]} today") for at in range(200)]
    pl.DataFrame(rows, ["label", "review"], orient="row").write_csv("reviews.csv")
    assert "train with --text review" in command("train", "reviews.csv")[1]
    assert "Train with --ignore id" in command("train", "log.csv")[1]
    summary = json.loads(command("train", "reviews.csv", "--text", "review", "--json")[1])
    assert summary["loss"] == ox.io.train("reviews.csv", None, ox.io.Features(text="review")).loss
    assert (summary["auc"] > 0.99, summary["looks_like_text"]) == (True, [])


IDS = ["007", "a,b", 'say "hi"', "two\nlines", " padded ", "東京", "-5", "+4412", ""]
UNSAFE = {"=1+1": "'=1+1", "@A1": "'@A1", " -2+3": "' -2+3", "'=x": "''=x", "\x1b[2J": r"\x1b[2J"}


@pytest.fixture
def requests(command):
    command("train", "log.csv", "--ignore", "id,w", "--save", "model")
    frame = pl.DataFrame({"=key": [*IDS, *UNSAFE]}).with_columns(site=pl.lit("s0"), price=0.5)
    frame.write_csv("requests.csv")
    return frame


def test_ids_can_be_joined_and_stay_text(requests, command):
    code, output = command("predict", "model", "requests.csv", "--id", "=key,site")
    header, *rows = csv.reader(io.StringIO(output))
    assert (code, header) == (0, ["'=key", "site", "prediction"])
    assert [row[0] for row in rows] == [*IDS, *UNSAFE.values()]
    joined = ox.io.predict("model", requests, id="=key")
    assert joined["=key"].equals(requests["=key"])
    assert [float(row[2]) for row in rows] == pytest.approx(joined["prediction"].to_list())
    assert "id names the column 'key'" in command("predict", "model", "log.csv", "--id", "key")[0]


def test_without_a_header_an_id_has_its_position_in_training(command):
    Path("train.csv").write_text("1,first,a\n0,second,b\n")
    Path("new.csv").write_text("third,a\n")
    command("train", "train.csv", "--no-header", "--label", 0, "--ignore", 1, "--save", "model")
    assert command("predict", "model", "new.csv", "--id", 1)[1].startswith(
        "1,prediction\nthird,0.5"
    )


def test_scores_with_ids_replace_only_scores(requests, command):
    flags = "predict", "model", "log.csv", "--id", "id", "--predictions"
    assert [command(*flags, "scores.csv")[0] for _ in range(2)] == [0, 0]
    assert pl.read_csv("scores.csv")["id"].to_list() == list(range(60))
    Path("mine.csv").write_text("id,prediction\n1,yes\n")
    assert "looks like data" in command(*flags, "mine.csv")[0]


def test_a_tag_stays_text(command):
    Path("log.vw").write_text("1 '\x1b]0;x\x07\x9b| a\n0 '=cmd| b\n1 'é| a\n", encoding="utf-8")
    command("train", "log.vw", "--save", "model")
    lines = command("predict", "model", "log.vw", "--tags")[1].splitlines()
    assert [line.split("\t")[1] for line in lines] == [r"\x1b]0;x\x07\x9b", "'=cmd", "é"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_console_that_is_not_utf8(is_terminal, command, monkeypatch):
    Path("cities.csv").write_text("label,city\n1,東京\n0,Köln\n", encoding="utf-8")
    command("train", "cities.csv", "--save", "model")
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    console.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", console)
    assert command("inspect", "model", "cities.csv")[0] == 0
    report = console.buffer.getvalue()
    assert rb"city=\u6771\u4eac" in report
    assert "city=Köln".encode("cp1252") in report
    assert command("predict", "model", "cities.csv", "--id", "city")[0] == 0
    written = console.buffer.getvalue()[len(report) :]
    assert (rb"\u6771\u4eac," if is_terminal else "東京,".encode()) in written


def test_retune_then_export(command):
    command("train", "log.csv", "--ignore", "id", "--save", "model")
    assert command("train", "log.csv", "--resume", "model", "--l1", 4, "--save", "model")[0] == 0
    report = ox.io.inspect("model")
    assert (report["settings"]["l1"], report["nonzero"] < report["seen"]) == (4, True)
    assert f"Exported {report['nonzero']} non-zero" in command("export", "model", "export")[1]
    found = ox.scoring.Scorer("export").predict(
        csv.DictReader(io.StringIO(Path("log.csv").read_text()))
    )
    assert found == pytest.approx(ox.io.predict("model", "log.csv"), abs=1e-6)
