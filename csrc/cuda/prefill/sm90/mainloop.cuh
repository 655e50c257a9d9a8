// The math warps of prefill_sm90.cu. Each warpgroup owns 64 rows, and they take turns at the tensor
// cores: one finds a tile's exponentials during another's two products.
//
// With short tiles a block has one item of 64 rows, and its second warpgroup assists the first.
#pragma once

#include "cuda/common/gemm_sm90.cuh"
#include "cuda/prefill/sm90/block.cuh"
#include "cuda/prefill/sm90/epilogue.cuh"

namespace ortops::cuda {

template <class Block>
struct Consumer : Block {
  using T = typename Block::T;
  using Block::is_whole, Block::first_key_of, Block::end_of, Block::output_tile,
      Block::wait_for_claim, Block::for_each_claim;
  using Block::kIsShort, Block::kHasQueryProducer, Block::kHasMover, Block::kBorrowsStages,
      Block::kPingPongBarrier, Block::kGroupBarrier, Block::kHeadDim, Block::kValueDim,
      Block::kRows, Block::kKeys, Block::kGroups;
  using Block::p, Block::work, Block::scheduler, Block::tiles, Block::barriers;

  static constexpr int kStagedRows = kRows / kGroups / 4;  // of Q, by a math warp
  // Without this, new maxima are found in the wait for the product with V. Wider heads lack the
  // registers, and a short tile has no other warpgroup to fill that wait.
  static constexpr bool kTriesOldMaxima = kHeadDim <= 128 && !kIsShort;
  using Rows = Softmax<T, kKeys>;

  ORTOPS_DEVICE static void pingpong_wait(int group) {
    if (!kIsShort) ptx::sync_barrier(kPingPongBarrier + group, 2 * ptx::kWarpgroup);
  }

  ORTOPS_DEVICE static void pingpong_arrive(int group) {
    if (kIsShort) return;
    ptx::arrive_at_barrier(kPingPongBarrier + (group + 1 == kGroups ? 0 : group + 1),
                           2 * ptx::kWarpgroup);
  }

  // The list begins with the first sequence's tiles, if that is a prompt. No rows means no guess.
  ORTOPS_DEVICE Assignment guess_first_claim() const {
    ptx::drop_stale_lines();
    Sequence s;
    if (p.lengths.batch == 1 && p.angles_by_token) {
      s.queries = p.lengths.tokens;  // seldom wrong, and this Q needs no other length
    } else if (p.lengths.batch > 0) {
      s = read_lengths(p, 0);
    }
    const int count = tile_count(p, s.queries, kRows);
    const WorkIndex item = work_index(work, scheduler.likely_first_item(), count);
    if (item.kv_head >= p.kv_heads) return {};
    return {{nth_tile(p, s, kRows, count, item.tile)}, item.kv_head};
  }

  // The previous kernel has waited for all that Q needs, so the first one comes meanwhile.
  ORTOPS_DEVICE Assignment copy_guessed_queries(int warp) {
    const Assignment guess = guess_first_claim();
    if (guess.tile.rows > 0)
      copy_queries<kStagedRows>(p, guess.tile, guess.kv_head, warp * kStagedRows, tiles.rows[0]);
    return guess;
  }

  // Waits for a claim and stages a math warp's rows of its Q; false after the last item. `claim` is
  // the one whose rows are on their way, if any. For the first item that is a guess, and a wrong
  // one has still fetched the code, which takes longer than running it.
  ORTOPS_DEVICE bool load_own_queries(unsigned n, int first_row, Assignment claim) {
    const auto wait_for_angles = [&] {
      if (work.gathered_in_prepare) ptx::wait_for_previous_kernel();
    };
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      if (claim.tile.rows > 0) {
        const typename Block::Transform transform(p);
        transform.template finish<kStagedRows>(claim.tile, first_row, tiles.rows[n],
                                               wait_for_angles);
      }
      if (!is_guess) return true;
      if (kHasQueryProducer) barriers.staged.arrive();
      if (!wait_for_claim(n)) return false;
      if (claim.tile.rows > 0 && claim.has_rows_of(barriers.claims[n])) return true;
      claim = barriers.claims[n];
      copy_queries<kStagedRows>(p, claim.tile, claim.kv_head, first_row, tiles.rows[n]);
    }
  }

  // The assistant has staged half of Q. It finds the gate's sigmoids, in the rows that Q leaves
  // free, and takes the output.
  ORTOPS_DEVICE void assist(int first_row) {
    const auto& [tile, kv_head] = barriers.claims[0];
    auto& rows = tiles.rows[0];
    if (p.gate.data) {
      copy_rows<16>(RowPlaces(p, p.gate, tile, kv_head, first_row), p.value_size, kRows + first_row,
                    rows);
      squash_rows<T>(rows, kRows + first_row);
    }
    barriers.rows.consumer_wait(0);
    store_rows(p, tile, kv_head, first_row, rows, [&](auto& share, int row, int i) {
      if (p.gate.data) share.template multiply<T>(share.read(rows, kRows + row, i));
    });
  }

