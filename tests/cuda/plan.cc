// The planner behind a C interface, for test_plan.py. It plans for tensors that do not exist.

#include "cuda/plan.h"

using namespace ortops;
using namespace ortops::cuda;

// As in planning.py.
struct Description {
  int layout, batch, tokens, queries, keys, block_size, has_query_counts;
  int heads, kv_heads, head_size, value_size, latent, rope_cache, rotary_pairs, window;
  int format, key_format, value_format, key_group, value_group;
  int appends, batch_invariant, fp8_compute, backward;
};

struct Launch {
  int kernel, smem_bytes, warps, blocks_per_sm;
};

namespace {

alignas(16) int32_t memory[4];

Cache make_cache(const Description& d, int format, int width, int group) {
  Cache cache;
  cache.data = reinterpret_cast<uint8_t*>(memory);
  cache.format = Format(format);
  cache.width = width;
  cache.head_stride = bytes_of(cache.format, width);
  cache.slot_stride = cache.head_stride * d.kv_heads;
  cache.scaling = group                ? Scaling::kPerGroup
                  : format == d.format ? Scaling::kNone
                                       : Scaling::kPerTensor;
  if (group) cache.group_size = Divisor(group), cache.groups = ceil_div(width, group);
  return cache;
}

Problem make_problem(const Description& d) {
  Problem p;
  p.format = p.query_format = p.output_format = Format(d.format);
  p.heads = d.heads;
  p.kv_heads = d.kv_heads;
  p.head_size = d.head_size;
  p.value_size = d.value_size;
  p.lengths = {Layout(d.layout), d.batch, d.tokens};
  if (d.has_query_counts) p.lengths.queries = memory;
  p.max_queries = d.queries;
  p.max_keys = p.paging.slots = d.keys;
  p.paging.block_size = Divisor(d.block_size);
  if (d.window > 0) p.mask.left = d.window;
  p.query = {memory, d.heads * d.head_size, d.head_size};
  if (d.appends) p.new_key = p.query;
  if (d.rotary_pairs) p.rotary = {memory, memory, d.keys, d.rotary_pairs};
  p.latent = d.latent;
  p.key = make_cache(d, d.key_format, d.rope_cache ? d.value_size : d.head_size, d.key_group);
  if (d.rope_cache) p.key_tail = make_cache(d, d.format, d.head_size - d.value_size, 0);
  p.value = d.latent ? p.key : make_cache(d, d.value_format, d.value_size, d.value_group);
  p.value.width = d.value_size;
  p.batch_invariant = d.batch_invariant;
  p.fp8_compute = d.fp8_compute;
  return p;
}

Launch launch_of(const PrefillPlan& plan) { return {int(plan.kernel), plan.smem_bytes, 1, 1}; }

}  // namespace

// The launches are for prefill, for shared prefixes and for decode. Returns who appends.
extern "C" int plan(const Description& d, const Device& device, Launch* launches) {
  if (d.backward) {
    launches[0] = launch_of(make_backward_plan({make_problem(d)}, device));
    return 0;
  }
  const Plan plan = make_plan(make_problem(d), device);
  const DecodePlan& decode = plan.decode;
  launches[0] = launch_of(plan.prefill);
  launches[1] = launch_of(plan.shared_prefixes);
  launches[2] = {int(decode.kernel), decode.smem_bytes, decode.warps, decode.blocks_per_sm};
  return int(plan.append);
}
