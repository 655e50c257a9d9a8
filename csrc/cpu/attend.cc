// The forward pass: online softmax over tiles of keys, a task for each block of queries.
//
// A sequence with a single block also splits its keys, so that decoding keeps many threads busy.
// The cuts depend on that sequence alone, never on the batch or the number of threads, so results
// are always batch invariant.
#include "cpu/steps.h"
#include "cpu/tiles.h"

namespace ortops::cpu {
namespace {

constexpr int kLeastSplitKeys = 512;
constexpr int kTasksPerSplitSequence = 32;

struct Task {
  Block block;
  KeyRange keys;
  int split = 0;
  int splits = 1;
  size_t partial = 0;  // with splits: where its `Partial` starts in their buffer
};

// The softmax of each lane over some keys, not yet normalized.
struct Partial {
  float* peak;
  float* sum;
  float* weighted;  // (lanes, stride)
  int stride;

  float* row(int lane) const { return weighted + lane * stride; }

  static size_t floats(const Problem& p, const Block& block) {
    return block.lanes * (2 + p.value_size);
  }
  static Partial at(float* start, const Problem& p, const Block& block) {
    return {start, start + block.lanes, start + 2 * block.lanes, p.value_size};
  }
};

struct Plan {
  std::vector<Task> tasks;
  std::vector<size_t> merges;  // the first task of each block with splits
  size_t partial_floats = 0;
};

Plan make_plan(const Problem& p) {
  Plan plan;
  for (int b = 0; b < p.lengths.batch; ++b) {
    const Sequence s = read_lengths(p, b);
    const int64_t blocks = ceil_div<int64_t>(pair_count(p, s), kBlockLanes);
    const int most_splits =
        blocks > 1 || p.scores.data ? 1 : ceil_div(kTasksPerSplitSequence, p.kv_heads);
    for (int head = 0; head < p.kv_heads; ++head) {
      // The last block of a causal prompt is the longest, so it starts first.
      for (int64_t index = blocks - 1; index >= 0; --index) {
        const Block block(p, s, head, index * kBlockLanes);
        const KeyRange keys = block.keys(p);
        const int64_t count = keys.end - keys.begin;
        const int splits = std::clamp<int>(count / kLeastSplitKeys, 1, most_splits);
        const auto cut = [&](int split) {
          return keys.begin + static_cast<int>(count * split / splits);
        };
        if (splits > 1) plan.merges.push_back(plan.tasks.size());
        for (int split = 0; split < splits; ++split) {
          plan.tasks.push_back(
              {block, {cut(split), cut(split + 1)}, split, splits, plan.partial_floats});
          if (splits > 1) plan.partial_floats += Partial::floats(p, block);
        }
      }
    }
  }
  return plan;
}

// Normalizes, scales and gates each lane, and writes its output and log-sum-exp.
void finish(const Primitives& simd, const Problem& p, const Block& block, const Partial& state) {
  const int width = p.value_size;
  for (int lane = 0; lane < block.lanes; ++lane) {
    const float sum = state.sum[lane];
    const int64_t index = block.index(p, lane);
    if (p.lse) p.lse[index] = state.peak[lane] + std::log(sum);
    // Floats need no conversion, so they are finished in the output itself.
    const bool in_place = p.output_format == Format::kFloat32;
    float* row = in_place ? static_cast<float*>(p.output) + index * width : state.row(lane);
    if (sum == 0.f) {
      std::fill_n(row, width, 0.f);
    } else {
      simd.scale(row, state.row(lane), width, p.output_scale / sum);
    }
    if (p.gate.data) {
      float gate[kMaxWidth];
      read_floats(simd, p.query_format, p.gate.data,
                  p.gate.index(block.token(lane), block.head(lane)), width, gate);
      const float scale = p.query_code_scale ? *p.query_code_scale : 1.f;
      for (int i = 0; i < width; ++i) row[i] /= 1.f + std::exp(-scale * gate[i]);
    }
    if (const float* scale = p.output_code_scale) {
      for (int i = 0; i < width; ++i) row[i] = *scale == 0.f ? 0.f : row[i] / *scale;
    }
    if (!in_place) write_floats(simd, p.output_format, p.output, index * width, width, row);
  }
}

class Worker {
 public:
  void run(const Primitives& simd, const Problem& p, const Task& task, float* partials) {
    const Block& block = task.block;
    scorer_.start(simd, p, block);
    for (int lane = 0; lane < block.lanes; ++lane) {
      prefetch(p.output_format, p.output, block.index(p, lane) * p.value_size, p.value_size);
    }
    // A sink is one more key, with a zero value, of the first split.
    for (int lane = 0; lane < padded(block.lanes); ++lane) {
      peak_[lane] = task.split == 0 && lane < block.lanes ? p.sink(block.head(lane)) : -INFINITY;
      sum_[lane] = peak_[lane] == -INFINITY ? 0.f : 1.f;
    }
    weighted_.reshape(block.lanes, p.value_size);

    const auto softmax = block.lanes == 1 ? simd.softmax_one_lane : simd.softmax;
    bool is_first = true;
    for (KeyRange rest = task.keys; tile_.take(p, block.s, rest);) {
      const Scores weights = scorer_.score(simd, p, block, tile_);
      softmax(weights, peak_, sum_, keep_);
      add_weighted_rows(simd, block, weights, scorer_.values(p).rows(), p.value_size,
                        is_first ? nullptr : keep_, weighted_);
      is_first = false;
    }
    if (is_first) weighted_.fill(0.f);

    if (task.splits > 1) return save(p, block, Partial::at(partials + task.partial, p, block));
    finish(simd, p, block, {peak_, sum_, weighted_.data(), weighted_.stride()});
    if (p.scores.data) write_scores(simd, p, task);
  }

