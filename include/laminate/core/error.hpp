#pragma once

#include <cstddef>
#include <initializer_list>
#include <iomanip>
#include <laminate/core/linkage.hpp>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace laminate {

namespace detail {

/// `text` with control codes spelt out, and with its middle left out if it has more than `most` bytes.
LAMINATE_INLINE std::string printable(std::string_view text, std::size_t most = 120);

}  // namespace detail

/// What the library throws. The message names the cause. Whatever it quotes from a file, it is safe to print.
class Error : public std::runtime_error {
public:
  [[gnu::cold]] explicit Error(const std::string& what) : std::runtime_error(detail::printable(what, 1800)) {}
  [[gnu::cold]] explicit Error(const char* what) : Error(std::string(what)) {}
};

template <class T>
concept Printable = requires(std::ostream& out, const T& value) { out << value; };

namespace detail {

/// One part of a message, with its type erased, so that a check adds little code where it stands.
class MessagePart {
public:
  template <Printable T>
  MessagePart(const T& value)
      : value_(reinterpret_cast<const volatile void*>(std::addressof(value))), print_(print_as<T>) {}

  template <std::size_t Size>
  MessagePart(const char (&text)[Size]) : value_(text), print_(print_text) {}

  void print(std::ostream& out) const { print_(out, value_); }

private:
  /// T may be a function, such as std::fixed.
  template <Printable T>
  static void print_as(std::ostream& out, const volatile void* value) {
    out << *reinterpret_cast<std::add_const_t<T>*>(const_cast<void*>(value));
  }
  static void print_text(std::ostream& out, const volatile void* text) {
    out << static_cast<const char*>(const_cast<const void*>(text));
  }

  const volatile void* value_;
  void (*print_)(std::ostream&, const volatile void*);
};

LAMINATE_INLINE std::string join(std::initializer_list<MessagePart> parts);
[[noreturn, gnu::cold]] LAMINATE_INLINE void fail(std::initializer_list<MessagePart> parts);

}  // namespace detail

/// The parts, streamed one after another.
template <Printable... Parts>
std::string message(const Parts&... parts) {
  return detail::join({detail::MessagePart(parts)...});
}

/// Throws an Error made of `parts` unless `condition` holds.
template <Printable... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) detail::fail({detail::MessagePart(parts)...});
}

namespace detail {

inline void require_non_negative(const char* name, double value) {
  require(value >= 0 && value <= 3e38, name, " must be a finite number that is not negative, but is ", value);
}

inline void require_fraction(const char* name, double value) {
  require(value >= 0 && value < 1, name, " must be at least 0 and below 1, but is ", value);
}

}  // namespace detail

/// A size for people, in decimal units: "9.66 GB".
LAMINATE_INLINE std::string readable_bytes(std::size_t bytes);

/// Thrown in place of an allocation that would not fit.
class OutOfMemory : public Error {
public:
  OutOfMemory(const std::string& what, std::size_t needed, std::size_t available)
      : Error(message(what, " needs ", readable_bytes(needed), " (", needed, " bytes), but only ",
                      readable_bytes(available), " (", available, " bytes) are available")),
        needed_(needed),
        available_(available) {}

  /// For an allocator that has refused, without saying how much it could give beyond the bytes `held`.
  static OutOfMemory refused(const std::string& what, std::size_t bytes, std::size_t held) {
    return {Error(message(what, " needs ", readable_bytes(bytes), " (", bytes, " bytes) beside the ",
                          readable_bytes(held), " held, but that much memory is not available")),
            held + bytes, held};
  }

  std::size_t needed() const { return needed_; }
  std::size_t available() const { return available_; }

private:
  OutOfMemory(const Error& error, std::size_t needed, std::size_t available)
      : Error(error), needed_(needed), available_(available) {}

  std::size_t needed_;
  std::size_t available_;
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/core/error-inl.hpp>
#endif
