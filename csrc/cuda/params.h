// The kernels' parameters, and the functions that launch them.
#pragma once

#include "attention/backend.h"
#include "attention/key_blocks.h"
#include "cuda/plan.h"

namespace ortops::cuda {

struct Context {
  const Device& device;
  Resources& resources;

  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(resources.scratch(greater<int64_t>(count, 1) * sizeof(T)));
  }
};

// Where a query's Q lies, and the position that rotates it.
struct QuerySource {
  int token;
  int position;
};

// The results for the prefixes that sequences share; see decode/shared_prefix.cu.
struct PrefixStates {
  // A sequence's part: for split i, its queries' rows begin at token `first_token + i * stride`.
  struct alignas(16) Part {
    int keys;  // 0 if it shares none
    int splits, first_token, stride;
  };

  Part* parts = nullptr;  // (B)
  void* output = nullptr;
  float* lse = nullptr;
};

struct Params : Problem {
  explicit Params(const Problem& problem)
      : Problem(problem),
        group_size(group()),
        by_group(group()),
        inverse_softcap(softcap > 0.f ? 1.f / softcap : 0.f) {}

  int group_size;  // G, so that no kernel divides for it
  Divisor by_group;
  float inverse_softcap;
  // For tiles whose queries come from several sequences: an entry for each token of the output.
  const QuerySource* query_sources = nullptr;
  PrefixStates prefixes;
};

// Rows of a sequence that share a KV head: row r is query r / G and head r % G of the group.
struct RowTile {
  Sequence sequence;
  int first_row = 0;
  int rows = 0;
  KeyRange keys;
  int kv_head = 0;
};

struct WorkTile : RowTile {
  int first_slot = 0;    // of key 0 in the caches of the `WorkList`, unless they are paged
  int first_column = 0;  // of V and the output
};

// Says on the device which sequences the prefill kernel takes. The decode kernel has the others.
struct Routing {
  int threshold = kMaxPosition;
  // With a scratch copy of the keys: a sequence's first slot, or kNoSlot if it found no room. (B)
  int32_t* scratch_at = nullptr;

  ORTOPS_SHARED bool is_prefill(const Sequence& s) const {
    return s.queries > threshold && (!scratch_at || scratch_at[s.index] != kNoSlot);
  }
};

// The tiles of a prefill kernel, which an earlier launch lists. Each stands for all KV heads.
struct WorkList {
  struct Counters {
    int tiles;
    int taken;  // by Hopper's tile scheduler
  };

  Routing routing;
  int tile_rows = 0;
  int max_tiles = 0;
  WorkTile* tiles = nullptr;
  Counters* counters = nullptr;
  int heads_per_pass = 0;

  // The problem's caches, or scratch copies, which are never paged.
  Cache key;
  Cache value;
  int scratch_slots = 0;
  int scratch_alignment = 1;  // of a sequence's keys in the copy
};

// How a decode kernel divides the keys; see decode/scheduler.cuh. Its grid is (team_size, teams).
struct SplitPlan {
  Routing routing;
  int tile_rows_log2 = 0;
  int chunk_keys_log2 = 0;
  int team_size = 0;
  int teams = 0;
  bool appends = false;
  bool whole_units = false;
  int prefetched_keys = 0;    // by a block
  int state_width = 0;        // floats in a row's state: Dv rounded up to 4, then max, sum, padding
  float* partials = nullptr;  // (blocks, 2, tile rows, state_width)
};

// kvcache/
void launch_move(const Params& p, const CacheMove& move, const Context& on);
// Also lists the tiles of `work`, and fills the outputs that no prefill kernel will write.
void launch_append(const Params& p, bool append, const WorkList& work, const Context& on);
// Given `queries`, it also prepares the Q of the sequences that `done` does not route to prefill.
void launch_append_generic(const Params& p, bool append, void* queries, const Routing& done,
                           const Context& on);
void launch_dequantize(const Params& p, const WorkList& work, const Context& on);

// prefill/ and sliced/
WorkList make_work_list(const Params& p, const PrefillPlan& plan, const Context& on);
void launch_prefill_sm80(const Params& p, const WorkList& work, const Context& on);
void launch_prefill_sm90(const Params& p, const PrefillPlan& plan, const WorkList& work,
                         const Context& on);
void launch_prefill_sm90_fp8(const Params& p, const WorkList& work, const Context& on);
void launch_sliced_prefill(const Params& p, const WorkList& work, const Context& on);

// decode/ and sliced/. `launch_combine` finishes what the others have split.
struct SharedPrefixes {
  Params params;  // of the prefill kernel that attends them
  WorkList work;
  PrefixStates states;
};
SharedPrefixes find_shared_prefixes(const Params& p, const PrefillPlan& plan,
                                    const Routing& routing, const Context& on);
SplitPlan make_split_plan(const Params& p, const DecodePlan& plan, const Context& on);
void launch_decode(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                   const Context& on);
void launch_mla(const Params& p, const SplitPlan& schedule, const Context& on);
void launch_sliced_decode(const Params& p, const SplitPlan& schedule, const Context& on);
void launch_generic(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                    const Context& on);
void launch_combine(const Params& p, SplitPlan schedule, const Context& on);

// sampling/
void launch_sample(const SampleProblem& p, const Context& on);

// elementwise.cu
void launch_scores(const Params& p, const Context& on);
void launch_merge(const MergeProblem& p, const Context& on);
// Rounds `wide` to a float8 output, except for the sequences that `done` routes to prefill.
void launch_narrow(const Params& p, const void* wide, const Routing& done, const Context& on);

// backward/
void launch_backward(const GradProblem& p, const PrefillPlan& plan, const Context& on);

}  // namespace ortops::cuda
