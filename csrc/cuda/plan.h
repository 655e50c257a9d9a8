// Which kernels run a problem. The choice reads shapes and host-side bounds, never lengths, so a
// CUDA graph captured once is right at every length. It is plain C++, and tested without a GPU.
#pragma once

#include "attention/problem.h"
#include "cuda/device.h"

namespace ortops::cuda {

// Who writes the new K and V to the cache.
enum class Append : uint8_t {
  kNone,
  kInDecode,   // the decode or MLA kernel itself
  kByChunk,    // a launch with 16-byte accesses
  kByElement,  // a launch for any size and format
};

// These give each tile of rows to one block, and so want many queries. A row is one query head of
// one token.
enum class PrefillKernel : uint8_t { kNone, kSm90, kSm90Fp8, kSm80, kSliced, kGeneric };

struct PrefillPlan {
  PrefillKernel kernel = PrefillKernel::kNone;
  int rows = 0;  // in a work tile
  int keys = 0;  // in a block
  int smem_bytes = 0;
  int threshold = kMaxPosition;  // it takes the sequences with more queries than this
  int heads_per_pass = 0;        // so many heads' keys stay in L2 while all their tiles run
  int scratch_slots = 0;         // room for a copy of the keys in the kernel's own format

  explicit operator bool() const { return kernel != PrefillKernel::kNone; }

  // Each sequence may end in a tile with a single row.
  int most_tiles(const Problem& p) const {
    const int64_t tokens = p.lengths.tokens;
    const int64_t sequences = lesser<int64_t>(p.lengths.batch, tokens / (threshold + 1));
    return greater<int64_t>((tokens * p.group() + sequences * (rows - 1)) / rows, 1);
  }
};

// These split a sequence's keys over the SMs, and take any number of queries.
enum class DecodeKernel : uint8_t { kNone, kDecode, kMla, kSliced, kGeneric };

struct DecodePlan {
  DecodeKernel kernel = DecodeKernel::kNone;
  int rows = 0;   // in a tile
  int keys = 0;   // in a chunk, which is the least that a block gets
  int warps = 0;  // in a block
  int blocks_per_sm = 0;
  int smem_bytes = 0;
  bool whole_units = false;  // no sequence's keys are split

  explicit operator bool() const { return kernel != DecodeKernel::kNone; }
};

struct Plan {
  Append append = Append::kNone;
  bool prepares_query = false;  // norm, rotary and widening, in a launch of their own
  PrefillPlan prefill;
  PrefillPlan shared_prefixes;  // attends the blocks that decoding sequences have in common
  DecodePlan decode;
};

// A sequence with more queries, or fewer keys in common, takes no part in a shared prefix.
constexpr int kMostSharingQueries = 8;
constexpr int kShortestPrefix = 256;
constexpr int kLargestSharingBatch = 1024;

Plan make_plan(const Problem& problem, const Device& device);
PrefillPlan make_backward_plan(const GradProblem& problem, const Device& device);

// Whether the fp8 prefill kernel takes a float8 query's codes as they are.
bool reads_query_codes(const Problem& problem, const PrefillPlan& plan);

}  // namespace ortops::cuda
