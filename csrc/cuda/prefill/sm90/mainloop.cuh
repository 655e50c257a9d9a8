// The consumers. Each warpgroup owns 64 rows, and they play ping-pong with the tensor cores: one
// finds a block's exponentials during another's two GEMMs.
#pragma once

#include "cuda/common/gemm_sm90.cuh"
#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/sm90/block.cuh"
#include "cuda/prefill/sm90/tma_store.cuh"

namespace ortops::cuda::sm90 {

template <class Block>
class Consumer {
 public:
  ORTOPS_DEVICE Consumer(const Block& block, const OutputMap& output, int warp)
      : block_(block),
        output_(output),
        p_(block.p),
        barriers_(block.barriers),
        group_(warp / 4),
        first_row_(warp * 16) {}

  // `loading` is the tile whose Q is on its way, if any. At first that is a guess.
  ORTOPS_DEVICE void run(WorkTile loading) {
    if (Block::kHasQueryProducer) load_own_queries(0, loading);
    if (group_ == Block::kConsumers - 1) pingpong_arrive();
    for (unsigned n = 0;
         Block::kHasQueryProducer ? block_.has_work(n) : load_own_queries(n, loading); ++n) {
      const WorkTile& tile = barriers_.work_tiles[n];
      if (Block::kHasQueryProducer && n > 0) {
        barriers_.queries.consumer_wait(n);
      } else {
        sync_warpgroup();
      }
      if (uniform(tile.rows) > group_ * kWarpgroupRows) {
        loading = attend(tile, n) ? barriers_.work_tiles[n + 1] : WorkTile{};
      } else {
        skip(tile, n);
        loading = {};
      }
      barriers_.work.consumer_release(n);
    }
    if (group_ == 0) pingpong_wait();  // leaves no arrival behind
    if (Block::kStagesOutput) ptx::wait_for_tma_stores();
  }

 private:
  using T = typename Block::T;
  using Operand = typename Block::Operand;
  static constexpr int kKeys = Block::kKeys;
  using Softmax = OnlineSoftmax<T, kKeys, Operand>;
  // The softmax limits narrow heads, so they look for new maxima only when the old ones fail. Wider
  // heads lack the registers for that, and e4m3 the range.
  static constexpr bool kTriesOldMaxima = Block::kHeadDim <= 128 && !Block::kIsFp8;

  // Says whether it has started to load the next tile's Q.
  ORTOPS_DEVICE bool attend(const WorkTile& tile, unsigned n) {
    typename Softmax::Scores s;
    Probabilities<Operand, kKeys> p;
    float o[Block::kValueDim / 8][4] = {};
    KeyBlocks keys = key_blocks(tile);

    issue_scores(s, n);
    pingpong_arrive();
    Softmax softmax(p_, tile, first_row_, row_scales(n));
    prefetch_gate<T>(p_, tile, first_row_);
    KeyBits<kKeys> visible = wait_for_scores<0>(s);

    // Each round turns S into P, and then issues the next block's S = Q K' and this one's O += P V.
    for (bool has_p = false, pv_in_flight = false;;) {
      if (!has_p) {
        float rescale[2];
        softmax.modify(s, keys.first_key(), visible);
        const bool rescales = softmax.update_row_max(s, rescale);
        wait_for_output(o, pv_in_flight);
        if (rescales) scale_rows(o, rescale);
        softmax.exponentiate(s);
        p.assign(s);
      }
      ++state_;
      if (!++keys) break;

      issue_scores(s, n);
      issue_output(o, p);
      pingpong_arrive();
      visible = wait_for_scores<1>(s);

      pv_in_flight = !kTriesOldMaxima || !softmax.is_plain(keys.first_key(), visible);
      if constexpr (kTriesOldMaxima) {
        if (!pv_in_flight) wait_for_output(o);
        has_p = !pv_in_flight && softmax.try_exponentiate(s, p);
      }
    }

    issue_output(o, p);
    float factors[2];
    softmax.finish(factors);
    const bool loads_next = release_queries(n);
    wait_for_output(o);

    epilogue(tile, o, factors);
    return loads_next;
  }

  template <class Output>
  ORTOPS_DEVICE void epilogue(const WorkTile& tile, Output& o, float (&factors)[2]) const {
    if constexpr (Block::kIsFp8) scale_output(p_, tile.kv_head, o, factors);
    apply_gate<T>(p_, tile, first_row_, tile.first_column, o);
    if constexpr (Block::kStagesOutput) {
      const bool is_box = output_.has_boxes && uniform(tile.rows) >= first_row_ + 16;
      if (!unlikely(!is_box))
        return store_output_by_tma(p_, output_, tile, first_row_, o, factors, block_.tiles.output);
    }
    using Store = std::conditional_t<Block::kIsFp8, StoreChunkOrCodes<T>, StoreChunk>;
    store_output<T, Store>(p_, tile, first_row_, tile.first_column, o, factors);
  }

