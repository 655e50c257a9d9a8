// The host's view of the kernels: their parameters beyond the problem, and their launchers.
#pragma once

#include "attention/backend.h"
#include "attention/mask.h"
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

// The problem, with what the kernels would otherwise divide for.
struct Params : Problem {
  explicit Params(const Problem& problem)
      : Problem(problem), group_size(group()), by_group(group()) {}

  int group_size;  // G
  Divisor by_group;
  bool angles_by_token = false;  // the rotary tables are those of `WorkList`
};

// Rows of a sequence that share a KV head: row r is query r / G and head r % G of the group.
struct RowTile {
  Sequence sequence;
  int first_row = 0;
  int rows = 0;
  KeyRange keys;
};

struct WorkTile : RowTile {
  int first_slot = 0;  // of key 0 in the caches of `WorkList`, unless they are paged
};

// Says on the device which kernel takes a sequence.
struct Routing {
  int threshold = kMaxPosition;
  // With staging: each prompt's first staged slot, or kNoSlot if it found no room. (B)
  int32_t* scratch_at = nullptr;

  ORTOPS_SHARED bool is_prefill(const Sequence& s) const {
    return s.queries > threshold && (!scratch_at || scratch_at[s.index] != kNoSlot);
  }
};

// The work list of a prompt kernel, which `launch_append` fills.
struct WorkList {
  struct Counters {
    int tiles;
    int claimed;
  };

  Routing routing;
  int tile_rows = 0;
  int max_tiles = 0;
  WorkTile* tiles = nullptr;
  Counters* counters = nullptr;
  int heads_per_pass = 0;

  // The problem's caches, or their dequantized copies, which are never paged.
  Cache key;
  Cache value;
  int scratch_slots = 0;

  // With `position_ids`: rotary tables with a row for each token; see positions.cuh.
  void* cos = nullptr;
  void* sin = nullptr;
  bool gathered_in_prepare = false;
};

// How a split kernel deals out keys; see split.cuh. Its grid is (team_size, teams).
struct SplitPlan {
  Routing routing;
  int tile_rows_log2 = 0;
  int chunk_keys_log2 = 0;
  int team_size = 0;
  int teams = 0;
  bool appends = false;
  int prefetched_keys = 0;    // by a block
  int state_width = 0;        // floats in a row's state: Dv rounded up to 4, then max, sum, padding
  float* partials = nullptr;  // (blocks, 2, tile rows, state_width)
};

// Copies of caches and of plain memory.
void launch_move(const Params& p, const CacheMove& move, const Context& on);
void launch_narrow(const Params& p, const void* wide, const Context& on);

// Steps before the attention.
WorkList make_work_list(const Params& p, const Plan& plan, const Context& on);
void launch_positions(const Params& p, const WorkList& work, uint64_t* bad_positions,
                      const Context& on);
void launch_append_generic(const Params& p, bool append, void* query, const Context& on);
// Given `new_flags`, it does the work of `launch_positions` too.
void launch_append(const Params& p, bool append, const WorkList& work, const Context& on,
                   uint64_t* new_flags = nullptr);
void launch_dequantize(const Params& p, const WorkList& work, const Context& on);

void launch_prefill_sm80(const Params& p, const WorkList& work, const Context& on);
void launch_prefill_sm90(const Params& p, const WorkList& work, const Context& on);

// Each completes `schedule` with its geometry; `launch_combine` then finishes what it split.
void launch_decode(const Params& p, Streaming streaming, SplitPlan& schedule, const Context& on);
void launch_mla(const Params& p, SplitPlan& schedule, const Context& on);
void launch_generic(const Params& p, SplitPlan& schedule, const Context& on);
void lay_out_split(const Params& p, int chunk_keys, int blocks_per_sm, SplitPlan& schedule,
                   const Context& on);
void launch_combine(const Params& p, const SplitPlan& schedule, const Context& on);

void launch_scores(const Params& p, const Context& on);
void launch_sample(const SampleProblem& p, const Context& on);
void launch_merge(const MergeProblem& p, const Context& on);
void launch_backward(const GradProblem& p, const Plan& plan, const Context& on);

}  // namespace ortops::cuda
