// All of libortops_override.so: a second file to name, for callers that can pass nothing else.
#include "ort/exports.h"

namespace ortops::ort {

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  return OrtopsRegisterOverride(options, base);
}

}  // namespace ortops::ort
