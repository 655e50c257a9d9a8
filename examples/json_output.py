"""Make a model answer in JSON of a given schema, with llguidance's grammar as a logits hook.

python examples/json_output.py MODEL "Describe the capital of France."
"""

import json
import sys
from pathlib import Path
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np
from numpy.typing import NDArray

import ortops

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "has_river": {"type": "boolean"}},
    "required": ["city", "has_river"],
    "additionalProperties": False,
}


class JsonHook:
    """Forbids the tokens that the schema does not allow next. One serves one request."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, schema: dict[str, Any]) -> None:
        # With free whitespace, a model may write spaces without end.
        grammar = llguidance.LLMatcher.grammar_from_json_schema(
            schema, defaults={"whitespace_flexible": False}
        )
        self.matcher = llguidance.LLMatcher(tokenizer, grammar)
        self.consumed = 0
        self.allowed = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)

    def __call__(self, request: ortops.Request, logits: NDArray[np.float32]) -> None:
        self.matcher.consume_tokens(request.tokens[self.consumed :])
        self.consumed = len(request.tokens)
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.allowed)
        llguidance.numpy.apply_token_bitmask_inplace(logits, self.allowed)


def main(model: str, prompt: str) -> None:
    generator = ortops.Generator(model)
    tokenizer = llguidance.LLTokenizer(
        Path(model, "tokenizer.json").read_text("utf-8"), eos_token=generator.tokenizer.eos_token_id
    )
    (request,) = generator.generate([prompt], chat=True, logits_hook=JsonHook(tokenizer, SCHEMA))
    print(json.dumps(json.loads(request.text)))


if __name__ == "__main__":
    main(*sys.argv[1:])
