#include "cuda/plan.h"

#include <algorithm>

#include "cuda/backward/config.h"
#include "cuda/decode/config.h"
#include "cuda/prefill/sm80/config.h"
#include "cuda/prefill/sm90/config.h"
#include "cuda/sliced/config.h"

namespace ortops::cuda {
namespace {

// Longer steps are appended by a kernel of their own, with threads for each token.
constexpr int kShortStep = 8;
// A decode block's warps take so many keys in one round, so splitting them gains nothing.
constexpr int kFewKeys = 128;
constexpr int64_t kMostScratchBytes = int64_t{1} << 30;
// Quantized keys go to scratch memory one sequence after another, which short ones do not repay.
constexpr int kMostCopiedSequences = 8;
// Looking for shared prefixes takes two launches. That is 2% of a step that reads so much.
constexpr int64_t kLongStepBytes = int64_t{1} << 31;
constexpr int kSmallestSharingBatch = 8;

int64_t key_bytes(const Problem& p) { return bytes_of(p.format, p.head_size + p.value_size); }

int heads_that_fit_l2(const Problem& p, const Device& device) {
  // Sequences that share a bias then read each head's at the same time.
  if (p.bias.head_stride && !p.bias.batch_stride && p.lengths.batch > 1) return 1;
  const int64_t head_bytes = p.max_keys * key_bytes(p);
  int heads = p.kv_heads;
  while (heads > 1 && (p.kv_heads % heads || heads * head_bytes > device.l2_bytes / 2)) --heads;
  return heads;
}

PrefillPlan choose_prefill(const Problem& p, const Device& device, bool from_scratch) {
  const bool fp8 = p.fp8_compute && sm90::can_implement_fp8(p, device);
  if (fp8 || sm90::can_implement(p, device, from_scratch)) {
    const sm90::Shape shape = sm90::shape_for(p, fp8);
    return {fp8 ? PrefillKernel::kSm90Fp8 : PrefillKernel::kSm90, shape.rows, shape.keys(),
            shape.smem_bytes()};
  }
  if (sm80::can_implement(p, device, from_scratch)) {
    const HeadDims dims = prefill_head_dims(p);
    return {PrefillKernel::kSm80, sm80::rows_for(dims.key), sm80::kKeys, sm80::smem_bytes(dims)};
  }
  if (sliced::can_implement_prefill(p, device, from_scratch)) {
    const sliced::Shape& shape = sliced::shape_for(p, sliced::kPrefillShapes);
    return {PrefillKernel::kSliced, shape.rows(), shape.keys, shape.smem_bytes(false)};
  }
  return {};
}

// Room for all the keys if that is not too much, and always for one sequence's.
int scratch_slots(const Problem& p, const PrefillPlan& plan, bool& holds_all) {
  const int64_t each = round_up(p.max_keys, plan.kernel == PrefillKernel::kSm90Fp8 ? plan.keys : 1);
  const int64_t most = kMostScratchBytes / (p.kv_heads * key_bytes(p));
  const int64_t room = std::max(round_up<int64_t>(most, plan.keys), each);
  holds_all = p.lengths.batch * each <= room;
  return std::max<int64_t>(std::min(p.lengths.batch * each, room), plan.keys);
}

int most_decode_rows(const Problem& p, const Device& device) {
  if (p.batch_invariant) return 64;
  // With short contexts, the decode kernel's small tiles only pay while they fit in one round.
  const int64_t heads = int64_t{p.lengths.batch} * p.kv_heads;
  const int64_t tiles = std::max(heads, int64_t{p.lengths.tokens} * p.heads / 8);
  const bool copies_little = has_plain_caches(p) || p.lengths.batch <= kMostCopiedSequences;
  if (tiles > device.sm_count && p.max_keys <= 4 * kFewKeys && copies_little) return 16;
  // A prefill kernel that cannot fill the chip loses to splitting the keys.
  return heads * 4 <= device.sm_count ? 128 : 64;
}

// A threshold of 0 means that the prefill kernel takes every sequence.
PrefillPlan plan_prefill(const Problem& p, const Device& device) {
  const int threshold = std::max(1, most_decode_rows(p, device) / p.group());
  if (p.max_queries <= threshold) return {};

  // The MLA kernel holds a whole latent head, which the prefill kernels would have to slice.
  if (mla::can_implement(p, device)) return {};

  const bool from_scratch = !has_plain_caches(p);
  // Whether a sequence finds room in the scratch memory depends on its neighbours.
  if (from_scratch && (p.batch_invariant || p.key.width % 8)) return {};
  PrefillPlan plan = choose_prefill(p, device, from_scratch);
  if (!plan) return plan;
  plan.heads_per_pass = heads_that_fit_l2(p, device);

  bool holds_all = true;
  if (from_scratch) plan.scratch_slots = scratch_slots(p, plan, holds_all);
  const bool may_mix =
      p.lengths.batch > 1 && (p.lengths.layout != Layout::kDense || p.lengths.queries);
  plan.threshold = may_mix || p.batch_invariant || !holds_all ? threshold : 0;

  // Tiles for one warpgroup keep more SMs busy, as long as none gets a second.
  const bool is_sm90 =
      plan.kernel == PrefillKernel::kSm90 || plan.kernel == PrefillKernel::kSm90Fp8;
  PrefillPlan shorter = plan;
  shorter.rows = sm90::kWarpgroupRows;
  const bool one_round = int64_t{shorter.most_tiles(p)} * p.kv_heads <= device.sm_count;
  return is_sm90 && one_round && !p.batch_invariant ? shorter : plan;
}

// Twelve warps hide the arithmetic and leave room for the combine kernel. Where a block would have
// several splits, smaller blocks overlap one split's start and end with another's stream of keys.
// A few long sequences take eight warps, which cannot draw more than their share of the bandwidth.
DecodePlan plan_decode_kernel(const Problem& p, const Device& device, int64_t wanted_rows,
                              bool is_short) {
  const decode::Shape shape = decode::shape_for(p, wanted_rows);
  const int64_t heads = p.batch_invariant ? device.sm_count : int64_t{p.lengths.batch} * p.kv_heads;
  const bool few = heads * 4 <= device.sm_count && has_plain_caches(p);
  const int64_t splits = ceil_div<int64_t>(heads, device.sm_count);
  int blocks = splits > (is_short ? 4 : 12)  ? 8
               : splits > (is_short ? 2 : 4) ? 4
               : splits > 1                  ? 2
                                             : 1;

  const int sm_warps = std::min(few ? 8 : blocks > 2 ? 16 : 12, 512 / shape.registers() * 4);
  const auto room_in = [&](int blocks) { return device.smem_per_sm / blocks - kSmemOverhead; };
  const auto warps_in = [&](int blocks) {
    return std::min(sm_warps / blocks,
                    (room_in(blocks) - shape.query_bytes()) / shape.warp_bytes());
  };
  while (blocks > 1 && warps_in(blocks) * blocks * 4 <= warps_in(1) * 3) blocks /= 2;
  const int warps = warps_in(blocks);

  // Padding keeps one more block away, which would leave another SM short. A step that is mostly
  // start-up goes without, so that the next launch finds room to overlap its own.
  const bool is_brief = few && heads * p.max_keys <= device.sm_count * kPrefetchedKeys;
  const int padded = is_brief ? 0 : std::min(device.smem_per_sm / (blocks + 1), room_in(blocks));
  return {DecodeKernel::kDecode,
          shape.rows,
          decode::kChunkKeys,
          warps,
          blocks,
          std::max(shape.smem_bytes(warps), padded)};
}

DecodePlan plan_decode(const Problem& p, const Device& device, const Plan& plan) {
  if (mla::can_implement(p, device)) {
    return {DecodeKernel::kMla, mla::kRows, mla::kKeys, mla::kWarps, 1, mla::kSmemBytes};
  }
  if (decode::can_implement(p, device)) {
    // Beside prompts, the other sequences nearly always have a single token.
    const int64_t queries = plan.prefill || p.batch_invariant ? 1 : p.max_queries;
    // What is left behind a shared prefix is short too.
    const bool is_short = !p.batch_invariant && (p.max_keys <= kFewKeys || plan.shared_prefixes);
    return plan_decode_kernel(p, device, queries * p.group(), is_short);
  }
  const auto with_resident_blocks = [&](DecodeKernel kernel, int rows, int keys, int warps,
                                        int bytes, int most) {
    return DecodePlan{kernel, rows, keys, warps, std::clamp(device.resident_blocks(bytes), 1, most),
                      bytes};
  };
  if (sliced::can_implement_decode(p, device)) {
    const sliced::Shape& shape = sliced::shape_for(p, sliced::kDecodeShapes);
    return with_resident_blocks(DecodeKernel::kSliced, shape.rows(), shape.keys, shape.warps(),
                                shape.smem_bytes(true), shape.decode_blocks());
  }
  const generic::SmemLayout layout(p);
  int warps = generic::kMostWarps;
  while (!device.fits(layout.bytes(warps)) && warps > 1) --warps;
  return with_resident_blocks(DecodeKernel::kGeneric, generic::kRows, generic::kKeys, warps,
                              layout.bytes(warps), 3);
}

PrefillPlan plan_shared_prefixes(const Problem& p, const Device& device) {
  const int batch = p.lengths.batch;
  const bool may_share = p.lengths.layout == Layout::kPaged && !p.batch_invariant && !p.latent &&
                         kSmallestSharingBatch <= batch && batch <= kLargestSharingBatch;
  // Beside a long prompt the decoding sequences are too little of the step.
  const bool is_decode = p.lengths.tokens <= batch * kMostSharingQueries;
  // A shorter step is worth a look if its keys could not all be in the cache without sharing.
  const int64_t keys = int64_t{batch} * p.max_keys;
  const int64_t long_step = kLongStepBytes / (p.kv_heads * key_bytes(p));
  const bool is_worth_it = keys >= (keys > p.paging.slots ? long_step / 4 : long_step);
  // A window soon leaves a prefix behind.
  if (!may_share || !is_decode || !is_worth_it || p.mask.left < p.max_keys ||
      !has_plain_caches(p) || bits_of(p.format) != 16)
    return {};
  Problem shared = p;
  shared.max_queries = kMostSharingQueries;
  PrefillPlan prefixes = choose_prefill(shared, device, false);
  prefixes.heads_per_pass = p.kv_heads;
  return prefixes;
}

bool appends_by_chunk(const Problem& p) {
  const bool has_groups = p.key.scaling == Scaling::kPerGroup;
  const auto can_write = [&](const Cache& cache) {
    const bool is_like_key =
        has_groups ? cache.scaling == Scaling::kPerGroup && widest(p) <= 512
                   : cache.format == p.key.format && cache.scaling != Scaling::kPerGroup;
    return is_like_key && can_append_by_chunk(cache.format, has_groups) && is_aligned(cache) &&
           has_whole_groups(cache, 8);
  };
  return has_16_bit_chunks(p) && is_aligned(p.new_key) && is_aligned(p.new_value) &&
         can_transform_by_chunk(p, p.key_norm) && can_write(p.key) && can_write(p.value) &&
         !p.key_tail.data;
}

Append plan_append(const Problem& p, const Device& device, const Plan& plan) {
  if (!p.new_key.data) return Append::kNone;
  if (!appends_by_chunk(p)) return Append::kByElement;
  const DecodeKernel kernel = plan.decode.kernel;
  const bool can_fuse =
      kernel == DecodeKernel::kDecode || (kernel == DecodeKernel::kMla && is_readable_by_tma(p));
  // Blocks of one launch do not see each other's writes, which a slot mapping or a prompt in
  // shared blocks may count on.
  const bool is_safe = !plan.prefill && !plan.prepares_query && !p.paging.slot_mapping;
  // A block waits for the append of each of its splits. With 4-bit keys, which are bound by
  // arithmetic, its neighbour cannot make up for that.
  const int blocks = plan.decode.blocks_per_sm * device.sm_count;
  const bool stalls = int64_t{p.lengths.batch} * p.kv_heads > blocks && bits_of(p.key.format) == 4;
  const bool fuses = can_fuse && is_safe && !stalls && p.max_queries <= kShortStep;
  return fuses ? Append::kInDecode : Append::kByChunk;
}

bool transforms_query(const Problem& p) { return p.rotary.cos || p.query_norm.weight; }

bool needs_prepared_query(const Problem& p, const Plan& plan) {
  const DecodeKernel decode = plan.decode.kernel;
  const bool has_prologue = decode != DecodeKernel::kSliced && decode != DecodeKernel::kGeneric &&
                            !(decode == DecodeKernel::kMla && p.query_norm.weight) &&
                            plan.prefill.kernel != PrefillKernel::kSliced &&
                            plan.shared_prefixes.kernel != PrefillKernel::kSliced &&
                            !p.scores.data && can_transform_by_chunk(p, p.query_norm);
  if (reads_query_codes(p, plan.prefill)) return bool(plan.decode);
  // A negative scale would turn the largest dot product into the smallest score; Q takes its sign.
  return p.query_format != p.format || p.scale < 0.f || (transforms_query(p) && !has_prologue);
}

}  // namespace

bool reads_query_codes(const Problem& p, const PrefillPlan& plan) {
  return plan.kernel == PrefillKernel::kSm90Fp8 && p.query_format == Format::kFloat8E4M3 &&
         is_aligned(p.query, 16) && !transforms_query(p) && !p.gate.data && p.scale > 0.f &&
         p.key.scaling == Scaling::kPerTensor;
}

Plan make_plan(const Problem& p, const Device& device) {
  Plan plan;
  plan.prefill = plan_prefill(p, device);
  if (plan.prefill.threshold > 0) {
    plan.shared_prefixes = plan_shared_prefixes(p, device);
    plan.decode = plan_decode(p, device, plan);
    // Where a unit is cut would depend on the other sequences.
    plan.decode.whole_units = p.batch_invariant || (plan.decode.kernel == DecodeKernel::kDecode &&
                                                    p.max_keys <= kFewKeys);
  }
  plan.prepares_query = needs_prepared_query(p, plan);
  plan.append = plan_append(p, device, plan);
  return plan;
}

PrefillPlan make_backward_plan(const GradProblem& problem, const Device& device) {
  const Problem& p = problem.forward;
  PrefillPlan plan{PrefillKernel::kGeneric, backward::kGenericRows, 1,
                   backward::generic_smem_bytes(p)};
  if (backward::can_implement(problem, device)) {
    plan = {device.has_wgmma ? PrefillKernel::kSm90 : PrefillKernel::kSm80, backward::kTile,
            backward::kTile,
            backward::smem_bytes(padded_head_dim(widest(p)), backward::stages_for(p, device))};
  }
  plan.threshold = 0;
  plan.heads_per_pass = heads_that_fit_l2(p, device);
  return plan;
}

}  // namespace ortops::cuda
