// The backward pass on tensor cores, with probabilities recomputed from the log-sum-exp.
//
// One kernel serves both directions. A block keeps a tile of one side, rows (Q, dO) or keys (K, V),
// and streams the other side past it. With rows kept it finds dQ; with keys kept, dK and dV, from
// the transposed GEMMs. That computes the scores twice, and in return nothing is summed across
// blocks except the gradients of cache blocks that sequences share.
#pragma once

#include "cuda/backward/gradients.cuh"
#include "cuda/common/smem_tile.cuh"
#include "cuda/common/softmax.cuh"

namespace ortops::cuda::backward {

constexpr int kThreads = 128;

enum Wanted { kQueryGrad = 0, kKeyGrad = 1, kValueGrad = 2 };

template <class T, class Gemm, int kHeadDim, int kWanted>
struct Backward {
  static constexpr bool kKeepsKeys = kWanted != kQueryGrad;
  static constexpr bool kWantsFirst = kWanted != kValueGrad;
  static constexpr bool kWantsSecond = kWanted & kValueGrad;
  using Scores = float[kTile / 8][4];
  using Operand = Probabilities<T, kTile>;

  // Q and dO, or K and V.
  struct Side {
    Tile<T, kTile, kHeadDim> first, second;
  };

  // The second stage, where there is room for one, follows.
  struct Shared {
    RowStats stats[2][kTile];
    int slots[2][kTile];
    Side kept, streamed;
  };

  static constexpr bool kMayHaveTwoStages = kHeadDim <= 128;
  static constexpr int kSmemBytes = smem_bytes(kHeadDim, 1);

  const Params& p;
  const Gradients& grads;
  Shared& shared;
  Sequence s;
  int kv_head;
  bool has_two_stages;

  ORTOPS_DEVICE Side& streamed_side(int stage) const { return (&shared.streamed)[stage]; }

  // Calls locate(i) for the two sources of each of this thread's rows i of the tile.
  template <class Locate>
  ORTOPS_DEVICE void load(Side& side, Locate locate) const {
    const int chunk = threadIdx.x % 8;
#pragma unroll
    for (int first = 0; first < kTile; first += kThreads / 8) {
      const int i = first + threadIdx.x / 8;
      const T* sources[2];
      const bool valid = locate(i, sources);
#pragma unroll
      for (int slab = 0; slab < side.first.kSlabs; ++slab) {
        const int offset = side.first.offset(i, slab * 8 + chunk),
                  channel = slab * side.first.kSlabColumns + chunk * 8;
        ptx::copy_async(side.first.address() + offset, sources[0] + channel,
                        valid && channel < p.head_size);
        ptx::copy_async(side.second.address() + offset, sources[1] + channel,
                        valid && channel < p.value_size);
      }
    }
    ptx::commit_copies();
  }

  ORTOPS_DEVICE void load_rows(Side& side, int stage, int first_row) const {
    load(side, [&](int i, const T*(&sources)[2]) {
      const bool valid = first_row + i < s.queries * p.group_size;
      const RowPlace place = place_of(p, kv_head, valid ? first_row + i : 0);
      const int64_t row = int64_t{s.first_token + place.query} * p.heads + place.head;
      sources[0] = static_cast<const T*>(p.query.data) + row * p.head_size;
      sources[1] = static_cast<const T*>(grads.output) + row * p.value_size;
      if (threadIdx.x % 8 == 0)
        ptx::copy_async(ptx::shared_address(&shared.stats[stage][i]), grads.stats + row, valid);
      return valid;
    });
  }

  ORTOPS_DEVICE void load_keys(Side& side, int stage, int first_key, KeyRange keys) const {
    load(side, [&](int i, const T*(&sources)[2]) {
      const int slot = keys.contains(first_key + i) ? slot_of(p, s, first_key + i) : kNoSlot;
      sources[0] = reinterpret_cast<const T*>(p.key.row(max(slot, 0), kv_head));
      sources[1] = reinterpret_cast<const T*>(p.value.row(max(slot, 0), kv_head));
      if (threadIdx.x % 8 == 0) shared.slots[stage][i] = slot;
      return slot != kNoSlot;
    });
  }

