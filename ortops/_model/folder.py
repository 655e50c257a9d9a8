"""The one description of a model's folder, for every command."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortops._errors import OrtopsError

if TYPE_CHECKING:
    from ortops._model.tokenizer import Tokenizer

DEFAULT_GRAPH = "model.onnx"
GENAI_CONFIG = "genai_config.json"
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
COMPANIONS = ("config.json", "generation_config.json", GENAI_CONFIG, *TOKENIZER_FILES)

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class ModelFolder:
    """A model's graph, and its companions: the tokenizer and the configuration files.

    `path` is an ONNX file, a folder that holds one, or a checkpoint, which has no graph.
    """

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise OrtopsError(f"{path}: no such file or folder")
        self.path = path

    @cached_property
    def graphs(self) -> list[Path]:
        """The ONNX files that `path` may mean."""
        if not self.path.is_dir():
            return [self.path]
        found = sorted(self.path.glob("*.onnx")) or sorted(self.path.glob("onnx/*.onnx"))
        named = section(read_json(self.path / GENAI_CONFIG), "model", "decoder").get("filename")
        for name in (named, DEFAULT_GRAPH):
            if preferred := [path for path in found if path.name == name]:
                return preferred
        return found

    @property
    def graph(self) -> Path:
        if not self.graphs:
            raise OrtopsError(f"{self.path}: the folder holds no .onnx file")
        if len(self.graphs) > 1:
            names = ", ".join(path.name for path in self.graphs)
            raise OrtopsError(f"{self.path}: the folder holds several models ({names}); name one")
        return self.graphs[0]

    @cached_property
    def root(self) -> Path:
        """The folder of the companions.

        Links are followed last, since in the Hugging Face cache they lead to nameless blobs.
        """
        path = self.path.absolute()
        places = [path if path.is_dir() else path.parent]
        if places[0].name == "onnx":
            places.append(places[0].parent)
        for graph in self.graphs[:1]:
            places += [graph.absolute().parent, graph.resolve().parent]
        for names in (TOKENIZER_FILES, COMPANIONS):
            for place in places:
                if any((place / name).is_file() for name in names):
                    return place
        return places[0]

    @property
    def companions(self) -> list[Path]:
        return companions_in(self.root)

    @property
    def checkpoint_weights(self) -> list[Path]:
        """A checkpoint's weights and their index. A graph names its own."""
        patterns = ("*.safetensors", "pytorch_model*.bin", "*.index.json")
        return [file for pattern in patterns for file in self.root.glob(pattern)]

    @cached_property
    def genai_config(self) -> dict[str, Any]:
        return read_json(self.root / GENAI_CONFIG)

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with the settings of a multimodal model's language model on top."""
        config = read_json(self.root / "config.json")
        for name in _TEXT_SECTIONS:
            config |= {k: v for k, v in section(config, name).items() if v is not None}
        return config

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from ortops._model.tokenizer import Tokenizer

        return Tokenizer(self.root)

    @property
    def context_length(self) -> int | None:
        """The most tokens in a sequence, where a file states that."""
        stated = next(filter(None, map(self.config.get, _CONTEXT_KEYS)), None)
        kind, rope = self._rope
        if stated and kind in ("yarn", "linear"):
            # Some configurations state the stretched length, and others the trained one.
            trained = rope.get("original_max_position_embeddings") or stated
            stated = max(stated, int(trained * (rope.get("factor") or 1)))
        return min(filter(None, (stated, self._served.get("context_length"))), default=None)

    @property
    def rotary_switch(self) -> int | None:
        """With longrope, the length above which a sequence takes its other rotary factors."""
        kind, rope = self._rope
        if kind not in ("longrope", "su"):
            return None
        key = "original_max_position_embeddings"
        return self.config.get(key) or rope.get(key) or self.config.get("max_position_embeddings")

    @property
    def stop_tokens(self) -> frozenset[int]:
        """Every token that one of the files names as the end of a text or of a turn."""
        files = (read_json(self.root / name) for name in ("generation_config.json", "config.json"))
        named = [settings.get("eos_token_id") for settings in (*files, self.config, self._served)]
        if (self.root / "tokenizer.json").is_file():
            named.append(self.tokenizer.eos_token_id)
        lists = (entry if isinstance(entry, list) else [entry] for entry in named)
        return frozenset(token for tokens in lists for token in tokens if token is not None)

    @property
    def _served(self) -> dict[str, Any]:
        return section(self.genai_config, "model")

    @property
    def _rope(self) -> tuple[str | None, dict[str, Any]]:
        rope = section(self.config, "rope_scaling") or section(self.config, "rope_parameters")
        rope = section(rope, "full_attention") or rope
        return rope.get("rope_type") or rope.get("type"), rope


def companions_in(folder: Path) -> list[Path]:
    return [folder / name for name in COMPANIONS if (folder / name).is_file()]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one where there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise OrtopsError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise OrtopsError(f"{path} does not hold a JSON object")
    return content


def section(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """The object nested under these keys; an empty one where it is absent or null."""
    for key in keys:
        settings = settings[key] if isinstance(settings.get(key), dict) else {}
    return dict(settings)
