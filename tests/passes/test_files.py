"""Files as users have them, the report, and the other targets."""

import json
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from devices import open_session
from onnx_ir.passes.common import RemoveUnusedNodesPass

import ortops
from ortops import OrtopsError
from passes import variants
from passes.decoder import Decoder
from passes.running import (
    assert_close,
    attention_nodes,
    fuse_and_compare,
    grow,
    operators,
    pasts_of,
    text,
)


@pytest.fixture
def source(tmp_path):
    return Decoder(layers=1).save(tmp_path / "model.onnx")


@pytest.fixture
def external(tmp_path):
    (tmp_path / "export").mkdir()
    path = tmp_path / "export" / "model.onnx"
    return Decoder(layers=1).save(path, external_data="weights.bin", size_threshold_bytes=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_logits(source, fused):
    want, got = (grow(open_session(path, "cpu"), text()) for path in (source, fused))
    assert_close(got, want, text()[1])


def test_the_report_as_table_and_json(tmp_path):
    report = ortops.fuse(
        variants.ProbabilitiesRead().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx"
    )
    header, first, second, *_, summary = str(report).splitlines()
    assert header.index("Result") == first.index("fused") == second.index("left")
    assert "rotary" in first and "reads its probabilities" in second
    assert summary.startswith("1 of 2 attention blocks")
    document = json.loads(report.to_json())
    assert (document["fused"], document["left"], document["in_place"]) == (1, 1, False)
    assert document["blocks"][1]["reason"] == report.blocks[1].reason


def test_fusing_nothing_is_said_and_changes_nothing(tmp_path):
    class NoAttention(Decoder):
        def attention(self, x, layer, pasts):
            return self.op("Softmax", x)

    source = NoAttention(cache=False).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx")
    assert report.summary.startswith("Nothing was fused") and not report.blocks
    before, after = (onnx.load(path).graph for path in (source, report.destination))
    assert (before.node, before.initializer) == (after.node, after.initializer)
    with pytest.raises(OrtopsError, match="no attention block"):
        ortops.fuse(source, tmp_path / "strict.onnx", strict=True)


@pytest.mark.parametrize("kind", [Decoder, variants.ProbabilitiesRead])
def test_fusing_twice_changes_nothing(tmp_path, kind):
    once = ortops.fuse(kind().save(tmp_path / "m.onnx"), tmp_path / "once.onnx")
    twice = ortops.fuse(once.destination, tmp_path / "twice.onnx")
    assert twice.destination.read_bytes() == once.destination.read_bytes()
    assert (twice.fused, twice.left, twice.in_place) == (once.fused, once.left, once.in_place)


def test_folders_odd_names_and_external_data(external, tmp_path):
    folder = external.parent.rename(tmp_path / "模型 für später")
    before, seen = contents(folder), []
    report = ortops.fuse(str(folder), tmp_path / "né w" / "out", progress=lambda *a: seen.append(a))
    assert contents(folder) == before
    assert sorted(os.listdir(report.destination.parent)) == ["model.onnx", "model.onnx.data"]
    assert ("fusing", 1, 1) in seen and seen[-1][0] == "writing" and seen[-1][1] == seen[-1][2]
    assert_same_logits(Decoder(layers=1).save(tmp_path / "inline.onnx"), report.destination)


@pytest.mark.parametrize(
    ("destination", "written"),
    [
        ("Qwen2.5-fused", "Qwen2.5-fused/model.onnx"),
        ("llama.int4", "llama.int4/model.onnx"),
        ("an.existing", "an.existing/model.onnx"),
        ("Qwen2.5.ONNX", "Qwen2.5.ONNX"),
    ],
)
def test_a_dot_does_not_make_a_folder_a_file(source, tmp_path, destination, written):
    (tmp_path / "an.existing").mkdir()
    assert ortops.fuse(source, tmp_path / destination).destination == tmp_path / written
    assert operators(tmp_path / written)["GroupQueryAttention"] == 1


def test_the_symlinks_of_a_hugging_face_cache(external, source, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for index, file in enumerate(list(external.parent.iterdir())):
        file.rename(blobs / str(index))
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    assert_same_logits(source, ortops.fuse(snapshot, tmp_path / "fused.onnx").destination)


@pytest.mark.parametrize("inside", [True, False])
def test_external_data_may_be_a_link_within_the_folder_only(external, source, tmp_path, inside):
    link, store = external.with_name("weights.bin"), (external.parent if inside else tmp_path) / "x"
    link.symlink_to(link.rename(store))
    if inside:
        assert_same_logits(source, ortops.fuse(external, tmp_path / "fused.onnx").destination)
    else:
        with pytest.raises(ortops.OrtopsError, match="outside the model's folder"):
            ortops.fuse(external, tmp_path / "fused.onnx")


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("model.onnx", lambda data: b"", "empty"),
        ("model.onnx", lambda data: LFS, "Git LFS pointer"),
        ("model.onnx", lambda data: b'{"model_type": "llama"}', "not an ONNX model"),
        ("model.onnx", lambda data: data.replace(b"weights.bin", b"../ghts.bin"), "outside"),
        ("model.onnx", None, "no such file"),
        ("weights.bin", lambda data: data[:-1], "external data is truncated"),
        ("weights.bin", lambda data: LFS, "Git LFS pointer"),
        ("weights.bin", None, "weights.bin is missing"),
    ],
)
def test_a_bad_file_gets_one_line(external, tmp_path, name, damage, cause):
    file = external.with_name(name)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(OrtopsError, match=cause) as raised:
        ortops.fuse(external, tmp_path / "fused.onnx")
    assert "\n" not in str(raised.value) and os.listdir(tmp_path) == ["export"]


