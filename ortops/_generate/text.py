"""A request's text as its tokens come, and files of prompts."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from ortops._errors import OrtopsError
from ortops._model.folder import ModelFolder


class _Piece(NamedTuple):
    """What one token adds to the text, and what is left over for the next."""

    text: str = ""
    held: str = ""  # may be the start of a stop string
    partial: bytes = b""  # the start of a character
    stopped: bool = False


class TextStream:
    """Decodes each token once, and ends the text before the first stop string.

    A token changes the stream by one append, so an interrupt leaves it consistent.
    """

    def __init__(self, folder: ModelFolder, stop_strings: tuple[str, ...] = ()) -> None:
        self.stop_strings = stop_strings
        self._folder = folder  # its tokenizer is not needed until text is
        self._pieces = [_Piece()]
        self._joined = (0, "")

    @property
    def token_count(self) -> int:
        return len(self._pieces) - 1

    @property
    def stopped(self) -> bool:
        return self._pieces[-1].stopped

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            last = self._pieces[-1]
            data = last.partial + self._folder.tokenizer.token_bytes(token)
            decoded, used = codecs.utf_8_decode(data, "replace", False)
            text = last.held + decoded
            if stops := [text.index(stop) for stop in self.stop_strings if stop in text]:
                self._pieces.append(_Piece(text[: min(stops)], stopped=True))
            else:
                safe = self._safe_length(text)
                self._pieces.append(_Piece(text[:safe], text[safe:], data[used:]))

    def read(self, final: bool) -> str:
        """The text so far. If it is `final`, nothing is held back."""
        count, text = self._joined
        text += "".join(piece.text for piece in self._pieces[count:])
        self._joined = (len(self._pieces), text)
        last = self._pieces[-1]
        return text + last.held + last.partial.decode(errors="replace") if final else text

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop_strings):
                return start
        return len(text)


def read_prompts(data: bytes, name: str) -> list[str]:
    """One prompt for each line that is not blank, from UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise OrtopsError(
            f"{name}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from error
    if "\0" in text:
        raise OrtopsError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    # Joined files have a mark on later lines too, and DOS tools end a file with Ctrl-Z. A model
    # continues a trailing space badly, and nobody sees one in an editor.
    lines = re.split("\r\n|[\r\n]", text.removesuffix("\x1a"))
    prompts = [prompt for line in lines if (prompt := line.lstrip("\ufeff").rstrip())]
    if not prompts:
        raise OrtopsError(f"{name} holds no prompts")
    return prompts
