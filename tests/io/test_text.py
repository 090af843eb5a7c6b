"""Encodings and compression."""

import bz2
import gzip
import io
import lzma
import sys
import tracemalloc

import pytest
import xopen
from reading import entries, small_blocks

import optax_ext as ox

TABLE = "label,city\r\n1,Paris\r\n0,São Paulo\r\n1,“Zürich” €\r\n0,Rio"


def zstd(data):
    file = io.BytesIO()
    with xopen.xopen(file, "wb", threads=0, format="zst") as packed:
        packed.write(data)
    return file.getvalue()


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstd,
}


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="", **options):
        (tmp_path / f"log.csv{suffix}").write_bytes(content)
        return entries(ox.io.read(tmp_path / f"log.csv{suffix}", **options))

    return read


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("block", [1, 2**22])
def test_each_encoding_and_compression_gives_the_plain_rows(encoding, suffix, block, read):
    expected = read(TABLE.encode())
    with small_blocks(block):
        assert read(PACKERS[suffix](TABLE.encode(encoding)), suffix) == expected


def test_compression_and_byte_order_are_told_by_the_content(read, monkeypatch):
    expected = read(TABLE.encode())
    assert read(("\ufeff" + TABLE).encode("utf-16-be")) == expected
    for pack in PACKERS.values():
        assert read(pack(TABLE.encode())) == expected
        piped = io.TextIOWrapper(io.BufferedReader(io.BytesIO(pack(TABLE.encode("utf-16")))))
        monkeypatch.setattr(sys, "stdin", piped)
        assert entries(ox.io.read("-", format="csv")) == expected
        assert not piped.closed


@pytest.mark.parametrize("suffix", list(PACKERS)[1:])
def test_joined_streams_are_read_whole_and_a_cut_one_is_refused(suffix, read):
    pack, (start, end) = PACKERS[suffix], TABLE.encode().split(b"0,S")
    assert read(pack(start) + pack(b"0,S" + end), suffix) == read(TABLE.encode())
    for content in (pack(TABLE.encode())[:-9], TABLE.encode()):
        with pytest.raises(ValueError, match=f"log.csv{suffix} is cut short, damaged or not"):
            read(content, suffix)


@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030", "utf-32", "utf-16-le", "iso2022_jp"])
def test_any_other_encoding_is_named(encoding, read):
    table = "label,city\n1,東京\n0,大阪\n"
    with small_blocks(3):
        assert read(table.encode(encoding), encoding=encoding) == read(table.encode())


@pytest.mark.parametrize("block", [1, 2**22])
@pytest.mark.parametrize(
    "content",
    [
        "label,x\n1,São\n".encode() + b"0,caf\xe9\n",  # Not to be read as Windows-1252.
        b"label,x\n1,a\n" + "0,東京\n".encode("shift_jis")[:-2] + b"\x81\n",
        "label,x\n1,a\n0,".encode("utf-16") + b"\x00\xd8a\x00\n\x00",
        "label,x\n1,é\n0,é".encode()[:-1],
        "label,x\r1,São\r".encode() + b"0,caf\xe9\r",
    ],
)
def test_a_byte_that_cannot_be_decoded_is_named_by_line_and_flag(content, block, read):
    with small_blocks(block), pytest.raises(ValueError, match=r"log\.csv, line 3 .*--encoding"):
        read(content)


@pytest.mark.parametrize("encoding", ["klingon", "zlib", "rot13"])
def test_an_unknown_encoding_is_refused(encoding, read):
    with pytest.raises(ValueError, match=f"--encoding .* got '{encoding}'"):
        read(b"", encoding=encoding)


def test_utf16_without_a_byte_order_mark_needs_its_order(read):
    with pytest.raises(ValueError, match=r"log\.csv cannot be decoded.*utf-16-le"):
        read(TABLE.encode("utf-16-le"), encoding="utf-16")


@pytest.mark.parametrize("encoding", ["gbk", "iso2022_jp", "utf-16-le"])
def test_a_model_remembers_its_encoding_in_every_format(encoding, tmp_path):
    table = "label,sex\n" + "1,女\n0,男\n" * 10  # In GBK, the first row is also valid UTF-8.
    plain, log, other = (tmp_path / name for name in ("plain.csv", "log.csv", "log.tsv"))
    plain.write_bytes(table.encode())
    log.write_bytes(table.encode(encoding))
    other.write_bytes(table.replace(",", "\t").encode(encoding))
    model = ox.io.train(log, encoding=encoding, holdout=other)
    assert model.holdout.auc == 1
    expected = ox.io.predict(ox.io.train(plain), plain).tolist()
    assert ox.io.predict(model, other).tolist() == expected
    assert ox.io.predict(model, plain, encoding="utf-8").tolist() == expected
    with pytest.raises(ValueError, match=f"reads as utf-8, but the model's files were {encoding}"):
        ox.io.predict(model, plain)


@pytest.mark.parametrize("suffix", list(PACKERS)[1:])
def test_an_endless_line_is_refused_before_it_is_unpacked(suffix, read):
    """It would unpack to 8 GB."""
    content = PACKERS[suffix](b"label,x\n1,") + PACKERS[suffix](b"a" * 2**22) * 2000
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 2 is longer than the limit"):
            read(content, suffix)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
