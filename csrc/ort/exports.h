// The C functions of libortops.so.
#pragma once

#include "ort/c_api.h"

#define ORTOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace ortops::ort {

// What ORT calls in a library that is registered with it. Adds the domain `ortops`.
ORTOPS_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base);

// Also takes over GroupQueryAttention and PagedAttention in the domain `com.microsoft`.
ORTOPS_EXPORT OrtStatus* OrtopsRegisterOverride(OrtSessionOptions* options, const OrtApiBase* base);

// JSON: the version, the CUDA architectures and version built in, the CPU kernels that this machine
// gets, and the names of every operator's inputs and outputs.
ORTOPS_EXPORT const char* OrtopsBuildInfo();

}  // namespace ortops::ort
