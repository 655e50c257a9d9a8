#include "ort/node.h"

#include <cmath>

namespace ortops::ort {

void Node::expect_unset(const char* name, const char* expected) const {
  int64_t whole;
  float real;
  size_t size = 0;
  const auto found = [&](OrtStatus* status, const char* kind) {
    require(!succeeded(status), "attribute '", name, "' is ", kind, "; expected ", expected);
  };
  found(KernelInfoGetAttribute_int64(info_, name, &whole), "an integer");
  found(KernelInfoGetAttribute_float(info_, name, &real), "a float");
  found(KernelInfoGetAttribute_string(info_, name, nullptr, &size), "a string");
  found(KernelInfoGetAttributeArray_float(info_, name, nullptr, &size), "a list");
  found(KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size), "a list");
}

int64_t Node::integer(const char* name, std::optional<int64_t> fallback, int64_t low,
                      int64_t high) const {
  int64_t value;
  if (!succeeded(KernelInfoGetAttribute_int64(info_, name, &value))) {
    expect_unset(name, "an integer");
    require(fallback.has_value(), "attribute '", name, "' is missing; expected an integer");
    return *fallback;
  }
  if (high == std::numeric_limits<int64_t>::max()) {
    require(low <= value, "attribute '", name, "' is ", value, "; expected at least ", low);
  }
  require(low <= value && value <= high, "attribute '", name, "' is ", value, "; expected ", low,
          " to ", high);
  return value;
}

std::vector<int64_t> Node::integers(const char* name) const {
  size_t size = 0;
  // ORT reads an attribute of any type as a list, which is then empty.
  if (!succeeded(KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size)) || size == 0) {
    expect_unset(name, "a list of integers");
    return {};
  }
  std::vector<int64_t> values(size);
  check(KernelInfoGetAttributeArray_int64(info_, name, values.data(), &size));
  return values;
}

float Node::number(const char* name, float fallback) const {
  float value;
  if (!succeeded(KernelInfoGetAttribute_float(info_, name, &value))) {
    expect_unset(name, "a float");
    return fallback;
  }
  require(std::isfinite(value), "attribute '", name, "' is ", value, "; expected a finite number");
  return value;
}

float Node::non_negative(const char* name, float fallback) const {
  const float value = number(name, fallback);
  require(value >= 0.f, "attribute '", name, "' is ", value, "; expected 0 or more");
  return value;
}

std::string Node::text(const char* name, const char* fallback) const {
  size_t size = 0;
  if (!succeeded(KernelInfoGetAttribute_string(info_, name, nullptr, &size))) {
    expect_unset(name, "a string");
    return fallback;
  }
  std::string value(size, '\0');
  check(KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  return value.c_str();
}

bool Node::has_output(size_t index) const {
  size_t count = 0, size_with_terminator = 0;
  check(KernelInfo_GetOutputCount(info_, &count));
  if (index < count) check(KernelInfo_GetOutputName(info_, index, nullptr, &size_with_terminator));
  return size_with_terminator > 1;
}

void Node::warn(const std::string& message) const {
  const OrtLogger* logger = nullptr;
  check(KernelInfo_GetLogger(info_, &logger));
  check(Logger_LogMessage(logger, ORT_LOGGING_LEVEL_WARNING, message.c_str(), "ortops", 0, ""));
}

}  // namespace ortops::ort
