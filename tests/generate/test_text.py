import codecs

import pytest
from toy_models import START, write_byte_tokenizer, write_piece_tokenizer

from ortops import OrtopsError
from ortops._generate.text import TextStream, read_prompts
from ortops._model.folder import ModelFolder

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
        (b"PK\3\4\0\0", "NUL"),
        (codecs.BOM_UTF8 + b"\r\n \r\n", "no prompts"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(data, message):
    with pytest.raises(OrtopsError, match=message):
        read_prompts(data, "file")


def texts(stream, tokens):
    """The stream's text after each token."""
    for token in tokens:
        stream.extend([token])
        yield stream.read(final=False)


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
def test_text_grows_by_whole_characters_and_keeps_its_first_space(tmp_path, write):
    folder, text = ModelFolder(write(tmp_path)), " a 饺子 \ufffd🎉 b"
    tokens = folder.tokenizer.encode(text if write is write_byte_tokenizer else text[1:])
    seen = list(texts(TextStream(folder), tokens))
    assert all(map(text.startswith, seen))
    assert seen[-1] == text


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
def test_a_broken_character_takes_no_other_with_it(tmp_path, write):
    stream = TextStream(ModelFolder(write(tmp_path)))
    stream.extend([0x80] * 20_000 + [0xC3, START, 0xA9, 0xF0])
    assert stream.read(final=False) == "\ufffd" * 20_000 + "é"
    assert stream.read(final=True).endswith("é\ufffd")


def test_what_may_become_a_stop_string_is_held_back(tmp_path):
    stream = TextStream(ModelFolder(write_byte_tokenizer(tmp_path)), ("aab", "x"))
    assert list(texts(stream, b"acaaa")) == ["", "ac", "ac", "ac", "aca"]
    assert (stream.read(final=True), stream.stopped) == ("acaaa", False)
    stream.extend(b"b")
    assert (stream.read(final=True), stream.stopped) == ("aca", True)