 private:
  void save(const Problem& p, const Block& block, const Partial& target) const {
    std::copy_n(peak_, block.lanes, target.peak);
    std::copy_n(sum_, block.lanes, target.sum);
    for (int lane = 0; lane < block.lanes; ++lane) {
      std::copy_n(weighted_.row(lane), p.value_size, target.row(lane));
    }
  }

  // A second pass, since a probability needs its whole row.
  void write_scores(const Primitives& simd, const Problem& p, const Task& task) {
    const Block& block = task.block;
    for (KeyRange rest = task.keys; tile_.take(p, block.s, rest);) {
      const Scores scores = scorer_.score(simd, p, block, tile_);
      for (int lane = 0; lane < block.lanes; ++lane) {
        const int64_t row = p.scores.index(block.s.index, block.head(lane), block.query(lane));
        for (int i = 0; i < tile_.count; ++i) {
          if (!scorer_.sees(lane, tile_.keys[i])) continue;
          float x = scores.data[i * scores.lanes + lane];
          if (p.scores_are_probabilities) {
            x = sum_[lane] == 0.f ? 0.f : std::exp(x - peak_[lane]) / sum_[lane];
          }
          store(p.format, p.scores.data, row + block.s.origin + tile_.keys[i], x);
        }
      }
    }
  }

  Scorer scorer_;
  KeyTile tile_;
  Matrix weighted_;
  float peak_[kBlockLanes];
  float sum_[kBlockLanes];
  float keep_[kBlockLanes];
};

// Folds the splits of a block into the first one's partial, in order.
void merge_splits(const Primitives& simd, const Problem& p, const Task* tasks, float* partials) {
  const Block& block = tasks->block;
  const auto partial = [&](int split) {
    return Partial::at(partials + tasks[split].partial, p, block);
  };
  const Partial total = partial(0);
  for (int split = 1; split < tasks->splits; ++split) {
    const Partial next = partial(split);
    for (int lane = 0; lane < block.lanes; ++lane) {
      if (next.sum[lane] == 0.f) continue;
      const float peak = std::max(total.peak[lane], next.peak[lane]);
      const float keep = std::exp(total.peak[lane] - peak), add = std::exp(next.peak[lane] - peak);
      float* row = total.row(lane);
      const float* other = next.row(lane);
      for (int i = 0; i < p.value_size; ++i) row[i] = keep * row[i] + add * other[i];
      total.sum[lane] = keep * total.sum[lane] + add * next.sum[lane];
      total.peak[lane] = peak;
    }
  }
  finish(simd, p, block, total);
}

// Clears what no task writes: masked scores, and tokens that belong to no sequence.
void clear_unowned(const Problem& p) {
  const int64_t token_bytes = bytes_of(p.output_format, int64_t{p.heads} * p.value_size);
  const auto clear = [&](int64_t begin, int64_t end) {
    std::fill_n(static_cast<uint8_t*>(p.output) + begin * token_bytes, (end - begin) * token_bytes,
                0);
    if (p.lse) std::fill(p.lse + begin * p.heads, p.lse + end * p.heads, -INFINITY);
  };
  int done = 0;
  for (int b = 0; b < p.lengths.batch; ++b) {
    const Sequence s = read_lengths(p, b);
    clear(done, s.first_token);
    done = s.first_token + s.queries;
  }
  clear(done, p.lengths.tokens);
  if (!p.scores.data) return;
  memset(p.scores.data, 0,
         bytes_of(p.format, int64_t{p.lengths.tokens} * p.heads * p.scores.width));
}

}  // namespace

void attend(const Primitives& simd, const Problem& p, Resources& on) {
  clear_unowned(p);
  const Plan plan = make_plan(p);
  auto* partials = static_cast<float*>(on.scratch(plan.partial_floats * sizeof(float)));
  on.parallel_for(plan.tasks.size(), [&](size_t index) {
    thread_workspace<Worker>().run(simd, p, plan.tasks[index], partials);
  });
  for_ranges(on, plan.merges.size(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      merge_splits(simd, p, &plan.tasks[plan.merges[i]], partials);
  });
}

}  // namespace ortops::cpu
