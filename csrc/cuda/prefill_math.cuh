// The math warps of prefill_sm90.cu. Each warpgroup owns 64 rows, and they take turns at the tensor
// cores: one finds a tile's exponentials during another's two products.
//
// With short tiles a block has one item of 64 rows, and its second warpgroup assists the first.
#pragma once

#include "cuda/prefill_block.cuh"
#include "cuda/products_sm90.cuh"
#include "cuda/tile_gate.cuh"

namespace ortops::cuda {

template <class Block>
struct MathWarps : Block {
  using T = typename Block::T;
  using Block::is_whole, Block::first_key_of, Block::end_of, Block::output_tile,
      Block::wait_for_claim, Block::for_each_claim;
  using Block::kIsShort, Block::kHasPorters, Block::kHasMover, Block::kBorrowsStages,
      Block::kTurnBarrier, Block::kGroupBarrier, Block::kWidth, Block::kValueWidth, Block::kRows,
      Block::kKeys, Block::kGroups;
  using Block::p, Block::prompts, Block::deal, Block::tiles, Block::signals;

  static constexpr int kStagedRows = kRows / kGroups / 4;  // of Q, by a math warp
  // Without this, new maxima are found in the wait for the product with V. Wider heads lack the
  // registers, and a short tile has no other warpgroup to fill that wait.
  static constexpr bool kTriesOldMaxima = kWidth <= 128 && !kIsShort;
  using Rows = Softmax<T, kKeys>;

  ORTOPS_DEVICE static void take_turn(int group) {
    if (!kIsShort) ptx::sync_barrier(kTurnBarrier + group, 2 * ptx::kWarpgroup);
  }

  ORTOPS_DEVICE static void pass_turn(int group) {
    if (kIsShort) return;
    ptx::arrive_at_barrier(kTurnBarrier + (group + 1 == kGroups ? 0 : group + 1),
                           2 * ptx::kWarpgroup);
  }

  // The list begins with the first sequence's tiles, if that is a prompt. No rows means no guess.
  ORTOPS_DEVICE Claim guess_first_claim() const {
    ptx::drop_stale_lines();
    Sequence s;
    if (p.lengths.batch == 1 && p.angles_by_token) {
      s.queries = p.lengths.tokens;  // seldom wrong, and this Q needs no other length
    } else if (p.lengths.batch > 0) {
      s = read_lengths(p, 0);
    }
    const int count = tile_count(p, s.queries, kRows);
    const Item item = item_at(prompts, deal.likely_first_item(), count);
    if (item.kv_head >= p.kv_heads) return {};
    return {{nth_tile(p, s, kRows, count, item.tile)}, item.kv_head};
  }

  // The previous kernel has waited for all that Q needs, so the first one comes meanwhile.
  ORTOPS_DEVICE Claim copy_guessed_queries(int warp) {
    const Claim guess = guess_first_claim();
    if (guess.tile.rows > 0)
      copy_queries<kStagedRows>(p, guess.tile, guess.kv_head, warp * kStagedRows, tiles.rows[0]);
    return guess;
  }

  // Waits for a claim and stages a math warp's rows of its Q; false after the last item. `claim` is
  // the one whose rows are on their way, if any. For the first item that is a guess, and a wrong
  // one has still fetched the code, which takes longer than running it.
  ORTOPS_DEVICE bool stage_own_queries(unsigned n, int first_row, Claim claim) {
    const auto wait_for_angles = [&] {
      if (prompts.gathered_in_prepare) ptx::wait_for_previous_kernel();
    };
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      if (claim.tile.rows > 0) {
        const typename Block::Transform transform(p);
        transform.template finish<kStagedRows>(claim.tile, first_row, tiles.rows[n],
                                               wait_for_angles);
      }
      if (!is_guess) return true;
      if (kHasPorters) signals.staged.arrive();
      if (!wait_for_claim(n)) return false;
      if (claim.tile.rows > 0 && claim.has_rows_of(signals.claims[n])) return true;
      claim = signals.claims[n];
      copy_queries<kStagedRows>(p, claim.tile, claim.kv_head, first_row, tiles.rows[n]);
    }
  }

  // The assistant has staged half of Q. It finds the gate's sigmoids, in the rows that Q leaves
  // free, and takes the output.
  ORTOPS_DEVICE void assist(int first_row) {
    const auto& [tile, kv_head] = signals.claims[0];
    auto& rows = tiles.rows[0];
    if (p.gate.data) {
      copy_rows<16>(RowPlaces(p, p.gate, tile, kv_head, first_row), p.value_size, kRows + first_row,
                    rows);
      squash_rows<T>(rows, kRows + first_row);
    }
    signals.rows.wait_until_full(0);
    store_rows(p, tile, kv_head, first_row, rows, [&](auto& share, int row, int i) {
      if (p.gate.data) share.template multiply<T>(share.read(rows, kRows + row, i));
    });
  }

