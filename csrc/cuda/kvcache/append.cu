// The launch before a prefill kernel, or before a decode kernel that does not append. Its first
// block lists the work tiles, the next ones fill the outputs that no sequence owns, and the rest
// take K and V to the cache in 16-byte accesses.

#include "cuda/kvcache/append.cuh"
#include "cuda/prefill/specialize.cuh"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 128;
// So much of K and of V may start on its way to L2 while the previous kernel ends.
constexpr int kEarlyChannels = 2 << 20;
constexpr int kLineChannels = 64;

// A thread has one part of one head. The heads are counted through the step's tokens.
template <class T, Format kFormat>
ORTOPS_DEVICE void append_part(const Params& p, unsigned block, int lanes_log2) {
  const unsigned rank = block * (kThreads >> lanes_log2) + (threadIdx.x >> lanes_log2);
  const int token = rank / p.kv_heads, head = rank % p.kv_heads;
  const int lanes = 1 << lanes_log2, part = threadIdx.x & (lanes - 1);
  const bool real = token < p.lengths.tokens;

  // Unlike a load, a prefetch may come before the wait for the kernel that writes K and V.
  const auto prefetch = [&](const Tokens& array, int width) {
    const Half* first = static_cast<const Half*>(array.data) + array.index(token, head);
    if (array.data && part * kLineChannels < width)
      ptx::prefetch_line(first + part * kLineChannels);
  };
  if (real && int64_t{rank} * p.head_size < kEarlyChannels) {
    prefetch(p.new_key, p.head_size);
    prefetch(p.new_value, p.value_size);
  }
  ptx::begin_kernel();

  NewPart<T, kFormat> own(p, token, head, {p.rotary, part, lanes}, real);
  const Sequence s = real ? owner_of(p, token) : Sequence{};
  const int query = token - s.first_token;
  const bool owned = owns(s, token);
  const TableRows table_rows(p, source_of(s, query), owned);
  const int slot = owned ? write_slot(p, s, query) : kNoSlot;
  own.transform(table_rows);
  own.write(slot);
}

// The registers let an SM hold seven blocks.
template <class T, Format kFormat, unsigned kTraits>
__global__ void __maxnreg__(72)
    append_kernel(const __grid_constant__ Params params, const __grid_constant__ WorkList work,
                  int filling_blocks, int lanes_log2) {
  const Params& p = specialized<kTraits>(params);
  if (blockIdx.x > filling_blocks)
    return append_part<T, kFormat>(p, blockIdx.x - 1 - filling_blocks, lanes_log2);
  ptx::begin_kernel();
  if (blockIdx.x > 0) {
    fill_unowned_outputs(p, thread_in_grid() - kThreads, filling_blocks * kThreads);
  } else if (work.tiles) {
    list_work_tiles<kThreads>(p, work);
  }
}

Cache scratch_cache(const Params& p, Format format, int width, int slots, const Context& on) {
  Cache cache;
  cache.format = format;
  cache.width = width;
  cache.heads = p.kv_heads;
  cache.head_stride = bytes_of(format, width);
  cache.slot_stride = cache.head_stride * p.kv_heads;
  cache.data = on.scratch<uint8_t>(cache.slot_stride * slots);
  return cache;
}

}  // namespace

WorkList make_work_list(const Params& p, const PrefillPlan& plan, const Context& on) {
  WorkList work;
  if (!plan) return work;
  work.routing.threshold = plan.threshold;
  work.tile_rows = plan.rows;
  work.max_tiles = plan.most_tiles(p);
  work.tiles = on.scratch<WorkTile>(work.max_tiles);
  work.counters = on.scratch<WorkList::Counters>(1);
  work.heads_per_pass = plan.heads_per_pass;
  work.key = p.key;
  work.value = p.value;
  if (!plan.scratch_slots) return work;

  const bool fp8 = plan.kernel == PrefillKernel::kSm90Fp8;
  const Format format = fp8 ? Format::kFloat8E4M3 : p.format;
  work.routing.scratch_at = on.scratch<int32_t>(p.lengths.batch);
  work.scratch_slots = plan.scratch_slots;
  work.scratch_alignment = fp8 ? plan.keys : 1;
  work.key = scratch_cache(p, format, p.head_size, plan.scratch_slots, on);
  work.value = scratch_cache(p, format, p.value_size, plan.scratch_slots, on);
  return work;
}

void launch_append(const Params& p, bool append, const WorkList& work, const Context& on) {
  const int lanes = parts_of(widest(p)), lanes_log2 = __builtin_ctz(lanes);
  const int appending = append ? ceil_div(p.lengths.tokens * p.kv_heads, kThreads / lanes) : 0;
  const int filling = work.tiles ? ceil_div(p.lengths.tokens, kThreads) : 0;
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    const auto launch_build = [&](auto format, auto traits) {
      launch(append_kernel<T, format.value, traits.value>,
             {dim3(1 + filling + appending), kThreads}, on, p, work, filling, lanes_log2);
    };
    if (append && p.key.format != p.format) {
      with_constant<Format::kInt8, Format::kInt4, Format::kFloat8E4M3, Format::kUInt8>(
          is_unsigned(p.key.format) ? Format::kUInt8 : p.key.format,
          [&](auto format) { launch_build(format, Constant<0u>{}); });
    } else {
      with_traits<kCommonPositions | kDenseCache, kCommonPositions | kPagedCache>(
          p, [&](auto traits) { launch_build(Constant<kFormatOf<T>>{}, traits); });
    }
  });
}

}  // namespace ortops::cuda