def test_a_folder_must_name_one_model(source, tmp_path):
    source.rename(tmp_path / "a.onnx")
    Decoder(layers=1).save(tmp_path / "b.onnx")
    with pytest.raises(OrtopsError, match=r"several models \(a.onnx, b.onnx\)"):
        ortops.fuse(tmp_path, tmp_path / "out")


def test_the_source_is_never_overwritten(tmp_path):
    source = Decoder(layers=1).save(tmp_path / "model.onnx", external_data="other.onnx.data")
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    for destination in (source, tmp_path, tmp_path / "link.onnx", tmp_path / "other.onnx"):
        with pytest.raises(OrtopsError, match="part of the source"):
            ortops.fuse(source, destination)
    assert contents(tmp_path) == before


def test_an_interrupted_write_leaves_the_old_output(external, tmp_path):
    def interrupt(stage, done, total):
        if stage == "writing":
            raise KeyboardInterrupt

    ortops.fuse(external, tmp_path / "fused.onnx")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        ortops.fuse(external, tmp_path / "fused.onnx", progress=interrupt)
    assert contents(tmp_path) == before and len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "webgpu"}, "target is 'webgpu'"),
        ({"paged": True, "block_size": 0}, "block_size is 0"),
        ({"paged": True, "kv_cache": "int7"}, "must be one of uint2"),
        ({"paged": True, "target": "com.microsoft"}, "needs the target 'ortops'"),
        ({"kv_cache": "uint4"}, "paged model only"),
    ],
)
def test_a_bad_option_is_named(source, tmp_path, options, cause):
    with pytest.raises(OrtopsError, match=cause):
        ortops.fuse(source, tmp_path / "fused.onnx", **options)


