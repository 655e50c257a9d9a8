"""Between text and tokens, by a checkpoint's own tokenizer.json."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ortops._errors import OrtopsError, one_line
from ortops._model.chat import ChatTemplate
from ortops._model.folder import read_json, section

Message = Mapping[str, Any]

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Byte-level BPE spells a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """The Hugging Face tokenizer and the chat template in a model's folder."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise OrtopsError(f"{folder} has no tokenizer.json: copy the model's tokenizer there")
        try:
            self._backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise OrtopsError(f"cannot read {file}: {one_line(error)}") from error
        # A file keeps these from the last call before it was saved.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._folder = folder
        self._config = read_json(folder / "special_tokens_map.json") | {
            name: value
            for name, value in read_json(folder / "tokenizer_config.json").items()
            if value is not None
        }
        self._add_configured_tokens()
        self.token_bytes = cache(self._token_bytes)

    @property
    def eos_token_id(self) -> int | None:
        return self._backend.token_to_id(self._named_tokens.get("eos_token", ""))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each token that controls the model and is no part of a text."""
        added = self._backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        """The tokens of a plain prompt, with the start token if the model has one."""
        return _encode(self._backend, text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The tokens of a chat, up to where the assistant answers.

        `variables`, such as `tools`, go to the template. Only the template's own text can write a
        special token: one that is typed in a message or a variable stays text.
        """
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise OrtopsError("each message of a chat must be a dict with a role")
        given = self._guard.hide({"messages": messages, **variables})
        return self._guard.encode(self._template.render(self._named_tokens | given))

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return str(self._backend.decode(list(tokens)))

    def _token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds to a text. It may begin or end inside a character."""
        # Decoders drop the first space of a text, so the token is decoded behind another.
        text = self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))
        if "\ufffd" in text:
            symbols = self._backend.id_to_token(token) or ""
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", symbols):
                return bytes.fromhex(fallback[1])
            if all(symbol in _BYTE_OF for symbol in symbols):
                return bytes(_BYTE_OF[symbol] for symbol in symbols)
        return text.encode()

    @cached_property
    def _anchor(self) -> list[int]:
        return _encode(self._backend, "a", add_special_tokens=False)

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        entries = (self._config | section(self._config, "extra_special_tokens")).items()
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in entries}
        return {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._config)

    @cached_property
    def _guard(self) -> "_SpecialTokenGuard":
        return _SpecialTokenGuard(self._backend, self.special_tokens)

    def _add_configured_tokens(self) -> None:
        """Some checkpoints list their last added tokens in tokenizer_config.json alone."""
        listed = section(self._config, "added_tokens_decoder")
        for entry in (listed[index] for index in sorted(listed, key=int)):
            if self._backend.token_to_id(entry["content"]) is None:
                flags = {name: entry[name] for name in _TOKEN_FLAGS if name in entry}
                self._backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


class _SpecialTokenGuard:
    """Keeps the special tokens that a user typed apart from those that a template wrote.

    Typed ones pass through the template spelled in digits. The template's own then become aliases,
    which a copy of the tokenizer knows in place of its special tokens. The text is still encoded in
    one piece, so spaces around a special token are treated as usual.
    """

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: dict[str, int]) -> None:
        self._backend = backend
        self._ids = special_tokens
        self._mark = str(secrets.randbits(96))
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = tuple({text[:n] for text in special_tokens for n in range(1, len(text))})

    def hide(self, value: Any) -> Any:
        """A copy of this JSON-like value, in which no string has or starts a special token."""
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._special.sub(lambda typed: self._spell(typed[0]), value)
        # The template may put the rest of a token right behind this text.
        return text[:-1] + self._spell(text[-1]) if text.endswith(self._beginnings) else text

    def encode(self, text: str) -> list[int]:
        if self._mark not in text:
            return _encode(self._backend, text, add_special_tokens=False)
        text = self._special.sub(lambda own: self._alias(own[0]), text)
        text = re.sub(rf"{self._mark}\.(\d+)\.", lambda spelled: chr(int(spelled[1])), text)
        backend, originals = self._aliased
        return [originals.get(i, i) for i in _encode(backend, text, add_special_tokens=False)]

    def _spell(self, text: str) -> str:
        return "".join(f"{self._mark}.{ord(character)}." for character in text)

    def _alias(self, special: str) -> str:
        return f"<{self._mark}:{self._ids[special]}>"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        added, aliases = backend.get_added_tokens_decoder(), {}
        for text, index in self._ids.items():
            flags = {name: getattr(added[index], name) for name in _TOKEN_FLAGS}
            aliases[index] = tokenizers.AddedToken(self._alias(text), **flags | {"special": False})
        backend.add_tokens(list(aliases.values()))
        return backend, {backend.token_to_id(alias.content): i for i, alias in aliases.items()}


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if re.search("[\ud800-\udfff]", text):
        raise OrtopsError("the prompt holds bytes that are not UTF-8")
    return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
