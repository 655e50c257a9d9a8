import codecs

import pytest

from ortops import OrtopsError
from ortops._generate.text import Tokenizer, read_prompts

PROMPTS = ["Où est la gare ?", "  日本語 😀", "مرحبا\u2028x"]
TEXT = "\n".join(PROMPTS)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        ("\n \n" + TEXT.replace("\n", " \t\n\n") + "\n\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        b"".join(f"{prompt}\n".encode("utf-8-sig") for prompt in PROMPTS) + b"\x1a",
    ],
    ids=["plain", "windows", "cr", "blanks", "utf16", "utf16be", "utf32", "joined"],
)
def test_prompt_files_are_read_as_people_save_them(data):
    assert read_prompts(data, "file") == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\nété".encode("cp1252"), "file, line 2: not UTF-8"),
        ("one".encode("utf-16-le"), "NUL"),
        (codecs.BOM_UTF8 + b"\r\n \r\n", "no prompts"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(data, message):
    with pytest.raises(OrtopsError, match=message):
        read_prompts(data, "file")


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    pytest.importorskip("onnxruntime_extensions")
    return Tokenizer(checkpoint)


def test_text_survives_the_tokenizer(tokenizer):
    assert tokenizer.encode("é 😀") == list("é 😀".encode())
    assert tokenizer.continuation(list(b"ab"), list(" é 😀".encode())) == " é 😀"


def test_chat_applies_the_template(tokenizer):
    assert bytes(tokenizer.encode('Say "é"', chat=True)).decode() == '[user]Say "é"[assistant]'


@pytest.mark.parametrize("text", ["a\0b", "a\udce9"])
def test_text_that_the_tokenizer_would_cut_is_refused(tokenizer, text):
    with pytest.raises(OrtopsError, match="NUL character or bytes"):
        tokenizer.encode(text)
