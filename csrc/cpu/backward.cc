// The backward pass, which recomputes each tile's probabilities from the log-sum-exp.
//
// A task owns one KV head's gradients in a stripe of the cache, for all sequences, and has its own
// sums for the query's gradient. So nothing is atomic and the bits never vary.
#include "cpu/steps.h"
#include "cpu/tiles.h"

namespace ortops::cpu {
namespace {

constexpr int kLeastTasks = 8;
constexpr int kStripeSlots = 16;
constexpr int64_t kGrain = 1 << 12;

// Gradients in fp32, laid out like their tensors.
struct Sums {
  float* query;
  float* key;
  float* value;
};

void add_scaled(float* target, const float* source, int count, float factor) {
  for (int i = 0; i < count; ++i) target[i] += factor * source[i];
}

class Worker {
 public:
  template <class Wanted>
  void run(const Primitives& simd, const GradProblem& grad, const Block& block, const Sums& sums,
           const Wanted& is_own_slot) {
    const Problem& p = grad.forward;
    KeyRange rest = block.keys(p);
    if (!tile_.take(p, block.s, rest, is_own_slot)) return;
    start(simd, grad, block);
    do {
      const Scores probabilities = scorer_.score(simd, p, block, tile_);
      const Scores score_grads = {score_grads_, probabilities.keys, probabilities.lanes};
      output_grads_.multiply(simd, block, scorer_.values(p), scorer_.keys(), score_grads);
      simd.softmax_backward(probabilities, score_grads_, lse_, delta_, p.softcap);
      add_weighted_rows(simd, block, score_grads, scorer_.keys().rows(), p.head_size, ones_,
                        query_grads_);
      add_to_cache(simd, p, block, score_grads, scorer_.queries(), p.head_size, sums.key);
      add_to_cache(simd, p, block, probabilities, output_grads_, p.value_size, sums.value);
    } while (tile_.take(p, block.s, rest, is_own_slot));
    for (int lane = 0; lane < block.lanes; ++lane) {
      add_scaled(sums.query + block.index(p, lane) * p.head_size, query_grads_.row(lane),
                 p.head_size, p.scale);
    }
  }

 private:
  void start(const Primitives& simd, const GradProblem& grad, const Block& block) {
    const Problem& p = grad.forward;
    const int width = p.value_size;
    scorer_.start(simd, p, block);
    std::fill_n(lse_, kBlockLanes, 0.f);
    std::fill_n(delta_, kBlockLanes, 0.f);
    std::fill_n(ones_, kBlockLanes, 1.f);
    output_grads_.load(simd, block, width, [&](int lane, float* row) {
      const int64_t index = block.index(p, lane);
      float output[kMaxWidth];
      read_floats(simd, p.format, grad.output_grad, index * width, width, row);
      read_floats(simd, p.format, p.output, index * width, width, output);
      double delta = 0;
      for (int i = 0; i < width; ++i) delta += double{row[i]} * output[i];
      for (int i = 0; i < width; ++i) row[i] *= p.output_scale;
      delta_[lane] = static_cast<float>(delta);
      lse_[lane] = p.lse[index];
    });
    query_grads_.reshape(block.lanes, p.head_size);
    query_grads_.fill(0.f);
  }

  // Adds to each key's row of `cache` the rows of the lanes, weighted by that key.
  void add_to_cache(const Primitives& simd, const Problem& p, const Block& block, Scores weights,
                    const LaneRows& lanes, int width, float* cache) {
    tile_grads_.reshape(kTileKeys, widest(p));
    simd.multiply({tile_grads_.data(), tile_grads_.stride(), nullptr, weights.data, weights.lanes,
                   1, lanes.rows(), weights.keys, padded(width), block.lanes});
    for (int i = 0; i < tile_.count; ++i) {
      const int64_t row = int64_t{tile_.slots[i]} * p.kv_heads + block.kv_head;
      add_scaled(cache + row * width, tile_grads_.row(i), width, 1.f);
    }
  }

  Scorer scorer_;
  KeyTile tile_;
  LaneRows output_grads_;
  Matrix query_grads_;
  Matrix tile_grads_;
  alignas(64) float score_grads_[kTileKeys * kBlockLanes];
  float lse_[kBlockLanes];
  float delta_[kBlockLanes];  // the output's dot product with its gradient
  float ones_[kBlockLanes];
};

// `copies` zeroed arrays of sums for a gradient of `count` elements, which are added up at the end.
class Accumulator {
 public:
  Accumulator(Resources& on, Format format, void* target, int64_t count, int copies)
      : format_(format), target_(target), count_(count), copies_(copies) {
    const bool in_place = format == Format::kFloat32 && copies == 1;
    sums_ = static_cast<float*>(in_place ? target : on.scratch(count * copies * sizeof(float)));
    for_ranges(on, count * copies, 16 * kGrain,
               [&](int64_t begin, int64_t end) { std::fill(sums_ + begin, sums_ + end, 0.f); });
  }

  float* copy(int index) const { return sums_ + index * count_; }

  void write(const Primitives& simd, Resources& on) const {
    if (sums_ == target_) return;
    for_ranges(on, count_, kGrain, [&](int64_t begin, int64_t end) {
      const int size = static_cast<int>(end - begin);
      for (int i = 1; i < copies_; ++i) add_scaled(sums_ + begin, copy(i) + begin, size, 1.f);
      write_floats(simd, format_, target_, begin, size, sums_ + begin);
    });
  }

 private:
  Format format_;
  void* target_;
  int64_t count_;
  int copies_;
  float* sums_;
};

}  // namespace

void backward(const Primitives& simd, const GradProblem& grad, Resources& on) {
  const Problem& p = grad.forward;
  const int stripes = ceil_div(kLeastTasks, p.kv_heads);
  const int64_t query_rows = int64_t{p.lengths.tokens} * p.heads;
  const int64_t cache_rows = int64_t{p.paging.slots} * p.kv_heads;
  const Accumulator query(on, p.format, grad.query_grad, query_rows * p.head_size, stripes);
  const Accumulator key(on, p.format, grad.key_grad, cache_rows * p.head_size, 1);
  const Accumulator value(on, p.format, grad.value_grad, cache_rows * p.value_size, 1);

  on.parallel_for(p.kv_heads * stripes, [&](size_t task) {
    const int head = static_cast<int>(task) / stripes, stripe = static_cast<int>(task) % stripes;
    const auto is_own_slot = [&](int slot) { return slot / kStripeSlots % stripes == stripe; };
    const Sums sums = {query.copy(stripe), key.copy(0), value.copy(0)};
    for (int b = 0; b < p.lengths.batch; ++b) {
      const Sequence s = read_lengths(p, b);
      for (int64_t first = 0; first < pair_count(p, s); first += kBlockLanes) {
        thread_workspace<Worker>().run(simd, grad, Block(p, s, head, first), sums, is_own_slot);
      }
    }
  });
  for (const Accumulator& sums : {query, key, value}) sums.write(simd, on);
}

}  // namespace ortops::cpu
