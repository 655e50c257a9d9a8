// The vectorized loops that the CPU back end is made of, compiled once per instruction set.
#pragma once

#include "attention/formats.h"

namespace ortops::cpu {

// Every vectorized axis is a multiple of this many floats long.
constexpr int kPadding = 8;

// c[i][j] = keep[i] * c[i][j] + sum over k of a(i, k) * b[k][j]
struct Product {
  float* c;
  int c_stride;
  const float* keep;  // null: c is overwritten
  const float* a;
  int a_row_stride;
  int a_depth_stride;
  const float* const* b;  // by row, since rows may lie anywhere in a cache
  int rows;
  int columns;  // padded
  int depth;
};

// c[i][j] = sum over k of a[i][k] * b[j][k], for too few columns to fill a vector.
struct Dots {
  float* c;
  int c_stride;
  const float* const* a;
  const float* const* b;
  const float* const* upcoming;  // as many rows as a has, to fetch into the cache meanwhile
  int64_t lookahead;  // from a row of a to where a later one probably is, which is fetched too
  int rows;
  int columns;
  int depth;  // padded
};

// target[j][i] = source[i][j], or += with `adds`. The padding of target's rows repeats the last i.
struct Transpose {
  float* target;
  int target_stride;
  const float* const* source;
  int rows;  // of the source
  int columns;
  bool adds;
};

// Scores as (keys, lanes): a lane is one query of one head, so softmax needs no horizontal sums.
struct Scores {
  float* data;
  int keys;
  int lanes;  // padded
};

struct Primitives {
  const char* name;

  void (*multiply)(const Product&);
  void (*dots)(const Dots&);
  void (*transpose)(const Transpose&);

  // `target` may be `source`.
  void (*scale)(float* target, const float* source, int count, float factor);
  void (*rotate)(float* channels, const float* cos, const float* sin, int pairs, bool interleaved);

  void (*softcap)(Scores, float cap);
  // Sets a score to -inf unless its key is in its lane's range [begin, end).
  void (*mask)(Scores, const int* keys, const int* begins, const int* ends);
  // One step of online softmax. Scores become weights relative to the new `peak`, and `keep` is
  // what earlier weights must be multiplied by.
  void (*softmax)(Scores, float* peak, float* sum, float* keep);
  // The same for lane 0 alone, with vectors along the keys. It is for a decode without groups.
  void (*softmax_one_lane)(Scores, float* peak, float* sum, float* keep);
  // Scores become probabilities, and their gradients those of the scores before the cap.
  void (*softmax_backward)(Scores, float* gradients, const float* lse, const float* delta,
                           float cap);

  // Each converts whole vectors from the front, if it knows the format, and returns how many
  // elements that was.
  int (*widen)(Format, const void* codes, int count, float* values);
  int (*narrow)(Format, const float* values, int count, void* codes);
};

extern const Primitives kPortablePrimitives;
extern const Primitives kAvx2Primitives, kAvx512Primitives;  // on x86-64 only

// The fastest set that this processor runs.
const Primitives& best_primitives();
// The same, unless ORTOPS_CPU_KERNELS in the environment names another.
const Primitives& chosen_primitives();

}  // namespace ortops::cpu
