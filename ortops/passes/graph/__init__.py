"""Data flow, new nodes and model files, on onnx-ir."""
