"""`ortops.Generator`: requests go in, join the batch between steps, and come out as text."""

import os
import struct
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime as ort

from ortops._errors import OrtopsError, one_line, require_whole
from ortops._generate.cache import MAX_BATCH, MAX_STEP_TOKENS
from ortops._generate.decoder import Decoder
from ortops._generate.dense_runner import DenseRunner
from ortops._generate.paged_runner import PagedRunner
from ortops._generate.request import LogitsHook, Request, Sequence
from ortops._generate.runner import NO_TOKEN, Runner
from ortops._generate.sampling import Sampling
from ortops._generate.scheduler import Scheduler
from ortops._generate.tensors import Device
from ortops._generate.text import TextStream
from ortops._model.folder import ModelFolder
from ortops._model.tokenizer import Message, Tokenizer
from ortops._runtime.device import choose_device, quiet_options

Prompt = str | Iterable[int] | Iterable[Message]

_GREEDY = Sampling()


class Generator:
    """Generates for many prompts at once with a model from `ortops fuse --paged`.

    A model that is not paged works too, one prompt after another. The tokenizer and the
    configuration are read from the model's folder; prompts given as token ids need neither. Use a
    generator from one thread.

    Args:
        model: an ONNX file, or a folder that holds one.
        device: "cpu" or "cuda". By default, the GPU where there is one.
        device_id: which GPU.
        cache_tokens: how many tokens the cache holds, for all requests together.
        windowed_tokens: the same for sliding-window layers that have a pool of their own. It is
            at least a window and a step, and by default a sixteenth of `cache_tokens`.
        max_batch: the most requests in one step.
        max_step_tokens: the most tokens in one step. Longer prompts go in chunks.
        prefix_caching: reuse the cache of a prompt's beginning, if an earlier request had it too.
        threads: how many CPU threads ORT uses. By default, one for each core.
        session_options: for the model's session. The generator adds its own settings to them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: Literal["cpu", "cuda"] | None = None,
        device_id: int = 0,
        cache_tokens: int = 16384,
        windowed_tokens: int | None = None,
        max_batch: int = MAX_BATCH,
        max_step_tokens: int = MAX_STEP_TOKENS,
        prefix_caching: bool = True,
        threads: int | None = None,
        session_options: ort.SessionOptions | None = None,
    ) -> None:
        require_whole(0, device_id=device_id)
        require_whole(1, cache_tokens=cache_tokens, windowed_tokens=windowed_tokens)
        require_whole(1, max_batch=max_batch, max_step_tokens=max_step_tokens, threads=threads)
        self.device: str = choose_device(device, device_id)
        where = Device(self.device, device_id if self.device == "cuda" else 0)
        options = session_options or quiet_options()
        _require_type(ort.SessionOptions, session_options=options)
        options.intra_op_num_threads = threads or options.intra_op_num_threads
        self._folder = ModelFolder(Path(model).absolute())
        decoder = Decoder(self._folder)
        self._context_length = decoder.context_length
        self._stop_tokens = self._folder.stop_tokens
        self._runner: Runner
        if decoder.is_paged:
            self._runner = PagedRunner(
                decoder,
                options,
                where,
                max_batch=min(max_batch, max_step_tokens),
                cache_tokens=cache_tokens,
                windowed_tokens=windowed_tokens,
                step_tokens=max(max_step_tokens, (decoder.rotary_switch or 0) + 1),
            )
        else:
            self._runner = DenseRunner(decoder, options, where, cache_tokens)
        self._scheduler = Scheduler(
            self._runner.layout,
            max_batch=self._runner.max_batch,
            max_step_tokens=max_step_tokens,
            # A state holds only a sequence's end, so no other can start from its middle.
            prefix_caching=prefix_caching and decoder.is_paged and not decoder.has_states,
            rotary_switch=decoder.rotary_switch,
        )
        self._in_step = False

    @property
    def tokenizer(self) -> Tokenizer:
        return self._folder.tokenizer

    @property
    def pending(self) -> int:
        """How many requests have not finished."""
        return self._scheduler.pending

    def submit(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 128,
        sampling: Sampling = _GREEDY,
        stop: str | Iterable[str] = (),
        chat: bool = False,
        tools: Iterable[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        logits_hook: LogitsHook | None = None,
    ) -> Request:
        """Queue a request.

        Args:
            prompt: text, token ids, or a chat as a list of messages with a role and a content.
            max_new_tokens: the most tokens to generate.
            sampling: how they are chosen.
            stop: strings that end the text. They are no part of it.
            chat: make the text a user's message.
            tools: JSON schemas of the functions that the model may call in a chat.
            template_arguments: other variables of the chat template, such as `enable_thinking`.
            logits_hook: is called with the request and its logits before each draw, and changes
                them in place or returns new ones.
        """
        require_whole(1, max_new_tokens=max_new_tokens or 0)
        _require_type(Sampling, sampling=sampling)
        if logits_hook is not None and not callable(logits_hook):
            raise OrtopsError(f"logits_hook must be a function, not {logits_hook!r}")
        token_ids = self._encode(prompt, chat, _template_variables(template_arguments, tools))
        self._require_fit(token_ids, max_new_tokens)
        stop_tokens, stop_strings = self._stops(stop)
        sequence = Sequence(
            token_ids,
            stop_tokens,
            TextStream(self._folder, stop_strings),
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            logits_hook=logits_hook,
        )
        self._scheduler.add(sequence)
        return sequence

    def cancel(self, request: Request) -> None:
        """Stop a request and free its blocks. It keeps the tokens that it has."""
        self._scheduler.cancel(self._own(request))

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that gained a token or failed."""
        if self._in_step:  # the last one was interrupted
            self._scheduler.reset()
        self._in_step = True
        batch = self._scheduler.schedule()
        changed = self._run(batch) if batch else []
        self._in_step = False
        return changed

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        n: int = 1,
        sampling: Sampling = _GREEDY,
        **options: Any,
    ) -> list[Request]:
        """Run `n` samples of each prompt to their ends, with the options of `submit`.

        If one prompt is refused, none is started. One that fails later gives a warning.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise OrtopsError(f"generate takes a list of prompts, not one {type(prompts).__name__}")
        _require_type(Sampling, sampling=sampling)
        require_whole(1, n=n or 0)
        requests = []
        try:
            for prompt in prompts:
                for index in range(n):
                    settings = sampling.for_sample(index) if index else sampling
                    requests.append(self.submit(prompt, sampling=settings, **options))
            for request in requests:
                while request.finish_reason is None:
                    self.step()
        except BaseException:
            for request in requests:  # the caller has no other way to reach them
                self.cancel(request)
            raise
        for index, request in enumerate(requests):
            if request.error:
                warnings.warn(f"request {index} failed: {request.error}", stacklevel=2)
        return requests

    def stream(self, prompt: Prompt | Request, **options: Any) -> Iterator[str]:
        """The text of a request as it comes, or of a prompt with the options of `submit`.

        Other requests advance meanwhile. Closing the iterator early cancels this one.
        """
        if not isinstance(prompt, Request):
            return self._follow(self.submit(prompt, **options))
        if options:
            raise OrtopsError(f"a submitted request takes no further options: {', '.join(options)}")
        return self._follow(self._own(prompt))

    def _own(self, request: Request) -> Sequence:
        if not isinstance(request, Sequence) or request.owner is not self._scheduler:
            raise OrtopsError(f"expected a request from this generator's submit, not {request!r}")
        return request

    def _follow(self, request: Request) -> Iterator[str]:
        shown = 0
        try:
            while True:
                finished, text = request.finish_reason, request.text
                if len(text) > shown:
                    yield text[shown:]
                    shown = len(text)
                if finished:
                    break
                self.step()
        finally:
            self.cancel(request)
        if request.error:
            raise OrtopsError(request.error)

    def _run(self, batch: list[Sequence]) -> list[Request]:
        try:
            predictions = self._runner.run(batch)
        except Exception as error:  # ORT's exceptions share no narrower base
            self._scheduler.blame(batch, f"the model failed: {one_line(error)}")
            return [sequence for sequence in batch if sequence.error]
        changed: list[Request] = []
        for sequence, token, logprob in predictions:
            if token == NO_TOKEN:
                sequence.is_finite = False
            self._scheduler.advance(sequence)
            if sequence.end < len(sequence.token_ids) or sequence.finish_reason == "cancelled":
                continue
            if token == NO_TOKEN and not sequence.error:
                sequence.fail("its logits are not finite; the model may overflow in 16 bits")
            if not sequence.error:
                sequence.append(token, logprob)
            changed.append(sequence)
        return changed

    def _encode(self, prompt: Any, chat: bool, variables: dict[str, Any]) -> "array[int]":
        items: list[Any]
        if isinstance(prompt, str):
            items = [{"role": "user", "content": prompt}] if chat else self.tokenizer.encode(prompt)
        else:
            items = list(prompt) if isinstance(prompt, Iterable) else [None]
        if items and isinstance(items[0], Mapping):
            return array("i", self.tokenizer.encode_chat(items, **variables))
        if chat or variables:
            raise OrtopsError("a chat template takes messages, or text with chat=True")
        try:
            return array("i", struct.pack(f"{len(items)}i", *items))  # array's own way is slower
        except (struct.error, TypeError) as error:
            raise OrtopsError(
                f"a prompt is text, token ids or a list of messages: {one_line(error)}"
            ) from error

    def _require_fit(self, token_ids: "array[int]", max_new_tokens: int) -> None:
        if not token_ids:
            raise OrtopsError("the prompt is empty")
        vocabulary, tokens = self._runner.vocabulary, np.asarray(token_ids)
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < vocabulary:
                raise OrtopsError(f"token {token} is outside the vocabulary of {vocabulary}")
        limits = {"model's context": self._context_length, "cache": self._runner.layout.capacity}
        for what, limit in limits.items():
            if limit and len(tokens) + max_new_tokens - 1 > limit:  # the last token is never fed
                raise OrtopsError(
                    f"a prompt of {len(tokens)} tokens and {max_new_tokens} new ones can never "
                    f"fit in the {what} of {limit} tokens"
                )

    def _stops(self, stop: str | Iterable[str]) -> tuple[frozenset[int], tuple[str, ...]]:
        """A request's stop tokens and strings. A special token has no text, so it stops by id."""
        strings = (
            tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        )
        if not all(isinstance(string, str) and string for string in strings):
            raise OrtopsError(f"stop must be strings that are not empty, not {stop!r}")
        special = self.tokenizer.special_tokens if strings else {}
        return self._stop_tokens.union(special[s] for s in strings if s in special), strings


def _require_type(kind: type, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, kind):
            raise OrtopsError(f"{name} must be a {kind.__name__}, not {value!r}")


def _template_variables(arguments: Any, tools: Any) -> dict[str, Any]:
    _require_type(Mapping, template_arguments=arguments or {})
    variables = dict(arguments or {})
    if "messages" in variables or not all(isinstance(name, str) for name in variables):
        raise OrtopsError("template_arguments are named by strings, and the prompt is `messages`")
    if tools:
        variables["tools"] = list(tools) if isinstance(tools, Iterable) else [tools]
        if not all(isinstance(tool, Mapping) for tool in variables["tools"]):
            raise OrtopsError(f"tools must be a list of JSON schemas, as dicts, not {tools!r}")
    return variables