  ORTOPS_DEVICE void attend(int warp, Assignment guess) {
    const int group = warp / 4, first_row = warp * 16;
    const float factor = Rows::factor_of(p);
    unsigned use = 0;

    if constexpr (kIsShort) {
      if (!load_own_queries(0, warp * kStagedRows, guess)) return;
      ptx::fence_async_proxy();
      ptx::sync_barrier(kPingPongBarrier, 2 * ptx::kWarpgroup);
      if (group == 1) return assist(first_row - kRows);
    }
    if (kHasQueryProducer) load_own_queries(0, first_row, guess);
    if (group == kGroups - 1) pingpong_arrive(group);
    const auto next_claim = [&](unsigned n) {
      return kIsShort || kHasQueryProducer ? wait_for_claim(n)
                                           : load_own_queries(n, first_row, guess);
    };
    for_each_claim(next_claim, [&](const Assignment& claim, unsigned n) {
      const RowTile& tile = claim.tile;
      if (kHasQueryProducer && n > 0) {
        barriers.rows.consumer_wait(n);
      } else if (!kIsShort) {  // the warpgroup has staged this Q
        ptx::fence_async_proxy();
        ptx::sync_barrier(kGroupBarrier + group, ptx::kWarpgroup);
      }

      Rows rows;
      float output[kValueDim / 8][4] = {};
      typename Rows::Scores scores;
      typename Rows::Probabilities weights;
      KeyBits<kKeys> visible;
      float rescale[2];
      int key = uniform(first_key_of(tile));
      const int end = uniform(end_of(tile));
      const auto start_scores = [&] {
        barriers.keys.consumer_wait(use);
        pingpong_wait(group);
        // Keeps the compiler from hoisting Q's descriptors, which a wide head would spill.
        const int zero = use >> 31;
        issue_qk<T>(scores, tiles.rows[n], group * 64 + zero, tiles.keys[use]);
      };
      const auto value_use = [&] { return use - 1 - (kBorrowsStages ? n * kGroups : 0); };
      const auto start_output = [&] {
        barriers.values.consumer_wait(value_use());
        issue_pv<T>(output, weights, tiles.values[value_use()]);
      };
      const auto finish_scores = [&](auto later_products) {
        visible = lane_index() == 0 ? barriers.visible[use] : KeyBits<kKeys>{};
        ptx::wgmma_wait<later_products.value>();
        ptx::pin(scores);
        barriers.keys.release(use);
      };
      // ptxas must see a wait on every path, also where no product is pending.
      const auto finish_output = [&](bool is_pending = true) {
        ptx::wgmma_wait<0>();
        ptx::pin(output);
        if (is_pending) barriers.values.release(value_use());
      };
      const auto next_tile = [&] { return ++use, (key += kKeys) < end; };
      // Leaves the product with the previous V pending.
      const auto score_tile = [&] {
        start_scores();
        start_output();
        pingpong_arrive(group);
        finish_scores(Int<1>{});
      };
      const auto find_maxima = [&] {
        Rows::cap(p, scores);
        rows.mask(key, visible, scores);
        return rows.update_row_max(scores, factor, rescale);
      };
      const auto weigh_anew = [&](bool is_pending) {
        const bool raised = find_maxima();
        finish_output(is_pending);
        if (raised) scale_rows(output, rescale);
        rows.exponentiate(scores, factor, weights);
      };

      start_scores();
      pingpong_arrive(group);
      rows.start(p, tile, first_row);
      finish_scores(Int<0>{});
      if constexpr (kTriesOldMaxima) {
        // The first tile and the exceptions share one copy of the code, which then stays cached.
        for (bool is_weighed = false, is_pending = false;;) {
          if (!is_weighed) weigh_anew(is_pending);
          if (!next_tile()) break;
          score_tile();
          is_pending = !rows.sees_all(key, visible) | (p.softcap > 0.f);
          if (!is_pending) finish_output();
          is_weighed = !is_pending && rows.try_exponentiate(scores, factor, weights);
        }
      } else {
        find_maxima();
        rows.exponentiate(scores, factor, weights);
        while (next_tile()) {
          score_tile();
          weigh_anew(true);
        }
      }

      auto& target = output_tile(group, use);
      start_output();
      if (kHasQueryProducer) barriers.rows.release(n);
      float factors[2];
      rows.finish(p, tile, claim.kv_head, first_row, factors);
      const bool has_next = !kIsShort && wait_for_claim(n + 1);
      if constexpr (!kHasQueryProducer) {
        // Q is about to be overwritten: by the next one, or by a short tile's output.
        ptx::sync_barrier(kGroupBarrier + group, ptx::kWarpgroup);
        const Assignment& next = barriers.claims[n + 1];
        if (has_next)
          copy_queries<kStagedRows>(p, next.tile, next.kv_head, first_row, tiles.rows[n + 1]);
        // With a wait in each branch, nvcc 13.0 would keep a wide head's output in memory.
        finish_output();
      }
      if (kHasMover) barriers.ready[group].wait(n);
      const auto finish_late = [&] {
        if (kHasQueryProducer) finish_output();
      };
      const int own_row = unsigned(first_row) % 64;
      if (kIsShort || !p.gate.data) {
        finish_late();
        deposit_matrices<T>(output, factors, target, own_row);
      } else {
        deposit_gated<T>(output, factors, target, own_row, finish_late);
      }
      if (kIsShort) return barriers.rows.full_barrier(0).arrive();
      if (!has_next || !is_whole(tile, group))
        store_rows(p, tile, claim.kv_head, first_row, target);
      ptx::fence_async_proxy();
      barriers.vacated[group].arrive();
      if (kBorrowsStages) use += kGroups;
      if (!kHasQueryProducer) guess = has_next ? barriers.claims[n + 1] : Assignment{};
    });

    if (group == 0) pingpong_wait(group);  // leaves no arrival behind
  }
};

}  // namespace ortops::cuda
