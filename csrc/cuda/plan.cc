#include "cuda/plan.h"

#include <algorithm>
#include <initializer_list>

namespace ortops::cuda {
namespace {

// Longer steps are checked and appended by kernels of their own, with a thread for each token.
constexpr int kShortStep = 8;
// So many `position_ids` take a block less time to read than a launch takes.
constexpr int kFewIds = 12288;
// TMA's swizzle repeats every eight rows, and a box cannot span two blocks.
constexpr int kBoxRows = 8;
constexpr int64_t kMostScratchBytes = int64_t{1} << 30;

bool is_aligned(std::initializer_list<const void*> pointers) {
  return std::all_of(pointers.begin(), pointers.end(),
                     [](const void* at) { return reinterpret_cast<uintptr_t>(at) % 16 == 0; });
}

bool is_aligned(const Tokens& tokens) {
  return !tokens.data ||
         (is_aligned({tokens.data}) && (tokens.token_stride | tokens.head_stride) % 8 == 0);
}

bool is_aligned(const Cache& cache) {
  return is_aligned({cache.data, cache.group_params}) &&
         (cache.slot_stride | cache.head_stride | bytes_of(cache.format, cache.width)) % 16 == 0;
}

bool fits_tensor_cores(const Problem& p) {
  return bits_of(p.format) == 16 && (p.head_size | p.value_size) % 8 == 0 && is_aligned(p.query) &&
         is_aligned(p.gate) && is_aligned({p.output});
}

bool is_plain(const Problem& p, const Cache& cache) {
  return cache.format == p.format && cache.scaling == Scaling::kNone;
}

bool is_plain(const Problem& p) { return is_plain(p, p.key) && is_plain(p, p.value); }

bool has_aligned_caches(const Problem& p) {
  return is_aligned(p.key) && is_aligned(p.value) && !p.key_tail.data;
}

bool has_fixed_scale_codes(const Problem& p) {
  const Format format = p.key.format;
  return format == p.value.format && p.key.scaling != Scaling::kPerGroup &&
         p.value.scaling != Scaling::kPerGroup &&
         (format == Format::kInt8 || format == Format::kFloat8E4M3 || format == Format::kInt4);
}

bool has_fast_groups(const Cache& cache) {
  const bool whole_words = cache.group_size >= kSmallestFastGroup && cache.group_size % 8 == 0;
  return cache.scaling == Scaling::kPerGroup && (whole_words || cache.group_size >= cache.width) &&
         (cache.format == Format::kUInt8 || cache.format == Format::kUInt4);
}

bool has_fast_groups(const Problem& p) {
  return has_fast_groups(p.key) && has_fast_groups(p.value) && widest(p) <= 256 &&
         bits_of(p.key.format) >= bits_of(p.value.format);
}

bool fits_copy_engine(const Problem& p) {
  return p.paging.slots > 0 &&
         (p.lengths.layout != Layout::kPaged || p.paging.block_size % kBoxRows == 0);
}

// Whether a lane that holds 16 channels can apply the norm and the rotation.
bool transforms_by_vector(const Problem& p, const Norm& norm) {
  const Rotary& rotary = p.rotary;
  return (!norm.weight || widest(p) <= 256) &&
         (!rotary.cos || (rotary.pairs | rotary.offset) % 8 == 0) &&
         is_aligned({norm.weight, rotary.cos, rotary.sin});
}

SplitKernel choose_split(const Problem& p, bool hopper) {
  if (!fits_tensor_cores(p) || !has_aligned_caches(p)) return SplitKernel::kGeneric;
  if (widest(p) <= 256) {
    const bool known = is_plain(p) || has_fixed_scale_codes(p) || has_fast_groups(p);
    return known ? SplitKernel::kDecode : SplitKernel::kGeneric;
  }
  const bool fits = p.head_size <= kMlaHeadDim && p.value_size <= kMlaValueDim;
  return hopper && p.latent && fits && !p.bias.data && is_plain(p) && fits_copy_engine(p)
             ? SplitKernel::kMla
             : SplitKernel::kGeneric;
}

int heads_that_fit_l2(const Problem& p, const Device& device) {
  const int64_t head_bytes = int64_t{2} * p.max_keys * (p.head_size + p.value_size);
  int heads = p.kv_heads;
  while (heads > 1 && (p.kv_heads % heads || heads * head_bytes > device.l2_bytes / 2)) --heads;
  return heads;
}

// Tiles for one warpgroup keep more SMs busy, as long as none gets a second.
void shorten_tiles(const Problem& p, const Device& device, Plan& plan) {
  Plan shorter = plan;
  shorter.prefill_rows = kShortTileRows;
  if (int64_t{shorter.most_tiles(p)} * p.kv_heads <= device.sm_count) plan = shorter;
}

void plan_prefill(const Problem& p, const Device& device, bool hopper, Plan& plan) {
  if (!fits_tensor_cores(p) || widest(p) > 256 || p.key.width % 8) return;
  const bool staged = !is_plain(p);
  // Whether a prompt finds room to be staged depends on its neighbours.
  if (staged ? p.batch_invariant : !has_aligned_caches(p)) return;

  // A prompt kernel that cannot fill the chip loses to splitting the keys.
  const bool few = !p.batch_invariant && p.lengths.batch * p.kv_heads * 4 <= device.sm_count;
  const int threshold = std::max(1, (few ? 128 : 64) / p.group());
  if (p.max_queries <= threshold) return;

  const bool sm90 = hopper && !p.bias.data && (staged || fits_copy_engine(p));
  const int bucket = padded_head_dim(widest(p));
  plan.prefill = sm90 ? PrefillKernel::kSm90 : PrefillKernel::kSm80;
  plan.prefill_rows = sm90 ? sm90_prefill_rows(bucket) : sm80_prefill_rows(bucket);
  plan.prefill_threshold = threshold;

  plan.heads_per_pass = heads_that_fit_l2(p, device);

  const int64_t all_keys = int64_t{p.lengths.batch} * p.max_keys;
  if (staged) {
    const int64_t slot_bytes = int64_t{2} * p.kv_heads * (p.head_size + p.value_size);
    const int64_t room = std::max<int64_t>(kMostScratchBytes / slot_bytes, p.max_keys);
    plan.scratch_slots = static_cast<int>(std::clamp<int64_t>(all_keys, 1, room));
  }
  const bool may_mix =
      p.lengths.batch > 1 && (p.lengths.layout != Layout::kDense || p.lengths.queries);
  if (!may_mix && !p.batch_invariant && (!staged || all_keys <= plan.scratch_slots)) {
    plan.split = SplitKernel::kNone;
    plan.prefill_threshold = 0;
  }
  if (sm90 && !p.batch_invariant) shorten_tiles(p, device, plan);
}

int choose_split_rows(const Problem& p, const Plan& plan) {
  if (plan.split == SplitKernel::kMla) return kMlaRows;
  if (plan.split == SplitKernel::kGeneric) return kGenericRows;
  // Beside prompts, the short sequences are nearly always single tokens.
  const bool single = plan.prefill != PrefillKernel::kNone || p.batch_invariant;
  const int64_t rows = int64_t{single ? 1 : p.max_queries} * p.group();
  // More rows than the registers hold go to several blocks of one team, which share L2's copy.
  return rows > 8 && is_plain(p) && widest(p) <= 128 ? 16 : 8;
}

// Twelve warps hide the arithmetic and leave room for the join kernel. Where a block would have
// several pieces, a second one streams while the first is between two. A few long sequences take
// eight, which cannot draw more than their share of the bandwidth.
Streaming choose_streaming(const Problem& p, const Device& device) {
  if (p.batch_invariant) return {12, 1};  // the warps decide the order of the sums
  const int64_t heads = int64_t{p.lengths.batch} * p.kv_heads;
  if (heads > device.sm_count) return {6, 2};
  if (heads * 4 > device.sm_count || !is_plain(p)) return {12, 1};
  return {8, 1, heads * p.max_keys <= device.sm_count * kPrefetchedKeys};
}

Append choose_append(const Problem& p, const Device& device, const Plan& plan) {
  if (!p.new_key.data) return Append::kNone;
  const bool by_vector = fits_tensor_cores(p) && has_aligned_caches(p) && is_aligned(p.new_key) &&
                         is_aligned(p.new_value) && transforms_by_vector(p, p.key_norm) &&
                         (is_plain(p) || has_fixed_scale_codes(p) || has_fast_groups(p));
  if (!by_vector) return Append::kByElement;
  // Blocks of one launch do not see each other's writes, which a slot mapping or a prompt in
  // shared blocks may count on.
  const bool in_split = plan.split != SplitKernel::kGeneric &&
                        plan.prefill == PrefillKernel::kNone && !plan.prepare_query &&
                        !p.paging.slot_mapping && p.max_queries <= kShortStep;
  // A block waits for the append of each of its pieces. With 4-bit keys, which are bound by
  // arithmetic, its neighbour cannot make up for that.
  const int blocks = plan.streaming.blocks * device.sm_count;
  const bool stalls = int64_t{p.lengths.batch} * p.kv_heads > blocks && bits_of(p.key.format) == 4;
  return in_split && !stalls ? Append::kInSplit : Append::kByVector;
}

IdCheck choose_id_check(const Problem& p, const Plan& plan) {
  const bool has_prompts = plan.prefill != PrefillKernel::kNone;
  const bool has_ids = p.rotary.cos && p.rotary.position_ids && p.lengths.batch > 0;
  if (!has_ids || (p.max_queries <= kShortStep && !has_prompts)) return IdCheck::kByEach;
  const bool prepare_is_first = plan.prepares_by_vector() && !plan.prepares_by_element();
  const bool few = int64_t{p.lengths.tokens} * p.rotary.axes <= kFewIds;
  return prepare_is_first && few ? IdCheck::kInPrepare : IdCheck::kAhead;
}

}  // namespace

Plan make_plan(const Problem& p, const Device& device, bool force_sm80) {
  const bool hopper = device.hopper && !force_sm80;
  Plan plan;
  plan.split = choose_split(p, hopper);
  plan_prefill(p, device, hopper, plan);
  plan.split_rows = choose_split_rows(p, plan);
  plan.streaming = choose_streaming(p, device);

  const bool in_prologue = plan.split != SplitKernel::kGeneric && !p.scores.data &&
                           transforms_by_vector(p, p.query_norm);
  const bool transformed = p.rotary.cos || p.query_norm.weight;
  // A negative scale would turn the largest dot product into the smallest score; Q takes its sign.
  plan.prepare_query = p.query_format != p.format || p.scale < 0.f || (transformed && !in_prologue);
  plan.append = choose_append(p, device, plan);
  plan.id_check = choose_id_check(p, plan);
  return plan;
}

Plan make_backward_plan(const GradProblem& problem, const Device& device, bool force_sm80) {
  const Problem& p = problem.forward;
  const int tile_bytes = kGradTile * padded_head_dim(widest(p)) * 2;
  const bool fits = fits_tensor_cores(p) && has_aligned_caches(p) && widest(p) <= 256 &&
                    is_aligned({problem.output_grad, problem.query_grad}) &&
                    4 * tile_bytes < device.smem_per_block && p.lengths.batch > 0 && p.max_keys > 0;
  Plan plan;
  plan.prefill = !fits                          ? PrefillKernel::kGeneric
                 : device.hopper && !force_sm80 ? PrefillKernel::kSm90
                                                : PrefillKernel::kSm80;
  plan.prefill_rows = fits ? kGradTile : kGenericRows;
  plan.prefill_threshold = 0;
  plan.heads_per_pass = heads_that_fit_l2(p, device);
  return plan;
}

}  // namespace ortops::cuda
