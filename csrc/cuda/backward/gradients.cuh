// What the kernels of the backward pass share.
#pragma once

#include "cuda/backward/config.h"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda::backward {

// What the score of one query head needs besides Q. All zeros is a row that sees nothing.
struct alignas(16) RowStats {
  float lse;       // in units of log2
  float delta;     // dO . O
  int begin, end;  // the keys that it sees

  ORTOPS_DEVICE bool sees(int key) const { return KeyRange{begin, end}.contains(key); }
};

struct Gradients {
  const void* output;
  void* query;
  float* key;  // laid out like the caches; zero at the start
  float* value;
  const RowStats* stats;  // (M, N)
  int key_tiles;          // for each sequence and head
};

// The probability of a key, and the gradient of its score before the scale.
ORTOPS_DEVICE float2 probability_and_ds(const Params& p, const RowStats& row, bool visible,
                                        float dot, float output_dot, float capped) {
  const bool has_cap = p.softcap > 0.f;
  const float score = has_cap ? capped * (p.softcap * kLog2E) : dot * (p.scale * kLog2E);
  const float probability = ptx::exp2(score - row.lse);
  const float ds =
      probability * (output_dot * p.output_scale - row.delta) * (1.f - capped * capped);
  return visible ? float2{probability, ds} : float2{};
}

using Launcher = void(const Params&, const WorkList&, const Gradients&, const Context&);
Launcher launch_sm80, launch_sm90, launch_generic;

}  // namespace ortops::cuda::backward
