"""Chat templates, rendered in Jinja's sandbox with what transformers offers them."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ortops._errors import OrtopsError, one_line
from ortops._model.folder import read_json


class ChatTemplate:
    """A folder's template. Some models have a second one, for chats with tools."""

    def __init__(self, folder: Path, tokenizer_config: Mapping[str, Any]) -> None:
        found: Any
        if (file := folder / "chat_template.jinja").is_file():
            found = file.read_text("utf-8-sig")
        else:
            found = tokenizer_config.get("chat_template")
            found = found or read_json(folder / "chat_template.json").get("chat_template")
        named = found if isinstance(found, list) else [{"name": "default", "template": found}]
        self._sources = {entry["name"]: entry["template"] for entry in named}
        if not self._sources.get("default"):
            raise OrtopsError(f"the model in {folder} has no chat template; give it plain text")

    def render(self, variables: Mapping[str, Any]) -> str:
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
        name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        try:
            return _compile(self._sources[name]).render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise OrtopsError(f"the chat template failed: {one_line(error)}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
