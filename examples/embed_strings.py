"""From a string to its embedding in one graph: a tokenizer, a fused MiniLM, and mean pooling.

It needs the extra `extensions`, and downloads the model from Hugging Face.
"""

import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import onnxruntime_extensions
from huggingface_hub import hf_hub_download

import ortops

MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENIZE = """
tokenize (string[1] text) => (int64[1, n] ids, int64[1, n] types, int64[1, n] mask) {
    id_row, type_row, mask_row, offsets = ai.onnx.contrib.BertTokenizer <max_length = 512> (text)
    ids = Unsqueeze <axes = [0]> (id_row)
    types = Unsqueeze <axes = [0]> (type_row)
    mask = Unsqueeze <axes = [0]> (mask_row)
}"""
POOL = """
pool (float[1, n, 384] hidden) => (float[1, 384] embedding) {
    mean = ReduceMean <axes = [1], keepdims = 0> (hidden)
    embedding = LpNormalization (mean)
}"""

with tempfile.TemporaryDirectory() as folder:
    report = ortops.fuse(hf_hub_download(MODEL, "onnx/model.onnx"), folder, strict=True)
    model = onnx.load(report.destination)

tokenize, pool = map(onnx.parser.parse_graph, (TOKENIZE, POOL))
vocabulary = Path(hf_hub_download(MODEL, "vocab.txt")).read_bytes()
tokenize.node[0].attribute.extend(
    onnx.helper.make_attribute(*pair) for pair in (("vocab_file", vocabulary), ("strip_accents", 1))
)
links = [("ids", "input_ids"), ("types", "token_type_ids"), ("mask", "attention_mask")]
graph = onnx.compose.merge_graphs(tokenize, model.graph, links)
model.graph.CopyFrom(onnx.compose.merge_graphs(graph, pool, [("last_hidden_state", "hidden")]))
model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))

options = ort.SessionOptions()
options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
ortops.register(options)
session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

question = "How do I bake bread?"
answers = ["Knead the dough, let it rise, and put it in the oven.", "The train leaves at noon."]
asked, *offered = (session.run(None, {"text": [text]})[0][0] for text in (question, *answers))
for answer, embedding in zip(answers, offered):
    print(f"{asked @ embedding:5.2f}  {answer}")
