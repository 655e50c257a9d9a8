// Deals out keys on the device, so that the launch needs no lengths.
//
// All the keys of all sequences lie on one line, in chunks, and each team of blocks takes an equal
// share of it. The members of a team walk the same keys for neighbouring KV heads or row tiles,
// which keeps their reads close in memory and in time. A unit is one team's worth of heads and
// tiles over one sequence. Only a block's first and last piece can be part of a unit; their states
// go to `Split::partials`, and the join kernel, which walks the same line, finishes them.
#pragma once

#include "cuda/result.cuh"

namespace ortops::cuda {

constexpr int kUnitOverhead = 2;  // chunks that starting and finishing a piece is worth
constexpr int kSmallestShare = 2;

struct Piece {
  RowTile tile;  // with this piece's keys
  int kv_head;
  bool is_whole;
  bool is_first;  // of its unit
  int unit_chunks;
  int64_t unit_start;
};

// A block has two places for partial states: one for a unit that it continues, one for a unit that
// it begins.
ORTOPS_DEVICE float* partial_states(const Split& split, int team, bool is_first) {
  const int place = (team * split.team_size + blockIdx.x) * 2 + is_first;
  return split.partials + (int64_t{place} << split.tile_rows_log2) * split.state_width;
}

// Lives in shared memory, and the whole block calls its methods.
class SplitWalk {
 public:
  ORTOPS_DEVICE void start(const Job& p, const Split& split) {
    const int batch = p.lengths.batch;
    const int run = batch <= blockDim.x ? 1 : ceil_div<unsigned>(batch, blockDim.x);
    const int first = threadIdx.x * run, last = lesser(first + run, batch) - 1;
    Load load{};
    int64_t cost = 0;
#pragma unroll 1
    for (int b = last; b >= first; --b) {
      load = load_of(p, split, b);
      cost += load.cost();
    }
    const Scan scan = block_scan(cost, lesser<int>(batch, blockDim.x));
    const int64_t share =
        greater<int64_t>(ceil_div<uint64_t>(scan.total, split.teams), kSmallestShare);
    const int64_t position = share * blockIdx.y;
    if (threadIdx.x == 0 && position >= scan.total) state().has_piece = false;
    if (scan.before <= position && position < scan.before + cost) {
      State found{load, scan.before, position, lesser(position + share, scan.total), share};
      found.seek(p, split);
      state() = found;
    }
    __syncthreads();
  }

  ORTOPS_DEVICE void advance(const Job& p, const Split& split) {
    __syncthreads();
    if (threadIdx.x == 0) state().seek(p, split);
    __syncthreads();
  }

  ORTOPS_DEVICE bool has_piece() { return state().has_piece; }
  ORTOPS_DEVICE const Piece& piece() { return state().piece; }
  ORTOPS_DEVICE int64_t share() { return state().share; }

 private:
  struct Load {
    Sequence sequence;
    int first_chunk, chunks, tiles, units;

    ORTOPS_DEVICE int64_t cost() const { return int64_t{units} * (chunks + kUnitOverhead); }
  };

  ORTOPS_DEVICE static Load load_of(const Job& p, const Split& split, int b) {
    const Sequence s = sequence_at(p, b);
    if (s.queries == 0 || split.routing.is_prompt(s)) return {s};
    const KeyRange keys = visible_keys(p, s, 0, s.queries - 1);
    const int first_chunk = keys.begin >> split.chunk_keys_log2;
    const int chunks = greater(((keys.end - 1) >> split.chunk_keys_log2) + 1 - first_chunk, 1);
    const int tiles = ((s.queries * p.group_size - 1) >> split.tile_rows_log2) + 1;
    const int members = tiles * p.kv_heads;
    const int units = members <= split.team_size ? 1 : ceil_div<unsigned>(members, split.team_size);
    return {s, first_chunk, chunks, tiles, units};
  }

  struct State {
    Load load;
    int64_t load_start, position, end, share;
    Piece piece;
    bool has_piece;

    ORTOPS_DEVICE void seek(const Job& p, const Split& split) {
      has_piece = false;
      while (position < end && !has_piece) {
        if (position < load_start + load.cost()) {
          has_piece = take_unit(p, split);
        } else {
          load_start += load.cost();
          load = load_of(p, split, load.sequence.index + 1);
        }
      }
    }

