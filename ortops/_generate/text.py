"""Between text and tokens: the model's tokenizer, and files of prompts."""

import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path

from ortops._errors import OrtopsError, one_line

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Tokenizer:
    """The Hugging Face tokenizer in a folder, read by onnxruntime-extensions."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer_config.json").is_file():
            raise OrtopsError(
                f"{folder} has no tokenizer_config.json: copy the model's tokenizer files there"
            )
        from onnxruntime_extensions import pp_api  # slow: it imports torch where that is installed

        try:
            self._tokenizer = pp_api.Tokenizer(str(folder))
        except (RuntimeError, ValueError) as error:
            raise OrtopsError(
                f"cannot read the tokenizer in {folder}: {one_line(error)}"
            ) from error

    def encode(self, text: str, chat: bool = False) -> list[int]:
        if re.search("[\0\ud800-\udfff]", text):  # the tokenizer would stop there without a word
            raise OrtopsError("the prompt holds a NUL character or bytes that are not UTF-8")
        if chat:
            message = json.dumps([{"role": "user", "content": text}], ensure_ascii=False)
            try:
                text = self._tokenizer.apply_chat_template(message)
            except (RuntimeError, ValueError) as error:
                raise OrtopsError(
                    f"the model has no chat template that can be used: {one_line(error)}"
                ) from error
        # A template writes its own start token.
        self._tokenizer.update_options({"add_special_tokens": not chat})
        return list(self._tokenizer.tokenize(text))

    def continuation(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add to `context`. Some tokenizers drop a text's first space."""
        before, whole = self._decode(context), self._decode([*context, *tokens])
        return whole[len(before) :] if whole.startswith(before) else self._decode(tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.detokenize(list(tokens))[0]) if tokens else ""


def read_prompts(data: bytes, name: str) -> list[str]:
    """One prompt for each line that is not blank, from UTF-8, or UTF-16 or -32 with its mark."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((data[: error.start] + b".").splitlines())
        raise OrtopsError(
            f"{name}, line {line}: not {encoding.upper()} text; save the file as UTF-8"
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