  // A warpgroup without rows only keeps the barriers in step.
  ORTOPS_DEVICE void skip(const WorkTile& tile, unsigned n) {
    if (Block::kHasQueryProducer) barriers_.queries.consumer_release(n);
#pragma unroll 1
    for (KeyBlocks keys = key_blocks(tile); keys; ++keys, ++state_) {
      barriers_.keys.consumer_wait(state_);
      pingpong_wait();
      pingpong_arrive();
      barriers_.keys.consumer_release(state_);
      barriers_.values.consumer_wait(state_);
      barriers_.values.consumer_release(state_);
    }
  }

  ORTOPS_DEVICE KeyBlocks key_blocks(const RowTile& tile) const {
    return block_.key_blocks({uniform(tile.keys.begin), uniform(tile.keys.end)});
  }

  ORTOPS_DEVICE float2 row_scales(unsigned n) const {
    if constexpr (Block::kIsFp8) {
      const auto& scales = block_.tiles.row_scales[n];
      return {scales[lane_row(first_row_, 0)], scales[lane_row(first_row_, 1)]};
    } else {
      return {p_.scale, p_.scale};
    }
  }

  ORTOPS_DEVICE void issue_scores(typename Softmax::Scores& s, unsigned n) const {
    barriers_.keys.consumer_wait(state_);
    pingpong_wait();
    // Keeps the compiler from hoisting Q's descriptors, which a wide head would spill.
    const int zero = state_ >> 31;
    issue_qk(s, block_.query_operand(n), group_ * kWarpgroupRows + zero, block_.tiles.keys[state_]);
  }

  // kLater groups of wgmmas may stay in flight.
  template <int kLater>
  ORTOPS_DEVICE KeyBits<kKeys> wait_for_scores(typename Softmax::Scores& s) const {
    const KeyBits<kKeys> visible = lane_index() == 0 ? barriers_.visible[state_] : KeyBits<kKeys>{};
    ptx::wgmma_wait<kLater>();
    ptx::pin(s);
    barriers_.keys.consumer_release(state_);
    return visible;
  }

  // V is one block behind K.
  template <class Output>
  ORTOPS_DEVICE void issue_output(Output& o, const Probabilities<Operand, kKeys>& p) const {
    barriers_.values.consumer_wait(state_ - 1);
    issue_pv(o, p.steps, block_.tiles.values[state_ - 1]);
  }

  // ptxas must see a wait on every path, also where nothing is in flight.
  template <class Output>
  ORTOPS_DEVICE void wait_for_output(Output& o, bool in_flight = true) const {
    ptx::wgmma_wait<0>();
    ptx::pin(o);
    if (in_flight) barriers_.values.consumer_release(state_ - 1);
  }

  // After a tile's last Q K'. Without a Q producer, the next Q starts to load in this one's place.
  ORTOPS_DEVICE bool release_queries(unsigned n) const {
    if constexpr (Block::kHasQueryProducer) {
      barriers_.queries.consumer_release(n);
      return false;
    } else {
      const bool has_next = block_.has_work(n + 1);
      sync_warpgroup();
      if (has_next)
        block_.template start_queries<16>(barriers_.work_tiles[n + 1], first_row_, n + 1);
      return has_next;
    }
  }

  // Waits for work tile n, and finishes this warp's rows of its Q. False if there is no such tile.
  // A wrong guess has still fetched this code, which takes longer than running it.
  ORTOPS_DEVICE bool load_own_queries(unsigned n, WorkTile loading) const {
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      if (loading.rows > 0) block_.template finish_queries<16, 4>(loading, first_row_, n);
      if (!is_guess) return true;
      if (!block_.has_work(n)) return false;
      if (has_same_rows(loading, barriers_.work_tiles[n])) return true;
      loading = barriers_.work_tiles[n];
      block_.template start_queries<16>(loading, first_row_, n);
    }
  }

  ORTOPS_DEVICE static bool has_same_rows(const RowTile& a, const RowTile& b) {
    return (a.sequence.index == b.sequence.index) &
           (a.sequence.first_token == b.sequence.first_token) & (a.first_row == b.first_row) &
           (a.rows == b.rows) & (a.kv_head == b.kv_head);
  }

  ORTOPS_DEVICE void sync_warpgroup() const {
    ptx::sync_barrier(Block::kConsumerBarrier + group_, kWarpgroup);
  }

  // For this warpgroup's turn at the tensor cores.
  ORTOPS_DEVICE void pingpong_wait() const {
    ptx::sync_barrier(Block::kPingPongBarrier + group_, 2 * kWarpgroup);
  }

  ORTOPS_DEVICE void pingpong_arrive() const {
    const int next = group_ + 1 == Block::kConsumers ? 0 : group_ + 1;
    ptx::arrive_at_barrier(Block::kPingPongBarrier + next, 2 * kWarpgroup);
  }

  const Block& block_;
  const OutputMap& output_;
  const Params& p_;
  typename Block::Barriers& barriers_;
  const int group_, first_row_;
  unsigned state_ = 0;  // of the pipeline of K
};

}  // namespace ortops::cuda::sm90
