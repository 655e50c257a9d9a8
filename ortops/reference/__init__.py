"""Every operator of the `ortops` domain in float64 NumPy: what the kernels are tested against.

Each function takes a node's inputs and attributes by their ONNX names and returns all of its
outputs by name. Inputs are never modified and are assumed to be valid. Caches come back in their
storage type, everything else in float64.

With `precision=np.float16` (or float32, or bfloat16) every intermediate tensor is rounded to that
type instead. That is the plain implementation whose error the tests hold the kernels to.
"""

from ortops.reference._dense import group_query_attention
from ortops.reference._paged import paged_attention, paged_attention_grad
from ortops.reference._ragged import merge_attention, ragged_attention
from ortops.reference._sampling import sample_tokens

__all__ = [
    "group_query_attention",
    "merge_attention",
    "paged_attention",
    "paged_attention_grad",
    "ragged_attention",
    "sample_tokens",
]
