// How a block of `prepare` appends a run of heads, which are counted through the step's tokens.
//
// As a rule, each thread finds its own slot and angles. A short step's `position_ids` are still
// unchecked and ungathered, which is too much to repeat for every head. The block's first threads
// are then finders: a warp finds the tokens' slots, and the next ones their angles. The others take
// the run in turns, and check the ids in their first.
#pragma once

#include "cuda/kvcache/append.cuh"
#include "cuda/kvcache/positions.cuh"

namespace ortops::cuda {

constexpr int kSlotFinders = 32;
constexpr int kMostAngleFinders = 256;

struct Runs {
  bool appends;
  int token_heads;  // Nkv, or 1 for the angles alone, or 0
  int lanes_log2;   // for a head
  int heads;        // in a run
  int finders;
  int turns = 1;       // the heads that a thread has a part of
  bool loops = false;  // some thread or finder has more than one thing to do

  int threads() const { return finders + round_up(ceil_div<int>(parts(), turns), 32); }
  ORTOPS_SHARED unsigned lanes() const { return 1 << lanes_log2; }
  ORTOPS_SHARED unsigned parts() const { return heads << lanes_log2; }
  ORTOPS_DEVICE int first_token(unsigned run) const { return run * heads / token_heads; }
};

// For each token of a run.
struct Findings {
  static constexpr int kMostParts = 1024;  // counting one head of each token

  struct Target {
    int sequence;
    int slot;
  };

  Target targets[kMostParts];
  Chunk cos_sin[2][kMostParts];
};

// What a thread appends: one part of one head.
struct Share {
  ORTOPS_DEVICE Share(const Problem& p, const Runs& runs, unsigned run, unsigned thread) {
    const unsigned rank = run * runs.heads + (thread >> runs.lanes_log2);
    token = rank / runs.token_heads;
    head = rank % runs.token_heads;
    part = thread & (runs.lanes() - 1);
    real = runs.appends && token < p.lengths.tokens;
  }

  ORTOPS_DEVICE void prefetch(const Problem& p) const {
    if (real && is_early(p, token)) prefetch_new_head(p, token, head, part);
  }

  ORTOPS_DEVICE NewSource source(const Problem& p, const Runs& runs) const {
    return NewSource(p, token, head, part, runs.lanes(), real);
  }

  int token, head, part;
  bool real;
};

template <class T, Format kFormat>
ORTOPS_DEVICE void append_alone(const Params& p, const Runs& runs, unsigned run) {
  const Share own(p, runs, run, threadIdx.x);
  own.prefetch(p);
  ptx::begin_kernel();
  NewPart<T, kFormat> part(p, own.source(p, runs));
  const Sequence s = own.real ? owner_of(p, own.token) : Sequence{};
  const int query = own.token - s.first_token;
  const bool owned = owns(s, own.token);
  const HeadPart cos_sin = p.angles_by_token ? part.cos_sin(owned ? own.token : -1)
                                             : part.cos_sin(TableRows(p, s, query, owned));
  const int slot = owned ? write_slot(p, s, query) : kNoSlot;
  part.normalize();
  part.rotate(cos_sin);
  part.write(slot);
}

template <class T, bool kLoops>
ORTOPS_DEVICE void find_for_run(const Params& p, const WorkList& work, const Runs& runs,
                                unsigned run, Findings& found) {
  const unsigned thread = threadIdx.x - kSlotFinders;
  const int part = thread & (runs.lanes() - 1), first = runs.first_token(run);
  const auto in_run = [&](int token) {
    return token < p.lengths.tokens && token * runs.token_heads < (run + 1) * runs.heads;
  };
  const HeadTransform<T> transform(p, Norm{}, part, runs.lanes());
  ptx::begin_kernel();

  if (threadIdx.x < kSlotFinders) {
#pragma unroll 1
    for (int token = first + threadIdx.x; in_run(token); token += kSlotFinders) {
      const Sequence s = owner_of(p, token, /*checks_ids=*/false);
      const bool writes = runs.appends && owns(s, token);
      found.targets[token - first] = {s.index,
                                      writes ? write_slot(p, s, token - s.first_token) : kNoSlot};
      if (!kLoops) break;
    }
    __syncwarp();
  } else {
#pragma unroll 1
    for (unsigned at = thread;; at += kMostAngleFinders) {
      const int token = first + (at >> runs.lanes_log2);
      const bool real = in_run(token);
      if (kLoops && !__any_sync(kAllLanes, real)) break;
      const HeadPart cos_sin = transform.cos_sin(TableRows(p, Sequence{}, token, real));
      found.cos_sin[0][at] = cos_sin.chunks[0];
      found.cos_sin[1][at] = cos_sin.chunks[1];
      if (work.cos && real && transform.turns()) keep_angles(p, work, token, part, cos_sin);
      if (!kLoops) break;
    }
  }
  ptx::any_at_barrier(0, blockDim.x, false);
}

// The threads after the finders. They check the ids while they wait for their first parts.
template <class T, Format kFormat, bool kLoops>
ORTOPS_DEVICE void append_as_found(const Params& p, const Runs& runs, unsigned run,
                                   uint64_t* new_flags, const Findings& found) {
  const unsigned thread = threadIdx.x - runs.finders, threads = blockDim.x - runs.finders;
#pragma unroll 1
  for (unsigned at = thread + threads; kLoops && at < runs.parts(); at += threads)
    Share(p, runs, run, at).prefetch(p);

  const int first_token = runs.first_token(run);
  bool has_bad_id = false;
  unsigned at = thread;
#pragma unroll 1
  do {
    const bool is_first = at == thread;
    const Share own(p, runs, run, at);
    // With so many warps, finding the addresses takes time, so that comes before the wait.
    const NewSource source = own.source(p, runs);
    if (is_first) {
      if (is_early(p, own.token)) source.prefetch();
      ptx::begin_kernel();
    }
    NewPart<T, kFormat> part(p, source);
    const bool is_suspect = is_first && sees_bad_id(p, thread, threads);
    part.normalize();
    if (is_first) {
      has_bad_id = ptx::any_at_barrier(0, blockDim.x, is_suspect);
      if (has_bad_id) flag_sequences(p, new_flags, thread, threads);
    }

    const int nth = own.token - first_token, place = nth * runs.lanes() + own.part;
    const Findings::Target target = found.targets[nth];
    part.rotate({{found.cos_sin[0][place], found.cos_sin[1][place]}});
    part.write(!own.real || (has_bad_id && new_flags[target.sequence]) ? kNoSlot : target.slot);
  } while (kLoops && (at += threads) < runs.parts());
}

}  // namespace ortops::cuda
