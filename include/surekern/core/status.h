// The result of every entry point.
#pragma once

#include <cstdio>
#include <string>
#include <utility>

#include "surekern/core/view.h"

namespace surekern {

/// True on success. A call that refuses its arguments has written nothing.
class [[nodiscard]] Status {
 public:
  enum class Code { ok, wrong_type, wrong_value, out_of_memory, cuda_failure };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  explicit operator bool() const { return code_ == Code::ok; }
  Code code() const { return code_; }
  /// Names the function, the argument, what came and what was wanted.
  const char* message() const { return message_.c_str(); }

 private:
  Code code_ = Code::ok;
  std::string message_;
};

namespace detail {

inline void append(std::string& text, const char* part) { text += part; }
inline void append(std::string& text, const std::string& part) { text += part; }
inline void append(std::string& text, DType dtype) { text += name_of(dtype); }

template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
void append(std::string& text, Number number) {
  if constexpr (std::is_integral_v<Number>) {
    text += std::to_string(number);
  } else {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%.8g", double(number));
    text += digits;
  }
}

inline void append(std::string& text, const Dims& dims) {
  text += "(";
  for (int axis = 0; axis < dims.rank(); ++axis) text += (axis ? ", " : "") + std::to_string(dims[axis]);
  text += dims.rank() == 1 ? ",)" : ")";
}

template <class... Parts>
[[gnu::cold]] [[gnu::noinline]] Status failure(Status::Code code, const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return {code, std::move(text)};
}

template <class... Parts>
Status wrong_type(Parts... parts) {
  return failure(Status::Code::wrong_type, parts...);
}

template <class... Parts>
Status wrong_value(Parts... parts) {
  return failure(Status::Code::wrong_value, parts...);
}

/// Puts the entry point's name before a failure's message.
inline Status named(const char* function, Status status) {
  if (status) return status;
  return failure(status.code(), function, ": ", status.message());
}

}  // namespace detail
}  // namespace surekern

/// Returns from the enclosing function if a Status is a failure.
#define SUREKERN_TRY(...)                                          \
  do {                                                             \
    if (auto outcome_ = (__VA_ARGS__); !outcome_) return outcome_; \
  } while (false)
