"""From a Hugging Face checkpoint to an ONNX model with a KV cache."""
