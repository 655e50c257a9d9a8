"""On Hopper a kernel starts while the one before is running. It must not read too soon."""

import re
from pathlib import Path

import numpy as np
import pytest
from devices import open_session

from operators.builders import build
from operators.cases import Case, decodes
from operators.checks import assert_same_bits
from operators.nodes import Binding, make_model, value_info

LINKS = 4
FED = ("query", "key", "value")
PROMPT = ((700, 300),)
GATHERED = {"mrope": "interleaved", "norm": "qk"}
CASES = {
    "prompt": Case("dense", PROMPT, dim=128),
    "prompt-ids": Case("dense", PROMPT, dim=128, **GATHERED),
    "prompt-d64-ids": Case("paged", PROMPT, **GATHERED),
    "prompt-d256-ids": Case("paged", PROMPT, dim=256, **GATHERED),
    "prompt-runs-ids": Case("dense", ((0, 2000),), heads=(16, 16), dim=128, window=40, **GATHERED),
    "prompt-many-ids": Case("dense", ((0, 4200),), **GATHERED),
    "prompt-d128-many-ids": Case("dense", ((0, 4200),), dim=128, **GATHERED),
    "prompt-d256": Case("paged", PROMPT, dim=256),
    "prompt-int8": Case("dense", PROMPT, cache="int8"),
    "prompt-groups": Case("paged", PROMPT, cache="uint4"),
    "mixed": Case("paged", ((900, 1), (10, 150), (300, 4)), dim=128, position_ids=True),
    "decode": Case("dense", decodes(2500, 700), dim=128, **GATHERED),
    "decode-slots": Case("paged", decodes(2500, 700), slot_mapping="natural"),
    "generic": Case("paged", ((900, 1), (10, 40)), "fp32"),
}


def chained(node, bindings, device):
    """One graph on the bindings' buffers, in which each node attends to the previous output."""
    nodes, inputs, outputs = [], {}, {}
    for i, binding in enumerate(bindings):
        fed = dict.fromkeys(FED, f"output.{i - 1}") if i else {}
        proto = node.proto()
        proto.input[:] = [name and fed.get(name, f"{name}.{i}") for name in proto.input]
        proto.output[:] = [name and f"{name}.{i}" for name in proto.output]
        nodes.append(proto)
        inputs |= {f"{name}.{i}": x for name, x in binding.inputs.items() if name not in fed}
        outputs |= {f"{name}.{i}": x for name, x in binding.outputs.items()}

    def infos(buffers):
        return [value_info(name, x.dtype, len(x.shape)) for name, x in buffers.items()]

    model = make_model(nodes, infos(inputs), infos(outputs))
    session = open_session(model, device, enable_cuda_graph=1)
    io = session.io_binding()
    for buffers, binder in ((inputs, io.bind_input), (outputs, io.bind_output)):
        for name, buffer in buffers.items():
            buffer.bind(binder, name)
    return lambda: session.run_with_iobinding(io)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_chain_of_nodes_equals_the_nodes_one_by_one(case, device):
    kv_heads = case.heads[1]
    node = build(case.but(heads=(kv_heads, kv_heads), rotary=64))
    session, bindings, expected = node.session(device), [], []
    for i in range(LINKS):
        changes = dict.fromkeys(FED, expected[-1]["output"]) if i else {}
        if "position_ids" in node.inputs:  # other angles, in the same scratch memory
            changes["position_ids"] = node.inputs["position_ids"] // (i + 1)
        bindings.append(Binding(node.with_inputs(**changes), session, device))
        expected.append(bindings[-1].run())

    run = chained(node, bindings, device)
    for _ in range(4):
        for binding, results in zip(bindings, expected):
            binding.outputs["output"].write(np.full_like(results["output"], np.nan))
        run()
        for i, binding in enumerate(bindings):
            assert_same_bits(binding.read(), expected[i], f"node {i} of {case}")


def test_no_kernel_has_loads_that_the_compiler_may_move_ahead_of_its_wait():
    csrc = Path(__file__).parents[2] / "csrc"
    sources = [*csrc.glob("cuda/**/*.cu*"), *csrc.glob("attention/*.h")]
    assert sources
    for source in sources:
        code = re.sub(r"//.*", "", source.read_text())
        assert not re.search(r"__ldg|__restrict|ld\.global\.nc", code), source
