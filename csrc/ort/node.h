// A node when its session is created: its attributes, and which outputs it has.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ort/errors.h"

namespace ortops::ort {

// An attribute of another type than the one asked for is an error, never the default.
class Node {
 public:
  explicit Node(const OrtKernelInfo* info) : info_(info) {}

  // Without a fallback the attribute is required.
  int64_t integer(const char* name, std::optional<int64_t> fallback, int64_t low,
                  int64_t high = std::numeric_limits<int64_t>::max()) const;
  bool flag(const char* name, bool fallback) const { return integer(name, fallback, 0, 1); }
  std::vector<int64_t> integers(const char* name) const;
  float number(const char* name, float fallback) const;
  float non_negative(const char* name, float fallback) const;
  std::string text(const char* name, const char* fallback) const;

  // The first option is the default.
  template <class T>
  T choice(const char* name, std::initializer_list<std::pair<const char*, T>> options) const {
    const std::string given = text(name, options.begin()->first);
    std::string names;
    for (const auto& [option, value] : options) {
      if (given == option) return value;
      names += (names.empty() ? "'" : ", '") + std::string(option) + "'";
    }
    refuse("attribute '", name, "' is '", given, "'; expected one of ", names);
  }

  bool has_output(size_t index) const;
  void warn(const std::string& message) const;

 private:
  void expect_unset(const char* name, const char* expected) const;

  const OrtKernelInfo* info_;
};

}  // namespace ortops::ort
