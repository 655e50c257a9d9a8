// What SampleTokens asks of a device.
#pragma once

#include "attention/formats.h"

namespace ortops {

struct SampleProblem {
  Format format = Format::kFloat32;
  int rows = 0;
  int vocabulary = 0;
  const void* logits = nullptr;  // (rows, vocabulary)

  // Each of these has one entry for each row.
  const float* temperature = nullptr;
  const float* top_p = nullptr;
  const int32_t* top_k = nullptr;
  const int64_t* seed = nullptr;
  const int32_t* position = nullptr;
  int32_t* tokens = nullptr;
  float* logprobs = nullptr;
};

}  // namespace ortops
