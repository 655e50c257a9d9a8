// Finds the prefixes that decoding sequences share, from `block_table` alone, as in cascade
// attention. A prefill kernel then reads each prefix once, with the queries of all its sequences in
// one tile. The decode kernel starts behind the prefix, and merges the two by their log-sum-exp.
//
// One block does the search, with a thread for each sequence:
//
// 1. Each sequence looks at its blocks at keys 256, 512, 1024 and so on, and counts who else has
//    the same block there. It picks the depth that saves it the most reading.
// 2. Those that picked the same depth and block are a group. A block in common does not prove that
//    the earlier ones are, so each member's table is compared with the group's first.
// 3. Each group's keys are split, so that there is about one work tile for each SM.

#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = kLargestSharingBatch;
constexpr int kDepths = 8;
constexpr int kMostSplits = 16;  // the decode kernel merges them one after another
// Sharing adds some microseconds of latency, which it must save again.
constexpr int64_t kLeastSavedBytes = 32 << 20;

struct Search {
  Routing routing;
  int block_keys;  // of the prefill kernel
  int sm_count;
  QuerySource* sources;
  PrefixStates::Part* parts;
};

// Among the sequences with the same label.
struct Census {
  int first;
  int total;  // of their weights
};

// The whole block calls it, and counts in a hash table. A negative label matches no other.
ORTOPS_DEVICE Census census(const Params& p, int label, int weight) {
  __shared__ int labels[2 * kThreads];
  __shared__ Census counts[2 * kThreads];
  const unsigned slots = 2 * p.lengths.batch;
  __syncthreads();
  for (int i = 2 * threadIdx.x; i < 2 * threadIdx.x + 2; ++i)
    labels[i] = -1, counts[i] = {kThreads, 0};
  __syncthreads();
  unsigned slot = __umulhi(label * 0x9e3779b1u, slots);
  if (label >= 0) {
    for (int held; (held = atomicCAS(&labels[slot], -1, label)) != -1 && held != label;)
      slot = slot + 1 < slots ? slot + 1 : 0;
    atomicMin(&counts[slot].first, threadIdx.x);
    atomicAdd(&counts[slot].total, weight);
  }
  __syncthreads();
  return label >= 0 ? counts[slot] : Census{int(threadIdx.x), weight};
}

// The weights of the earlier sequences with this label.
ORTOPS_DEVICE int weight_before(int label, int weight) {
  __shared__ int2 entries[kThreads];
  entries[threadIdx.x] = {label, weight};
  __syncthreads();
  int sum = 0;
#pragma unroll 8
  for (int b = 0; b < (label < 0 ? 0 : threadIdx.x); ++b)
    sum += entries[b].x == label ? entries[b].y : 0;
  return sum;
}

ORTOPS_DEVICE Scan scan(const Params& p, int64_t value) {
  __syncthreads();
  return block_scan(value, p.lengths.batch);
}

// The keys from 0 on that all of a sequence's queries see, and that this step does not write.
ORTOPS_DEVICE int sharable_keys(const Params& p, const Sequence& s, const Routing& routing) {
  if (s.queries == 0 || s.queries > kMostSharingQueries || routing.is_prefill(s)) return 0;
  return visible_keys(p, s, s.queries - 1).begin > 0 ? 0
                                                     : lesser(s.past, visible_keys(p, s, 0).end);
}

// The block of the last of so many keys of the thread's sequence.
ORTOPS_DEVICE int block_before(const Params& p, int keys) {
  const bool in_table = threadIdx.x < p.lengths.batch && keys <= p.lengths.total_limit;
  return in_table ? paged_entry_of(p, {int(threadIdx.x)}, keys - 1).block : -1;
}

// Step 1: a label for the thread's sequence, or -1.
ORTOPS_DEVICE int choose_group(const Params& p, int block, int sharable) {
  int label = -1, most_saved = 0;
#pragma unroll 1
  for (int depth = 0; depth < kDepths; ++depth) {
    const int keys = kShortestPrefix << depth, next = block_before(p, 2 * keys);
    const Census same = census(p, keys <= sharable ? block : -1, 1);
    const int saved = same.total > 1 ? keys - keys / same.total : 0;
    if (saved > most_saved) most_saved = saved, label = same.first * kDepths + depth;
    if (!__syncthreads_or(saved > 0)) break;
    block = next;
  }
  return label;
}

// Step 2: lowers keys[b] to what sequence b has in common with leaders[b]. A warp takes each.
ORTOPS_DEVICE void compare_tables(const Params& p, const int* leaders, int* keys) {
  constexpr int kInFlight = 18;
  const Paging& paging = p.paging;
  for (int b = threadIdx.x / 32; b < p.lengths.batch; b += kThreads / 32) {
    if (leaders[b] == b) continue;
    const int32_t* own = paging.block_table + int64_t{b} * paging.max_blocks;
    const int32_t* other = paging.block_table + int64_t{leaders[b]} * paging.max_blocks;
    const int blocks = ceil_div<int>(keys[b], paging.block_size);
    int common = blocks;
#pragma unroll 1
    for (int first = lane_index(); first - lane_index() < blocks; first += 32 * kInFlight) {
      int2 pairs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = min(first + 32 * i, blocks - 1);
        pairs[i] = {own[at], other[at]};
      }
      __syncwarp();  // or ptxas would compare each pair before it loads the next
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        common = min(common, pairs[i].x == pairs[i].y ? blocks : first + 32 * i);
    }
    common = __reduce_min_sync(kAllLanes, common);
    if (lane_index() == 0 && common < blocks) keys[b] = common * paging.block_size;
  }
}