  ORTOPS_DEVICE void attend(int warp, Claim guess) {
    const int group = warp / 4, first_row = warp * 16;
    const float factor = Rows::factor_of(p);
    unsigned use = 0;

    if constexpr (kIsShort) {
      if (!stage_own_queries(0, warp * kStagedRows, guess)) return;
      ptx::fence_async_proxy();
      ptx::sync_barrier(kTurnBarrier, 2 * ptx::kWarpgroup);
      if (group == 1) return assist(first_row - kRows);
    }
    if (kHasPorters) stage_own_queries(0, first_row, guess);
    if (group == kGroups - 1) pass_turn(group);
    const auto next_claim = [&](unsigned n) {
      return kIsShort || kHasPorters ? wait_for_claim(n) : stage_own_queries(n, first_row, guess);
    };
    for_each_claim(next_claim, [&](const Claim& claim, unsigned n) {
      const RowTile& tile = claim.tile;
      if (kHasPorters && n > 0) {
        signals.rows.wait_until_full(n);
      } else if (!kIsShort) {  // the warpgroup has staged this Q
        ptx::fence_async_proxy();
        ptx::sync_barrier(kGroupBarrier + group, ptx::kWarpgroup);
      }

      Rows rows;
      float output[kValueWidth / 8][4] = {};
      typename Rows::Scores scores;
      typename Rows::Weights weights;
      KeyBits<kKeys> visible;
      float rescale[2];
      int key = uniform(first_key_of(tile));
      const int end = uniform(end_of(tile));
      const auto start_scores = [&] {
        signals.keys.wait_until_full(use);
        take_turn(group);
        // Keeps the compiler from hoisting Q's descriptors, which a wide head would spill.
        const int zero = use >> 31;
        start_product_transposed<T>(scores, tiles.rows[n], group * 64 + zero, tiles.keys[use]);
      };
      const auto value_use = [&] { return use - 1 - (kBorrowsStages ? n * kGroups : 0); };
      const auto start_output = [&] {
        signals.values.wait_until_full(value_use());
        start_product<T>(output, weights, tiles.values[value_use()]);
      };
      const auto finish_scores = [&](auto later_products) {
        visible = lane_index() == 0 ? signals.visible[use] : KeyBits<kKeys>{};
        ptx::wait_for_products<later_products.value>();
        ptx::pin(scores);
        signals.keys.release(use);
      };
      // ptxas must see a wait on every path, also where no product is pending.
      const auto finish_output = [&](bool is_pending = true) {
        ptx::wait_for_products<0>();
        ptx::pin(output);
        if (is_pending) signals.values.release(value_use());
      };
      const auto next_tile = [&] { return ++use, (key += kKeys) < end; };
      // Leaves the product with the previous V pending.
      const auto score_tile = [&] {
        start_scores();
        start_output();
        pass_turn(group);
        finish_scores(Int<1>{});
      };
      const auto find_maxima = [&] {
        Rows::cap(p, scores);
        rows.mask(key, visible, scores);
        return rows.raise(scores, factor, rescale);
      };
      const auto weigh_anew = [&](bool is_pending) {
        const bool raised = find_maxima();
        finish_output(is_pending);
        if (raised) scale_rows(output, rescale);
        rows.weigh(scores, factor, weights);
      };

      start_scores();
      pass_turn(group);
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
          is_weighed = !is_pending && rows.try_to_weigh(scores, factor, weights);
        }
      } else {
        find_maxima();
        rows.weigh(scores, factor, weights);
        while (next_tile()) {
          score_tile();
          weigh_anew(true);
        }
      }

      auto& target = output_tile(group, use);
      start_output();
      if (kHasPorters) signals.rows.release(n);
      float factors[2];
      rows.finish(p, tile, claim.kv_head, first_row, factors);
      const bool has_next = !kIsShort && wait_for_claim(n + 1);
      if constexpr (!kHasPorters) {
        // Q is about to be overwritten: by the next one, or by a short tile's output.
        ptx::sync_barrier(kGroupBarrier + group, ptx::kWarpgroup);
        const Claim& next = signals.claims[n + 1];
        if (has_next)
          copy_queries<kStagedRows>(p, next.tile, next.kv_head, first_row, tiles.rows[n + 1]);
        // With a wait in each branch, nvcc 13.0 would keep a wide head's output in memory.
        finish_output();
      }
      if (kHasMover) signals.ready[group].wait(n);
      const auto finish_late = [&] {
        if (kHasPorters) finish_output();
      };
      const int own_row = unsigned(first_row) % 64;
      if (kIsShort || !p.gate.data) {
        finish_late();
        deposit_matrices<T>(output, factors, target, own_row);
      } else {
        deposit_gated<T>(output, factors, target, own_row, finish_late);
      }
      if (kIsShort) return signals.rows.filled(0).arrive();
      if (!has_next || !is_whole(tile, group))
        store_rows(p, tile, claim.kv_head, first_row, target);
      ptx::fence_async_proxy();
      signals.vacated[group].arrive();
      if (kBorrowsStages) use += kGroups;
      if (!kHasPorters) guess = has_next ? signals.claims[n + 1] : Claim{};
    });

    if (group == 0) take_turn(group);  // leaves no arrival behind
  }
};

}  // namespace ortops::cuda