    // Moves past the unit at `position`; says whether this block has a piece of it.
    ORTOPS_DEVICE bool take_unit(const Job& p, const Split& split) {
      const int unit_cost = load.chunks + kUnitOverhead;
      const int unit = load.units == 1 ? 0 : uint64_t(position - load_start) / unsigned(unit_cost);
      const int64_t unit_start = load_start + int64_t{unit} * unit_cost;
      const int first = position - unit_start;
      int last = lesser<int64_t>(end - unit_start, load.chunks);
      position = unit_start + unit_cost;
      if (p.batch_invariant) {  // where a unit is cut would depend on the others
        if (first > 0) return false;
        last = load.chunks;
      }
      const unsigned member = unit * split.team_size + blockIdx.x;
      if (first >= load.chunks || member >= load.tiles * p.kv_heads) return false;

      const int kv_head = load.tiles == 1 ? member : member / load.tiles;
      const int first_row = (member - kv_head * load.tiles) << split.tile_rows_log2;
      RowTile tile = make_row_tile(p, load.sequence, first_row, 1 << split.tile_rows_log2);
      tile.keys.begin =
          greater(tile.keys.begin, (load.first_chunk + first) << split.chunk_keys_log2);
      tile.keys.end = lesser(tile.keys.end, (load.first_chunk + last) << split.chunk_keys_log2);
      piece = {tile,       kv_head,     first == 0 && last == load.chunks,
               first == 0, load.chunks, unit_start};
      return true;
    }
  };

  // Shared variables may not have initializers, and Sequence has some.
  ORTOPS_DEVICE State& state() { return *reinterpret_cast<State*>(bytes_); }
  alignas(State) uint8_t bytes_[sizeof(State)];
};

// Four channels of one row's softmax state. In memory a row is its weighted sum of values, then the
// maximum and the sum of weights.
struct StateSlice {
  float4 value{};
  float max = -INFINITY;
  float sum = 0.f;

  ORTOPS_DEVICE static StateSlice load(const float* row, int channel, int stats) {
    const float2 max_and_sum = *reinterpret_cast<const float2*>(row + stats);
    return {*reinterpret_cast<const float4*>(row + channel), max_and_sum.x, max_and_sum.y};
  }

  ORTOPS_DEVICE void absorb(const StateSlice& other) {
    const float top = fmaxf(max, other.max);
    const float a = ptx::exp2(max - pivot(top)), b = ptx::exp2(other.max - pivot(top));
    value = {a * value.x + b * other.value.x, a * value.y + b * other.value.y,
             a * value.z + b * other.value.z, a * value.w + b * other.value.w};
    sum = a * sum + b * other.sum;
    max = top;
  }
};

template <Format kFormat>
ORTOPS_DEVICE void store_channels(const Job& p, int token, int head, int channel,
                                  const float (&values)[4]) {
  const int64_t at = (int64_t{token} * p.heads + head) * p.value_size + channel;
  float gates[4] = {1.f, 1.f, 1.f, 1.f};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!p.gate.data || channel + i >= p.value_size) continue;
    gates[i] = sigmoid(load(kFormat, p.gate.data, p.gate.index(token, head) + channel + i));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < p.value_size) store(kFormat, p.output, at + i, values[i] * gates[i]);
  }
}

ORTOPS_DEVICE void store_output(const Job& p, const Piece& piece, int row, int channel,
                                const StateSlice& state) {
  const RowPlace place = place_of(p, piece.kv_head, piece.tile.first_row + row);
  const int token = piece.tile.sequence.first_token + place.query;
  const auto [factor, lse] = normalize(p, place.head, state.max, state.sum);
  const float values[4] = {state.value.x * factor, state.value.y * factor, state.value.z * factor,
                           state.value.w * factor};
  if (p.format == Format::kFloat32) {
    store_channels<Format::kFloat32>(p, token, place.head, channel, values);
  } else if (p.format == Format::kFloat16) {
    store_channels<Format::kFloat16>(p, token, place.head, channel, values);
  } else {
    store_channels<Format::kBFloat16>(p, token, place.head, channel, values);
  }
  if (p.lse && channel == 0) p.lse[int64_t{token} * p.heads + place.head] = lse;
}

// States in shared memory, one set for each warp that has seen a part of the piece's keys.
struct WarpStates {
  const float* first;
  int width;  // channels, a multiple of 4; rows are `width + 4` floats apart
  int count;
  int stride;
};

// Merges the warps' states into the output, or into this block's partial states.
ORTOPS_DEVICE void finish_piece(const Job& p, const Split& split, const Piece& piece,
                                const WarpStates& warps) {
  const int slices = warps.width / 4, stats = split.state_width - 4;
  float* partials = partial_states(split, blockIdx.y, piece.is_first);
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < piece.tile.rows * slices; i += blockDim.x) {
    const int row = i / slices, channel = i % slices * 4;
    if (channel >= p.value_size) continue;
    const float* source = warps.first + row * (warps.width + 4);
    StateSlice state = StateSlice::load(source, channel, warps.width);
#pragma unroll 1
    for (int w = 1; w < warps.count; ++w) {
      state.absorb(StateSlice::load(source + w * warps.stride, channel, warps.width));
    }
    if (piece.is_whole) {
      store_output(p, piece, row, channel, state);
    } else {
      float* target = partials + row * split.state_width;
      *reinterpret_cast<float4*>(target + channel) = state.value;
      if (channel == 0) *reinterpret_cast<float2*>(target + stats) = {state.max, state.sum};
    }
  }
}

}  // namespace ortops::cuda