  // The kept tile starts at `kept`; the streamed ones cover `others`. `keys` are those in use.
  ORTOPS_DEVICE void run(int kept, KeyRange others, KeyRange keys) const {
    const auto load_streamed = [&](int stage, int first) {
      kKeepsKeys ? load_rows(streamed_side(stage), stage, first)
                 : load_keys(streamed_side(stage), stage, first, keys);
    };
    kKeepsKeys ? load_keys(shared.kept, 0, kept, keys) : load_rows(shared.kept, 0, kept);
    KeyBlocks block(others, kTile, 1);
    if (has_two_stages && block) load_streamed(0, block.first_key());

    const int own = threadIdx.x / 32 * 16 + lane_index() / 4, other = lane_index() % 4 * 2;
    float first_grad[1][kHeadDim / 8][4] = {}, second_grad[1][kHeadDim / 8][4] = {};
    for (int stage = 0; block; ++block, stage ^= has_two_stages) {
      const int first = block.first_key();
      if (!has_two_stages) {
        __syncthreads();
        load_streamed(0, first);
      }
      ptx::wait_for_copies<0>();
      Gemm::publish();
      if (has_two_stages && block + 1) load_streamed(stage ^ 1, first + kTile);

      const Side& streamed = streamed_side(stage);
      Scores scores[1], ds_tile[1] = {};
      Gemm::template qk<T>(scores, shared.kept.first, streamed.first);
      if (kWantsFirst) Gemm::template qk<T>(ds_tile, shared.kept.second, streamed.second);
      Gemm::wait(scores[0], ds_tile[0]);

      const auto differentiate = [&](auto cap) {
#pragma unroll
        for (int e = 0; e < kTile / 2; ++e) {
          const int a = own + e / 2 % 2 * 8, b = other + e / 4 * 8 + e % 2;
          const RowStats row = kKeepsKeys ? shared.stats[stage][b] : shared.stats[0][a];
          const int slot = kKeepsKeys ? shared.slots[0][a] : shared.slots[stage][b];
          const int key = kKeepsKeys ? kept + a : first + b;
          float &score = scores[0][e / 4][e % 4], &ds = ds_tile[0][e / 4][e % 4];
          const bool visible = (slot != kNoSlot) & row.sees(key);
          const float2 result = probability_and_ds(p, row, visible, score, ds, cap(score));
          score = result.x;
          ds = result.y;
        }
      };
      if (p.softcap > 0.f) {
        differentiate([&](float dot) { return ptx::tanh(dot * __fdividef(p.scale, p.softcap)); });
      } else {
        differentiate([](float) { return 0.f; });
      }

      Operand ds_operand[1], weights[1];
      ds_operand[0].assign(ds_tile[0]);
      weights[0].assign(scores[0]);
      if (kWantsFirst) Gemm::template pv<T>(first_grad, ds_operand, streamed.first);
      if (kWantsSecond) Gemm::template pv<T>(second_grad, weights, streamed.second);
      Gemm::wait(kWantsFirst ? first_grad[0] : second_grad[0],
                 kWantsSecond ? second_grad[0] : first_grad[0]);
    }
    ptx::wait_for_copies<0>();
    __syncthreads();

    if constexpr (kKeepsKeys) {
      if (kWantsFirst) add_to_cache(grads.key, p.head_size, first_grad[0], p.scale);
      if (kWantsSecond) add_to_cache(grads.value, p.value_size, second_grad[0], p.output_scale);
    } else {
      for_each_pair(first_grad[0], p.head_size, [&](int i, int channel, float x, float y) {
        if (kept + i >= s.queries * p.group_size) return;
        const RowPlace place = place_of(p, kv_head, kept + i);
        const int64_t row = int64_t{s.first_token + place.query} * p.heads + place.head;
        static_cast<uint32_t*>(grads.query)[(row * p.head_size + channel) / 2] =
            pack<T>(x * p.scale, y * p.scale);
      });
    }
  }

