import codecs
import contextlib
import random
from pathlib import Path

import pytest

from lightning_dataperf.util import csv_files

ASCII = 'abcXYZ019 ,;\t|"#/\\._-+\n\x1b'
WINDOWS = ASCII + bytes(range(128, 256)).decode("cp1252", "ignore")
UNICODE = WINDOWS + "日本語一Āрусскийالعربية😀\u0301\u200b\u2028\x85"
ENCODINGS = [
    ("utf-8", b"", UNICODE),
    ("utf-8", codecs.BOM_UTF8, UNICODE),
    ("utf-16-le", codecs.BOM_UTF16_LE, UNICODE),
    ("utf-16-be", codecs.BOM_UTF16_BE, UNICODE),
    ("cp1252", b"", WINDOWS),
]


def read(content):
    Path("file").write_bytes(content)
    return csv_files.open_text("file", "Save it as text.").read()


@pytest.mark.parametrize(("encoding", "mark", "alphabet"), ENCODINGS, ids=lambda value: ascii(value)[:14])
@pytest.mark.parametrize("length", [0, 1, 2, 3, 10, 100, 20_000])
def test_any_text_reads_back(encoding, mark, alphabet, length):
    rng = random.Random(length)
    for _ in range(5 if length > 100 else 60):
        letters = rng.choices(rng.choice([ASCII, alphabet, rng.sample(alphabet, 3)]), k=length)
        letters.insert(rng.randint(0, length), rng.choice(["", *alphabet]))  # A lone accent, perhaps far in.
        text = "".join(letters)
        content = mark + text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
        if encoding == "cp1252":
            with contextlib.suppress(UnicodeDecodeError):  # Bytes that are valid UTF-8 too are UTF-8.
                text = text.encode(encoding).decode()
        assert read(content) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_accent_at_the_end_of_a_huge_file(encoding):
    text = "clips/video.mp4 3\n" * 600_000 + "café €.mp4 1\n"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("start", ["# coding: latin-1\n", "# charset=utf-16\n", "# encoding: cp1252\n", "+/v8 "])
def test_words_in_the_file_do_not_choose_its_encoding(start):
    assert read(f"{start}café €".encode()) == f"{start}café €"


@pytest.mark.parametrize("content", [b"PK\3\4\0\0", b"\0\0\0\x18ftypmp42", "a,b".encode("utf-16-le")])
def test_a_binary_file_is_refused(content):
    with pytest.raises(ValueError, match=r"file is not a text file\. Save it as text"):
        read(content)
