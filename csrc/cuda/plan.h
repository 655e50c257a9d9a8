// Which kernels run a problem. The choice reads shapes and host-side bounds, never lengths, so a
// CUDA graph captured once is right at every length.
#pragma once

#include "attention/problem.h"

namespace ortops::cuda {

struct Device {
  int sm_count = 0;
  int smem_per_block = 0;  // the most that one block may ask for
  int smem_per_sm = 0;     // all of it
  int l2_bytes = 0;
  bool hopper = false;  // the sm_90a code is what runs
};

enum class Append : uint8_t {
  kNone,
  kInSplit,    // the decode or latent kernel's own launch
  kByVector,   // 16-byte accesses
  kByElement,  // any size and format
};

// Who finds the sequences whose `position_ids` leave the rotary tables.
enum class IdCheck : uint8_t {
  kByEach,     // whoever reads a sequence's lengths
  kInPrepare,  // the launch that appends and lists
  kAhead,      // a launch of its own
};

// These split a sequence's keys over the chip, and take any number of queries.
enum class SplitKernel : uint8_t { kNone, kDecode, kMla, kGeneric };

// These give each tile of queries to one block, and so want many queries.
enum class PrefillKernel : uint8_t { kNone, kSm80, kSm90, kGeneric /* backward only */ };

// How the decode kernel fills an SM, as far as its registers allow.
struct Streaming {
  int warps = 0;  // in a block
  int blocks = 0;
  bool brief = false;  // mostly start-up, so the next launch should find room to overlap its own
};

struct Plan {
  IdCheck id_check = IdCheck::kByEach;
  bool prepare_query = false;  // norm, rotary and widening, in a pass of their own
  Append append = Append::kNone;

  SplitKernel split = SplitKernel::kNone;
  int split_rows = 0;  // in a tile; a row is one query head of one token
  Streaming streaming;

  PrefillKernel prefill = PrefillKernel::kNone;
  int prefill_rows = 0;
  int prefill_threshold = kMaxPosition;  // a sequence with more queries is a prompt
  int heads_per_pass = 0;                // so many heads' keys stay in L2 while all their tiles run
  int scratch_slots = 0;                 // room for prompts' dequantized keys

  // Each prompt may end in a tile with a single row.
  int most_tiles(const Problem& p) const {
    const int64_t tokens = p.lengths.tokens;
    const int64_t prefills = lesser<int64_t>(p.lengths.batch, tokens / (prefill_threshold + 1));
    return greater<int64_t>((tokens * p.group() + prefills * (prefill_rows - 1)) / prefill_rows, 1);
  }

  // The two launches that prepare a step, in their order.
  bool prepares_by_element() const { return prepare_query || append == Append::kByElement; }
  bool prepares_by_vector() const {
    return prefill != PrefillKernel::kNone || append == Append::kByVector;
  }
};

Plan make_plan(const Problem& problem, const Device& device, bool force_sm80);
Plan make_backward_plan(const GradProblem& problem, const Device& device, bool force_sm80);

// Head sizes pad to these.
ORTOPS_SHARED constexpr int padded_head_dim(int width) {
  return width <= 64 ? 64 : width <= 128 ? 128 : 256;
}

constexpr int kMlaHeadDim = 576;
constexpr int kMlaValueDim = 512;
constexpr int kMlaRows = 64;
constexpr int kPrefetchedKeys = 256;  // by an SM, while the previous kernel ends
constexpr int kGenericRows = 8;
constexpr int kShortTileRows = 64;  // on Hopper, where each SM has at most one
constexpr int kGradTile = 64;
constexpr int kSmallestFastGroup = 32;

constexpr int sm80_prefill_rows(int bucket) { return bucket <= 128 ? 128 : 64; }
constexpr int sm90_prefill_rows(int bucket) { return bucket <= 64 ? 192 : 128; }

}  // namespace ortops::cuda
