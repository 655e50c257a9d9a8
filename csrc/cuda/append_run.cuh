// How a block of `prepare` appends a run of heads, which are counted through the step's tokens.
//
// As a rule, each thread finds its own slot and angles. A short step's `position_ids` are still
// unchecked and ungathered, which is too much to repeat for every head. The block's first threads
// are then finders: a warp finds the tokens' slots, and the next ones their angles. Such a block
// may take several runs, and checks the ids in its first.
#pragma once

#include "cuda/append.cuh"
#include "cuda/positions.cuh"

namespace ortops::cuda {

constexpr int kSlotFinders = 32;
constexpr int kMostAngleFinders = 256;

struct Runs {
  bool appends;
  int token_heads;  // Nkv, or 1 for the angles alone, or 0
  int lanes_log2;   // for a head
  int heads;        // in a run
  int finders;
  int turns = 1;  // the heads that a thread has a part of
  int count = 0;
  int blocks = 0;  // fewer than `count` only with finders

  int threads() const { return finders + (heads << lanes_log2) / turns; }
  ORTOPS_DEVICE unsigned lanes() const { return 1 << lanes_log2; }
  ORTOPS_DEVICE int first_token(unsigned run) const { return run * heads / token_heads; }
};

struct Findings {
  struct Target {
    int sequence;
    int slot;
  };

  Target targets[kSlotFinders];
  Chunk angles[2][kMostAngleFinders];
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
ORTOPS_DEVICE void append_alone(const Job& p, const Runs& runs, unsigned run) {
  const Share own(p, runs, run, threadIdx.x);
  own.prefetch(p);
  ptx::begin_kernel();
  NewPart<T, kFormat> part(p, own.source(p, runs));
  const Sequence s = own.real ? owner_of(p, own.token) : Sequence{};
  const int query = own.token - s.first_token;
  const bool owned = owns(s, own.token);
  const HeadPart angles = p.angles_by_token ? part.angles(owned ? own.token : -1)
                                            : part.angles(TableRows(p, s, query, owned));
  const int slot = owned ? write_slot(p, s, query) : kNoSlot;
  part.normalize();
  part.rotate(angles);
  part.write(slot);
}

template <class T>
ORTOPS_DEVICE void find_for_run(const Job& p, const Prompts& prompts, const Runs& runs,
                                unsigned run, Findings& found) {
  const bool finds_slot = threadIdx.x < kSlotFinders;
  const unsigned thread = threadIdx.x - kSlotFinders;
  const int part = thread & (runs.lanes() - 1);
  const int token = runs.first_token(run) + (finds_slot ? threadIdx.x : thread >> runs.lanes_log2);
  const bool in_run = token < p.lengths.tokens && token * runs.token_heads < (run + 1) * runs.heads;
  const HeadTransform<T> transform(p, Norm{}, part, runs.lanes());
  ptx::begin_kernel();

  if (finds_slot) {
    const Sequence s = in_run ? owner_of(p, token, /*checks_ids=*/false) : Sequence{};
    const bool writes = runs.appends && owns(s, token);
    found.targets[threadIdx.x] = {s.index,
                                  writes ? write_slot(p, s, token - s.first_token) : kNoSlot};
  } else {
    const HeadPart angles = transform.angles(TableRows(p, Sequence{}, token, in_run));
    found.angles[0][thread] = angles.chunks[0];
    found.angles[1][thread] = angles.chunks[1];
    if (prompts.cos && in_run && transform.turns()) keep_angles(p, prompts, token, part, angles);
  }
  ptx::any_at_barrier(0, blockDim.x, false);
}

// The threads after the finders check the ids while they wait, and say whether one is bad. Loads
// return in order, so those of a second turn come after the ids.
template <class T, Format kFormat, int kTurns>
ORTOPS_DEVICE bool append_as_found(const Job& p, const Runs& runs, unsigned run, bool checks_ids,
                                   uint64_t* new_flags, const Findings& found) {
  const unsigned thread = threadIdx.x - runs.finders, threads = blockDim.x - runs.finders;
  const Share first(p, runs, run, thread), second(p, runs, run, thread + threads);
  if (kTurns == 2) second.prefetch(p);
  // With so many warps, finding the addresses takes time, so that comes before the wait.
  const NewSource source = first.source(p, runs);
  if (is_early(p, first.token)) source.prefetch();
  ptx::begin_kernel();
  NewPart<T, kFormat> part(p, source);
  const bool is_suspect = checks_ids && sees_bad_id(p, thread, threads);
  NewPart<T, kFormat> next(p, second.source(p, runs));  // unused with one turn
  part.normalize();
  const bool has_bad_id = ptx::any_at_barrier(0, blockDim.x, is_suspect);
  if (has_bad_id) flag_sequences(p, new_flags, thread, threads);

  const auto finish = [&](const Share& own, auto& normalized) {
    const int nth = own.token - runs.first_token(run), at = nth * runs.lanes() + own.part;
    const Findings::Target target = found.targets[nth];
    normalized.rotate({{found.angles[0][at], found.angles[1][at]}});
    normalized.write(has_bad_id && new_flags[target.sequence] ? kNoSlot : target.slot);
  };
  finish(first, part);
  if constexpr (kTurns == 2) {
    next.normalize();
    finish(second, next);
  }
  return has_bad_id;
}

}  // namespace ortops::cuda
