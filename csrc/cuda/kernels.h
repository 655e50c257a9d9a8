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
struct Job : Problem {
  explicit Job(const Problem& problem) : Problem(problem), group_size(group()), by_group(group()) {}

  int group_size;  // G
  Divisor by_group;
  bool angles_by_token = false;  // the rotary tables are those of `Prompts`
};

// Rows of a sequence that share a KV head: row r is query r / G and head r % G of the group.
struct RowTile {
  Sequence sequence;
  int first_row = 0;
  int rows = 0;
  KeyRange keys;
};

struct PromptTile : RowTile {
  int first_slot = 0;  // of key 0 in the caches of `Prompts`, unless they are paged
};

// Says on the device which kernel takes a sequence.
struct Routing {
  int threshold = kMaxPosition;
  // With staging: each prompt's first staged slot, or kNoSlot if it found no room. (B)
  int32_t* staged_at = nullptr;

  ORTOPS_SHARED bool is_prompt(const Sequence& s) const {
    return s.queries > threshold && (!staged_at || staged_at[s.index] != kNoSlot);
  }
};

// The work list of a prompt kernel, which `launch_prepare` fills.
struct Prompts {
  struct Counters {
    int tiles;
    int claimed;
  };

  Routing routing;
  int tile_rows = 0;
  int max_tiles = 0;
  PromptTile* tiles = nullptr;
  Counters* counters = nullptr;
  int heads_per_pass = 0;

  // The problem's caches, or their dequantized copies, which are never paged.
  Cache key;
  Cache value;
  int staged_slots = 0;

  // With `position_ids`: rotary tables with a row for each token; see positions.cuh.
  void* cos = nullptr;
  void* sin = nullptr;
  bool gathered_in_prepare = false;
};

// How a split kernel deals out keys; see split.cuh. Its grid is (team_size, teams).
struct Split {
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
void launch_move(const Job& p, const CacheMove& move, const Context& on);
void launch_narrow(const Job& p, const void* wide, const Context& on);

// Steps before the attention.
Prompts make_prompts(const Job& p, const Plan& plan, const Context& on);
void launch_positions(const Job& p, const Prompts& prompts, uint64_t* bad_positions,
                      const Context& on);
void launch_prepare_by_element(const Job& p, bool append, void* query, const Context& on);
// Given `new_flags`, it does the work of `launch_positions` too.
void launch_prepare(const Job& p, bool append, const Prompts& prompts, const Context& on,
                    uint64_t* new_flags = nullptr);
void launch_stage(const Job& p, const Prompts& prompts, const Context& on);

void launch_prefill_sm80(const Job& p, const Prompts& prompts, const Context& on);
void launch_prefill_sm90(const Job& p, const Prompts& prompts, const Context& on);

// Each completes `split` with its geometry; `launch_join` then finishes what it split.
void launch_decode(const Job& p, Streaming streaming, Split& split, const Context& on);
void launch_latent(const Job& p, Split& split, const Context& on);
void launch_generic(const Job& p, Split& split, const Context& on);
void lay_out_split(const Job& p, int chunk_keys, int blocks_per_multiprocessor, Split& split,
                   const Context& on);
void launch_join(const Job& p, const Split& split, const Context& on);

void launch_scores(const Job& p, const Context& on);
void launch_merge(const MergeProblem& p, const Context& on);
void launch_backward(const GradProblem& p, const Plan& plan, const Context& on);

}  // namespace ortops::cuda
