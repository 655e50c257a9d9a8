#include <string>

#include "cpu/primitives.h"
#include "ort/exports.h"
#include "ort/operator.h"

#ifndef ORTOPS_WITH_CUDA
#define ORTOPS_CUDA_ARCHITECTURES_TEXT ""
#define ORTOPS_CUDA_VERSION_TEXT ""
#endif

namespace ortops::ort {
namespace {

std::string quoted(const std::string& text) { return '"' + text + '"'; }

template <class Items, class Describe>
std::string joined(const Items& items, const Describe& describe) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + describe(item);
  return text;
}

std::string signature(const Operator* op) {
  const auto input_name = [](const Input& input) { return quoted(input.name); };
  return quoted(op->name) + R"(: {"inputs": [)" + joined(op->inputs, input_name) +
         R"(], "outputs": [)" + joined(op->outputs, quoted) + "]}";
}

}  // namespace

const char* OrtopsBuildInfo() {
  static const std::string info = R"({"version": )" + quoted(ORTOPS_VERSION) +
                                  R"(, "cuda_architectures": )" +
                                  quoted(ORTOPS_CUDA_ARCHITECTURES_TEXT) + R"(, "cuda_version": )" +
                                  quoted(ORTOPS_CUDA_VERSION_TEXT) + R"(, "cpu_kernels": )" +
                                  quoted(cpu::best_primitives().name) + R"(, "operators": {)" +
                                  joined(kOperators, signature) + "}}";
  return info.c_str();
}

}  // namespace ortops::ort
