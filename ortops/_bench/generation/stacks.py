"""One interface to onnxruntime-genai's two loops and to `ortops.Generator`."""

import abc
from pathlib import Path

import numpy as np

import ortops
from ortops._bench.generation.loads import TEMPERATURE, TOP_P, Llama
from ortops._runtime.device import missing_cuda_library

Tokens = list[list[int]]  # of each request


class Stack(abc.ABC):
    @abc.abstractmethod
    def generate(self, prompts: Tokens, count: int, sampled: bool) -> Tokens:
        """The `count` tokens that follow each prompt."""


class Ortops(Stack):
    def __init__(self, folder: Path, model: Llama, device: str) -> None:
        self._generator = ortops.Generator(
            folder,
            device="cuda" if device == "cuda" else "cpu",
            cache_tokens=model.cache_tokens,
            max_batch=model.max_batch,
            max_step_tokens=model.context // 2,
        )

    def generate(self, prompts: Tokens, count: int, sampled: bool) -> Tokens:
        sampling = (
            ortops.Sampling(temperature=TEMPERATURE, top_p=TOP_P) if sampled else ortops.Sampling()
        )
        requests = self._generator.generate(prompts, max_new_tokens=count, sampling=sampling)
        return [request.tokens for request in requests]


class _Genai(Stack):
    def __init__(self, folder: Path) -> None:
        missing_cuda_library()  # loads the libraries that pip installed
        import onnxruntime_genai

        self._genai = onnxruntime_genai
        self._model = self._genai.Model(str(folder))


class GenaiGenerator(_Genai):
    """One request at a time, on a dense cache."""

    def generate(self, prompts: Tokens, count: int, sampled: bool) -> Tokens:
        (prompt,) = prompts
        parameters = self._genai.GeneratorParams(self._model)
        sampling = {"top_k": 0, "top_p": TOP_P, "temperature": TEMPERATURE} if sampled else {}
        parameters.set_search_options(max_length=len(prompt) + count, do_sample=sampled, **sampling)
        generator = self._genai.Generator(self._model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(0)[len(prompt) :].tolist()]


class GenaiEngine(_Genai):
    """Continuous batching, on a paged cache."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._engine = self._genai.Engine(self._model)

    def generate(self, prompts: Tokens, count: int, sampled: bool) -> Tokens:
        tokens: dict[object, list[int]] = {self._submit(x, count, sampled): [] for x in prompts}
        kinds, buffer = self._genai.EngineEventFlags, self._engine.create_event_buffer(512)
        while self._engine.has_pending_requests():
            finished = []
            for event in self._engine.run(buffer):
                if int(event.flags) & int(kinds.TOKEN):
                    tokens[event.request].append(event.token)
                if int(event.flags) & int(kinds.TURN_FINISHED):
                    finished.append(event.request)
            for request in finished:
                request.close()  # it would keep its blocks otherwise
        return [*tokens.values()]

    def _submit(self, prompt: list[int], count: int, sampled: bool) -> object:
        request = self._engine.create_request()
        turn = self._genai.TurnOptions(request)
        turn.set_max_generated_tokens(count)
        if sampled:
            turn.set_do_sample(True)
            turn.set_top_k(0)
            turn.set_top_p(TOP_P)
            turn.set_temperature(TEMPERATURE)
        request.begin_turn(np.array(prompt, np.int32), turn)
        return request
