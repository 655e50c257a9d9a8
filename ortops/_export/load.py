"""Loads a checkpoint with transformers, and refuses what is no causal language model."""

import sys
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import AutoQuantizationConfig

from ortops._errors import OrtopsError, one_line
from ortops._progress import stage

_OTHER_HEADS = ("Classification", "QuestionAnswering", "MaskedLM")


def load_model(folder: Path, dtype: str) -> Any:
    """The model in `dtype`, where "auto" is the type that the checkpoint is stored in."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto, unpacking = _model_class(config), _dequantization(config)
        with stage("Loading the checkpoint"):
            model, loading = auto.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",  # the model's definition: sdpa drops Gemma 2's softcap
                experts_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
                **unpacking,
            )
    except OrtopsError:
        raise
    except Exception as error:
        raise OrtopsError(f"transformers cannot load it: {one_line(error, 240)}") from error
    if missing := sorted(loading["missing_keys"]):  # transformers fills these in at random
        raise OrtopsError(f"it is not a whole causal language model: it lacks {missing[0]}")
    if {module.is_causal for module in model.modules() if hasattr(module, "is_causal")} == {False}:
        raise OrtopsError("its attention is not causal: it is an encoder, or a prefix model")
    return model.eval().requires_grad_(False)


def _model_class(config: Any) -> Any:
    """A multimodal model that is given no image runs as its language model."""
    name = (config.architectures or [config.model_type])[0]
    if not (getattr(config, "is_encoder_decoder", False) or name.endswith(_OTHER_HEADS)):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
    raise OrtopsError(f"{name} is not a causal language model")


def _dequantization(config: Any) -> dict[str, Any]:
    """The arguments that load quantized weights as plain ones, which alone can be traced."""
    if not (stored := getattr(config, "quantization_config", None)):
        return {}
    settings = AutoQuantizationConfig.from_dict(stored)
    if not hasattr(settings, "dequantize"):
        raise OrtopsError(
            f"its weights are quantized with {stored.get('quant_method')}; "
            "export the original checkpoint, with --weights"
        )
    settings.dequantize = True
    return {"quantization_config": settings}


def convert_tokenizer(folder: Path, destination: Path) -> None:
    """Write a tokenizer.json for a checkpoint that has only an older form of its tokenizer."""
    if not any(any(folder.glob(name)) for name in ("vocab*", "*.model", "*.tiktoken")):
        return  # bare weights; transformers would make up an empty tokenizer
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise OrtopsError(f"transformers cannot load its tokenizer: {one_line(error)}") from error
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.save(str(destination / "tokenizer.json"))