  template <class Visit>
  ORTOPS_DEVICE static void for_each_pair(const float (&grad)[kHeadDim / 8][4], int width,
                                          Visit visit) {
#pragma unroll
    for (int e = 0; e < kHeadDim / 4; ++e) {
      const int i = e / (kHeadDim / 8), n = e % (kHeadDim / 8);
      if (n * 8 >= width) continue;
      visit(threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * i, n * 8 + lane_index() % 4 * 2,
            grad[n][2 * i], grad[n][2 * i + 1]);
    }
  }

  ORTOPS_DEVICE void add_to_cache(float* target, int width, const float (&grad)[kHeadDim / 8][4],
                                  float factor) const {
    for_each_pair(grad, width, [&](int i, int channel, float x, float y) {
      const int slot = shared.slots[0][i];
      if (slot == kNoSlot) return;
      float* pair = target + (int64_t{slot} * p.kv_heads + kv_head) * width + channel;
      atomicAdd(pair, x * factor);
      atomicAdd(pair + 1, y * factor);
    });
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                    const __grid_constant__ Gradients grads, int stages) {
  ptx::begin_kernel();
  auto& shared = shared_storage<typename Kernel::Shared, Kernel::kSmemBytes>();
  const bool has_two_stages = Kernel::kMayHaveTwoStages && stages == 2;
  if constexpr (Kernel::kKeepsKeys) {
    const int kv_head = blockIdx.x % p.kv_heads, rank = blockIdx.x / p.kv_heads;
    const Sequence s = read_lengths(p, rank / grads.key_tiles);
    const int first_key = rank % grads.key_tiles * kTile;
    const KeyRange keys = keys_in_use(p, s);
    if (s.queries == 0 || first_key >= keys.end || first_key + kTile <= keys.begin) return;
    const KeyRange queries = queries_that_see(p, s, {first_key, first_key + kTile});
    const KeyRange rows{queries.begin * p.group_size, queries.end * p.group_size};
    Kernel{p, grads, shared, s, kv_head, has_two_stages}.run(first_key, rows, keys);
  } else {
    const WorkTile tile = work_tile(work, blockIdx.x, work.counters->tiles);
    if (tile.kv_head >= p.kv_heads) return;
    Kernel{p, grads, shared, tile.sequence, tile.kv_head, has_two_stages}.run(tile.first_row,
                                                                              tile.keys, tile.keys);
  }
}

template <class Gemm>
void launch_on(const Params& p, const WorkList& work, const Gradients& grads, const Context& on) {
  const int stages = stages_for(p, on.device);
  with_type(p.format, [&](auto type) {
    with_constant<64, 128, 256>(padded_head_dim(widest(p)), [&](auto head_dim) {
      constexpr int kHeadDim = head_dim.value;
      const auto find = [&](auto wanted, int tiles) {
        launch(backward_kernel<Backward<decltype(type), Gemm, kHeadDim, wanted.value>>,
               {dim3(tiles * p.kv_heads), kThreads, smem_bytes(kHeadDim, stages)}, on, p, work,
               grads, stages);
      };
      const int key_tiles = p.lengths.batch * grads.key_tiles;
      if constexpr (kHeadDim <= 128) {
        find(Int<kKeyGrad | kValueGrad>{}, key_tiles);
      } else {  // the registers hold one gradient
        find(Int<kKeyGrad>{}, key_tiles);
        find(Int<kValueGrad>{}, key_tiles);
      }
      find(Int<kQueryGrad>{}, work.max_tiles);
    });
  });
}

}  // namespace ortops::cuda::backward
