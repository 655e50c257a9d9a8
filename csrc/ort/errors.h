// Failures are exceptions inside the library, and statuses where ORT calls it.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ort/c_api.h"

namespace ortops::ort {

// A part of a message is text, a number, or anything with a `to_text` beside it.
template <class Part>
void append_text(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    text += std::to_string(part);
  } else if constexpr (std::is_convertible_v<Part, std::string_view>) {
    text += part;
  } else {
    text += to_text(part);
  }
}

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  throw std::invalid_argument(text);
}

// The message is only built on failure.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

using Status = std::unique_ptr<OrtStatus, decltype(ReleaseStatus)>;

inline bool succeeded(OrtStatus* status) { return !Status(status); }

inline void check(OrtStatus* status) {
  if (const Status owned{status}) throw std::runtime_error(GetErrorMessage(status));
}

// Runs `body` so that no exception reaches ORT.
template <class Body>
OrtStatus* guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return CreateStatus(ORT_FAIL, "ortops ran out of host memory");
  } catch (const std::exception& error) {
    return CreateStatus(ORT_FAIL, error.what());
  } catch (...) {
    return CreateStatus(ORT_FAIL, "ortops failed with an unknown exception");
  }
}

}  // namespace ortops::ort
