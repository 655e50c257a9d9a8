"""Export a Hugging Face language model to ONNX, with its cache as inputs and outputs."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from tqdm import tqdm

from ortops._errors import OrtopsError, require_packages
from ortops._export.checkpoint import locate
from ortops._model.folder import DEFAULT_GRAPH, ModelFolder
from ortops._model.staging import staged_model
from ortops._progress import stage

_WEIGHT_BITS = {"int4": 4, "int8": 8}


def export(
    source: str,
    destination: Path,
    dtype: str = "float32",
    *,
    weights: str | None = None,
    inputs_embeds: bool = False,
) -> Path:
    """Write model.onnx, its weights, the tokenizer and the configuration; return the model.

    Args:
        source: A checkpoint's folder, or a Hugging Face id.
        destination: The folder to write.
        dtype: A torch type's name, or "auto" for the checkpoint's own.
        weights: "int4" or "int8", to quantize the weight matrices.
        inputs_embeds: Take embeddings in place of token ids.
    """
    require_packages("export", "torch", "transformers", "onnxscript")
    checkpoint, path = ModelFolder(locate(source)), destination / DEFAULT_GRAPH
    with staged_model(path, checkpoint) as draft, _quiet_libraries():
        try:
            _write(checkpoint, draft, dtype, weights, inputs_embeds)
        except OrtopsError as error:
            raise OrtopsError(f"cannot export {source}: {error}") from error
    return path


def _write(
    checkpoint: ModelFolder, path: Path, dtype: str, weights: str | None, inputs_embeds: bool
) -> None:
    from ortops._export import check, load
    from ortops._export.decoder import Decoder
    from ortops._export.trace import trace

    decoder = Decoder(load.load_model(checkpoint.root, dtype), inputs_embeds)
    if not (checkpoint.root / "tokenizer.json").is_file():
        load.convert_tokenizer(checkpoint.root, path.parent)
    with stage("Tracing each kind of layer"):
        model = trace(decoder)
    _save(model, path)
    with stage("Checking the graph against transformers"):
        check.require_same_logits(decoder, path, checkpoint)
    if weights:
        with stage(f"Quantizing the weights to {weights}"):
            from ortops._export.quantize import quantize_weights

            quantize_weights(model, _WEIGHT_BITS[weights])
        _save(model, path)
        check.require_finite_logits(decoder, path)


def _save(model: ir.Model, path: Path) -> None:
    total = sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value)
    with tqdm(desc="Writing", total=total, unit="B", unit_scale=True, disable=None) as bar:
        data = f"{path.name}.data"
        ir.save(model, path, external_data=data, callback=lambda x, _: bar.update(x.nbytes))
        bar.update(total - bar.n)  # small tensors stay in the graph's file


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """torch and transformers warn at length about their own internals while they export."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
