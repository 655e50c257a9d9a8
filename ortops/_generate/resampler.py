"""The second draw of the requests that have a penalty or a logits hook.

Penalties need each sequence's tokens, which a captured graph has no room for, but their logits
stay on the device. Only a hook brings logits to the host.
"""

from array import array
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from ortops._errors import one_line
from ortops._generate.request import Sequence
from ortops._generate.sampling import SAMPLER_INPUTS, SAMPLER_RECORD
from ortops._generate.tensors import Device

_SELECT = """
select ({type}[B, V] logits, int32[N] rows) => (float[N, V] selected) {{
    gathered = Gather(logits, rows)
    selected = Cast <to = 1> (gathered)
}}
"""
# A token that occurs twice is written twice with the same value.
_RESAMPLE = """
resample (
    float[N, V] raw, float[N, V] edited,
    int32[N, S] seen, float[N, 1] repetition, int32[N, G] generated, float[N, 1] presence,
    float[N] temperature, float[N] top_p, int32[N] top_k, int64[N] seed, int32[N] position
) => (int32[N] tokens, float[N, 1] logprobs) <float zero = {0}, int64[1] last_axis = {1}> {
    of_seen = GatherElements <axis = 1> (edited, seen)
    is_negative = Less(of_seen, zero)
    multiplied = Mul(of_seen, repetition)
    divided = Div(of_seen, repetition)
    scaled = Where(is_negative, multiplied, divided)
    repeated = ScatterElements <axis = 1> (edited, seen, scaled)

    of_generated = GatherElements <axis = 1> (repeated, generated)
    lowered = Sub(of_generated, presence)
    penalized = ScatterElements <axis = 1> (repeated, generated, lowered)

    tokens = ortops.SampleTokens(penalized, temperature, top_p, top_k, seed, position)
    column = Unsqueeze(tokens, last_axis)
    all_logprobs = LogSoftmax(raw)
    logprobs = GatherElements <axis = 1> (all_logprobs, column)
}
"""


def sampler_inputs(batch: list[Sequence]) -> dict[str, Any]:
    """SampleTokens' settings for these sequences. The position makes each draw a new one."""
    records = np.frombuffer(b"".join([s.sampler_record for s in batch]), SAMPLER_RECORD)
    *settings, position = SAMPLER_INPUTS
    return {name: records[name] for name in settings} | {position: [s.end for s in batch]}


class Resampler:
    def __init__(self, device: Device, logits: ort.OrtValue, logits_type: ir.DataType) -> None:
        self._device = device
        self._logits = logits
        self._select = device.open_graph(_SELECT.format(type=logits_type.name.lower()))
        self._resample = device.open_graph(_RESAMPLE)

    def run(self, batch: list[Sequence], rows: list[int]) -> tuple[list[int], list[float]]:
        """The token and log-probability of each sequence, whose logits are in that row."""
        selection = self._select.io_binding()
        selection.bind_ortvalue_input("logits", self._logits)
        selection.bind_cpu_input("rows", np.array(rows, np.int32))
        selection.bind_output("selected", *self._device)
        self._select.run_with_iobinding(selection)
        (raw,) = selection.get_outputs()

        feed: dict[str, Any] = {
            name.removeprefix("ortops."): np.array(values, SAMPLER_INPUTS[name])
            for name, values in sampler_inputs(batch).items()
        }
        feed |= {"raw": raw, "edited": raw, **_penalty_inputs(batch)}
        if any(sequence.logits_hook for sequence in batch):
            feed["edited"] = raw.numpy().copy()
            for sequence, logits in zip(batch, feed["edited"]):
                _apply_hook(sequence, logits)
        tokens, logprobs = self._resample.run(None, feed)
        return tokens.tolist(), logprobs[:, 0].tolist()


def _apply_hook(sequence: Sequence, logits: NDArray[np.float32]) -> None:
    try:
        if sequence.logits_hook and (edited := sequence.logits_hook(sequence, logits)) is not None:
            logits[:] = np.reshape(edited, logits.shape)
    except Exception as error:
        sequence.fail(f"its logits hook raised {type(error).__name__}: {one_line(error)}")


def _penalty_inputs(batch: list[Sequence]) -> dict[str, NDArray[Any]]:
    generated = [s.token_ids[s.prompt_length :] for s in batch]
    presence = [s.sampling.presence_penalty * bool(new) for s, new in zip(batch, generated)]
    return {
        "seen": _padded([s.token_ids for s in batch]),
        "repetition": np.array([[s.sampling.repetition_penalty] for s in batch], np.float32),
        "generated": _padded([new or array("i", [0]) for new in generated]),
        "presence": np.array(presence, np.float32)[:, None],
    }


def _padded(rows: list["array[int]"]) -> NDArray[np.int32]:
    """Short rows repeat their last token."""
    padded = np.empty((len(rows), max(map(len, rows))), np.int32)
    for target, row in zip(padded, rows):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return padded