__global__ void __launch_bounds__(kThreads)
    find_prefixes_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                         const Search search) {
  __shared__ int leaders[kThreads], keys[kThreads];
  const int b = threadIdx.x, batch = p.lengths.batch;
  // The next kernels read nothing of this one's before their own wait.
  ptx::let_next_kernel_start();
  const auto share_nothing = [&] {
    if (b < batch) search.parts[b] = {};
    if (b == 0) *work.counters = {};
  };

  // The first look comes ahead of the wait, and is afterwards only confirmed.
  Sequence s;
  int first_block = -1;
  bool has_pairs = false;
#pragma unroll 1
  for (bool waited = false;; waited = true) {
    int block = block_before(p, kShortestPrefix);
    if (b < batch) s = read_lengths(p, b);
    if (s.total < kShortestPrefix) block = -1;
    if (__syncthreads_or(block != first_block))
      has_pairs = __syncthreads_or(census(p, block, 1).total > 1);
    first_block = block;
    if (waited) break;
    ptx::wait_for_previous_kernel();
  }
  if (!has_pairs) return share_nothing();

  keys[b] = sharable_keys(p, s, search.routing);
  int label = choose_group(p, first_block, keys[b]);
  const int leader = leaders[b] = census(p, label, 1).first;
  __syncthreads();
  compare_tables(p, leaders, keys);
  __syncthreads();
  if (b >= round_up(batch, 32)) return;  // these warps only helped to compare

  if (leader != b && keys[b] < kShortestPrefix) label = -1;
  if (leader != b && label >= 0) atomicMin(&keys[leader], keys[b]);
  const Census tokens = census(p, label, s.queries);
  const bool shares = label >= 0 && tokens.total > s.queries, leads = shares && leader == b;
  const int prefix = shares ? keys[leader] : 0;
  const int64_t saved_keys = scan(p, leads ? 0 : prefix).total;
  if (saved_keys * p.kv_heads * (p.head_size + p.value_size) * 2 < kLeastSavedBytes)
    return share_nothing();

  // Step 3. Rounding the splits down keeps the work within the room that the host has made.
  const int tiles = tile_count(p, tokens.total, work.tile_rows);
  const int64_t all_keys = scan(p, leads ? int64_t{tiles} * p.kv_heads * prefix : 0).total;
  const int64_t share =
      greater<int64_t>(ceil_div<int64_t>(all_keys, search.sm_count), kShortestPrefix);
  const int wanted = lesser<int64_t>(greater<int64_t>(prefix / share, 1), kMostSplits);
  const int split_keys = round_up(ceil_div(greater(prefix, 1), wanted), search.block_keys);
  const int splits = ceil_div(prefix, split_keys);
  const Scan place = scan(p, leads ? int64_t{splits * tiles} << 32 | splits * tokens.total : 0);
  leaders[b] = uint32_t(place.before);
  const int earlier_tokens = weight_before(label, s.queries);

  const int first_token = leaders[leader], own_token = first_token + earlier_tokens;
  if (b < batch) search.parts[b] = {prefix, splits, own_token, tokens.total};
  if (b == 0) *work.counters = {int(place.total >> 32), 0};
#pragma unroll 1
  for (int split = 0; split < splits; ++split) {
#pragma unroll 1
    for (int query = 0; query < s.queries; ++query)
      search.sources[own_token + split * tokens.total + query] = source_of(s, query);
    const KeyRange range{split * split_keys, lesser((split + 1) * split_keys, prefix)};
    const Sequence group{b, first_token + split * tokens.total, tokens.total, 0, range.end};
#pragma unroll 1
    for (int t = 0; t < (leads ? tiles : 0); ++t) {
      const int first_row = t * work.tile_rows;
      const int rows = lesser(work.tile_rows, tokens.total * p.group_size - first_row);
      work.tiles[(place.before >> 32) + split * tiles + t] = {{group, first_row, rows, range}};
    }
  }
}

}  // namespace

SharedPrefixes find_shared_prefixes(const Params& p, const PrefillPlan& plan,
                                    const Routing& routing, const Context& on) {
  // Without splits there is a token for each query, and a tile with few rows for each pair.
  // Splitting adds at most a tile for each SM.
  const int batch = p.lengths.batch, sm_count = on.device.sm_count;
  const int64_t queries = lesser<int64_t>(p.lengths.tokens, batch * kMostSharingQueries);
  const int64_t more_tiles = ceil_div(sm_count, p.kv_heads);
  const int64_t tokens = queries + ceil_div<int64_t>(more_tiles * plan.rows, p.group_size);

  SharedPrefixes shared{p};
  WorkList& work = shared.work;
  work.tile_rows = plan.rows;
  work.max_tiles = queries * p.group_size / plan.rows + batch / 2 + more_tiles;
  work.tiles = on.scratch<WorkTile>(work.max_tiles);
  work.counters = on.scratch<WorkList::Counters>(1);
  work.heads_per_pass = plan.heads_per_pass;
  work.key = p.key;
  work.value = p.value;
  shared.states = {on.scratch<PrefixStates::Part>(batch),
                   on.scratch<Half>(tokens * p.heads * p.value_size),
                   on.scratch<float>(tokens * p.heads)};
  const Search search{routing, plan.keys, sm_count, on.scratch<QuerySource>(tokens),
                      shared.states.parts};
  launch(find_prefixes_kernel, {dim3(1), kThreads}, on, p, work, search);

  // Every query sees all of its prefix. The sink, the gate and the scale come with the merge.
  Params& prefill = shared.params;
  prefill.query_sources = search.sources;
  prefill.mask = {kMaxPosition, kMaxPosition};
  prefill.sinks = prefill.gate.data = nullptr;
  prefill.zero_sink = false;
  prefill.output_scale = 1.f;
  prefill.output = shared.states.output;
  prefill.lse = shared.states.lse;
  return shared;
}

}  // namespace ortops::cuda
