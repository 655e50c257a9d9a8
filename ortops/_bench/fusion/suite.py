"""Time whole models as they were exported, on stock ONNX Runtime, and after `ortops.fuse`."""

import fnmatch
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ortops
from ortops._bench.fusion.catalog import MODELS, Model
from ortops._bench.isolation import Job
from ortops._bench.machine import Run
from ortops._bench.results import Row
from ortops._bench.suite import Suite, Task
from ortops._errors import OrtopsError

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
_TOLERANCES = {np.float32: 1e-3, np.float16: 0.03}
# Of float inputs. At 1, a change in their last bit moves T5's logits by more than the tolerance.
_DEVIATION = 0.25


class FusionSuite(Suite[Model]):
    def tasks(self) -> list[Task[Model]]:
        return [
            Task(model, Row(f"{model.name}-batch{batch}"), ("ort", "ours"))
            for model in MODELS
            if (batch := model.batch(self.machine.device))
            and (model.seeded or self._file(model, "ort").exists())
        ]

    def preparations(self, tasks: Sequence[Task[Model]]) -> list[list[Job]]:
        models = {task.subject.file: task.subject for task in tasks}.values()
        return [
            [
                functools.partial(self._write, x)
                for x in models
                if not self._file(x, "ours").exists()
            ]
        ]

    def measure(self, task: Task[Model]) -> Row:
        model, row = task.subject, task.blank_row()
        # The export runs even if it is not timed: its output is what the fused model must give.
        trials = {peer: self._run(model, peer) for peer in {"ort", *task.peers}}
        errors = [_relative_error(trials[peer][1], trials["ort"][1]) for peer in task.peers]
        times = self.machine.medians_us([trials[peer][0] for peer in task.peers])
        for cell in zip(task.peers, times, errors):
            row.record(*cell)
        return row

    def _file(self, model: Model, peer: str) -> Path:
        path = self.folder / model.file
        return path.with_suffix(".fused.onnx") if peer == "ours" else path

    def _write(self, model: Model) -> None:
        if not (export := self._file(model, "ort")).exists():
            from ortops._bench.fusion.seeded import export_seeded

            export_seeded(model.seeded, export, self.machine.device == "cuda", model.opset)
        ortops.fuse(export, self._file(model, "ours"), strict=True)

    def _run(self, model: Model, peer: str) -> tuple[Run, np.ndarray]:
        """A call that runs the model with its tensors on the device, and its first output."""
        device = self.machine.device
        session = self.machine.open(self._file(model, peer), ours=peer == "ours")
        binding = session.io_binding()
        batch = model.batch(device)
        inputs = {
            given.name: ort.OrtValue.ortvalue_from_numpy(_random_input(model, given, batch), device)
            for given in session.get_inputs()
        }
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, device)

        # On the CPU the binding only borrows the arrays, so the call keeps them alive.
        def run(_alive: object = inputs) -> None:
            session.run_with_iobinding(binding)

        run()
        return run, binding.copy_outputs_to_cpu()[0].copy()


def _random_input(model: Model, given: ort.NodeArg, batch: int) -> np.ndarray:
    """The same for both peers. No token is padding, which only ours could skip."""
    name, dtype, random = given.name, _TYPES[given.type], np.random.default_rng(0)
    if name == "cache_position":
        cached, (new,) = model.shapes["past_key_values.*.decoder.*"][1], model.shapes["input_ids"]
        return np.arange(cached, cached + new)
    shapes = [shape for pattern, shape in model.shapes.items() if fnmatch.fnmatch(name, pattern)]
    if not shapes:
        raise OrtopsError(f"{model.file} has an unexpected input, '{name}'")
    shape = (batch, *shapes[0])
    if dtype != np.int64:
        return (_DEVIATION * random.standard_normal(shape, np.float32)).astype(dtype)
    return (
        random.integers(3, 1000, shape)
        if name == "input_ids"
        else np.full(shape, name.endswith("mask"), dtype)
    )


def _relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    exact = expected.astype(np.float32)
    error = float(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    if not error <= (tolerance := _TOLERANCES[expected.dtype.type]):
        raise OrtopsError(f"wrong output: a relative error of {error:.3g}, above {tolerance}")
    return error