def test_other_input_names_and_unnamed_axes(tmp_path):
    model = Decoder().build()
    for index, value in enumerate(model.graph.inputs):
        value.name = f"x{index}"
        value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    ir.save(model, source := tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    assert report.in_place and {"padding", "rotary"} <= set(report.blocks[1].absorbed)
    ids, mask, positions = text()
    past = np.random.default_rng(0).standard_normal((4, 3, 2, 9, 16), np.float32)
    feed = {f"x{i}": x for i, x in enumerate([ids[:, 9:], mask, positions[:, 9:], *past])}
    want, got = (open_session(p, "cpu").run(None, feed)[0] for p in (source, report.destination))
    assert_close(got, want, mask[:, 9:])


def test_a_static_batch(tmp_path):
    model = Decoder().build()
    for value in model.graph.inputs:
        value.shape = ir.Shape([3, *value.shape[1:]])
    ir.save(model, source := tmp_path / "m.onnx")
    assert fuse_and_compare(source, strict=True).in_place


def test_attention_in_a_local_function(tmp_path):
    class WithFunction(Decoder):
        def probabilities(self, scores):
            return self.op("Normalize", scores, domain="local")

    model = WithFunction().build()
    softmax = ir.node("Softmax", [ir.Value(name="x")], {"axis": -1})
    body = ir.Graph(softmax.inputs, softmax.outputs, nodes=[softmax], opset_imports={"": 18})
    function = ir.Function("local", "Normalize", graph=body, attributes=[])
    model.functions[function.identifier()], model.opset_imports["local"] = function, 1
    ir.save(model, source := tmp_path / "m.onnx")
    assert fuse_and_compare(source).fused == 2


def test_attention_in_the_branches_of_an_if(tmp_path):
    def branch(name, decoder):
        graph = ir.to_proto(decoder.build()).graph
        graph = onnx.compose.add_prefix_graph(graph, name, rename_inputs=False)
        del graph.input[:]
        return graph

    model = ir.to_proto(Decoder().build())
    branches = {
        "then_branch": branch("a", Decoder(windows=(4,))),
        "else_branch": branch("b", Decoder()),
    }
    outputs = [output.name for output in model.graph.output]
    choice = onnx.helper.make_node("If", ["windowed"], outputs, **branches)
    flag = onnx.helper.make_tensor_value_info("windowed", onnx.TensorProto.BOOL, [1])
    graph = onnx.helper.make_graph([choice], "g", [*model.graph.input, flag], model.graph.output)
    model.graph.CopyFrom(graph)
    onnx.save(model, source := tmp_path / "m.onnx")

    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    assert report.fused == 4 and sum("window 4" in b.absorbed for b in report.blocks) == 1
    assert not report.in_place and ["inside a branch" in note for note in report.notes] == [True]
    assert ortops.fuse(report.destination, tmp_path / "twice.onnx").notes == report.notes
    sessions = [open_session(path, "cpu") for path in (source, report.destination)]
    ids, mask, positions = text()
    past = np.random.default_rng(0).standard_normal((3, 2, 9, 16), np.float32)
    feed = {given.name: past for given in pasts_of(sessions[0])}
    feed.update(input_ids=ids[:, 9:], attention_mask=mask, position_ids=positions[:, 9:])
    for windowed in (True, False):
        want, got = (s.run(None, {**feed, "windowed": np.array([windowed])})[0] for s in sessions)
        assert_close(got, want, mask[:, 9:])


def test_an_unknown_operator_passes_if_its_shape_is_declared(tmp_path):
    class Custom(Decoder):
        declared = None

        def feed_forward(self, x):
            result = self.op("Mystery", x, domain="com.microsoft")
            result.dtype, result.shape = self.dtype, self.declared
            return result

    decoder = Custom()
    report = ortops.fuse(decoder.save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert report.fused == 2
    decoder.declared = ir.Shape(["batch", "new", decoder.hidden])
    assert ortops.fuse(decoder.save(tmp_path / "m.onnx"), tmp_path / "fused.onnx").fused == 2


@pytest.mark.parametrize(
    "decoder",
    [variants.HeadNorm(windows=(4,)), variants.Alibi(), Decoder(cache=False, causal=False)],
    ids=["norm and window", "alibi", "encoder"],
)
def test_stock_nodes_run_without_the_library(tmp_path, decoder):
    report = fuse_and_compare(
        decoder.save(tmp_path / "m.onnx"), target="com.microsoft", strict=True
    )
    assert {node.domain for node in attention_nodes(report.destination)} == {"com.microsoft"}
    assert "the stock CUDA kernel has no fp32" in report.blocks[0].notes


def test_what_the_stock_operator_cannot_express_is_left(tmp_path):
    source = Decoder(head_size=12).save(tmp_path / "m.onnx")
    report = fuse_and_compare(source, target="com.microsoft")
    assert report.fused == 0 and "divisible by 8" in report.blocks[0].reason
    assert operators(report.destination) == operators(source)


def test_stock_nodes_move_to_our_domain(source, tmp_path):
    stock = ortops.fuse(source, tmp_path / "stock.onnx", target="com.microsoft").destination
    report = fuse_and_compare(stock, strict=True)
    assert [node.domain for node in attention_nodes(report.destination)] == ["ortops"]
    assert report.blocks[0].notes == ("moved from com.microsoft",) and report.in_place


def test_a_stock_node_with_an_attribute_that_we_lack_is_refused(tmp_path):
    model = variants.Builder().build()
    node = next(node for node in model.graph if node.op_type == "GroupQueryAttention")
    node.attributes.add(ir.AttrInt64("novelty", 1))
    ir.save(model, tmp_path / "newer.onnx")
    with pytest.raises(OrtopsError, match="attribute 'novelty'"):
        ortops.fuse(tmp_path / "newer.onnx", tmp_path / "fused.onnx")


@pytest.mark.parametrize("reads_past", [False, True])
def test_moved_nodes_work_in_place_unless_the_past_gives_a_length(tmp_path, reads_past):
    class Lengths(variants.Builder):
        def build(self):
            model = super().build()
            RemoveUnusedNodesPass()(model)
            return model

        def total_length(self):
            return self.total if reads_past else super().total_length()

    report = ortops.fuse(Lengths().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert report.in_place != reads_past == ("by Shape" in "".join(report.notes))


@pytest.mark.parametrize("what", ["cache", "attention mask"])
def test_a_branch_that_reads_a_length_keeps_the_cache_growing(tmp_path, what):
    class Branching(Decoder):
        def feed_forward(self, x):
            def size():
                node = ir.node("Size", [self.presents[0] if what == "cache" else self.mask])
                node.outputs[0].name = f"size_{id(node)}"
                node.outputs[0].dtype = ir.DataType.INT64
                return ir.Graph([], node.outputs, nodes=[node], name="size")

            condition = self.op("Greater", self.new, 1)
            count = self.op("If", condition, then_branch=size(), else_branch=size())
            return self.op("Div", x, self.cast(count, self.dtype))

    report = fuse_and_compare(Branching(layers=1).save(tmp_path / "m.onnx"), strict=True)
    assert not report.in_place and f"its {what} is used inside a branch" in report.notes[0]


class Folded(Decoder):
    """Pasts of (batch * heads, tokens, channels), as in early exports of Bloom."""

    def input(self, name, dtype, *shape):
        return super().input(name, dtype, *(("rows", *shape[2:]) if len(shape) == 4 else shape))

    def append(self, past, new):
        rows = self.op("Reshape", new, self.vector(-1, self.new, self.head_size))
        shape = self.vector(self.batch, self.kv_heads, -1, self.head_size)
        return self.op("Reshape", self.op("Concat", past, rows, axis=1), shape)


class Undeclared(Decoder):
    def input(self, name, dtype, *shape):
        return super().input(name, dtype, *[None] * len(shape))


class Picked(Decoder):
    """Pasts that are picked out of a stack, as in early exports of GPT-2."""

    def input(self, name, dtype, *shape):
        return super().input(name, dtype, *((2, *shape) if len(shape) == 4 else shape))

    def append(self, past, new):
        return super().append(self.op("Gather", past, 1), new)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(Folded, (6, 9, 16)), (Undeclared, (3, 2, 9, 16)), (Picked, (2, 3, 2, 9, 16))],
)
def test_other_forms_of_the_past(tmp_path, kind, shape):
    source = kind().save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    assert {"head repeat", "causal mask", "padding"} <= set(report.blocks[1].absorbed)
    assert report.in_place == (kind is Undeclared)
    sessions = [open_session(path, "cpu") for path in (source, report.destination)]
    ids, mask, positions = text()
    random = np.random.default_rng(0)
    feed = {past.name: random.standard_normal(shape, np.float32) for past in pasts_of(sessions[0])}
    feed.update(input_ids=ids[:, 9:], attention_mask=mask, position_ids=positions[:, 9:])
    want, got = (session.run(None, feed) for session in sessions)
    assert_close(got[0], want[0], mask[:, 9:])
    assert_close(np.array(got[1:3]), np.array(want[1:3]))
