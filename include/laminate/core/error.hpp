#pragma once

#include <cstddef>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <string>

namespace laminate {

/// What the library throws. The message names the cause.
class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

template <class T>
concept Printable = requires(std::ostream& out, const T& value) { out << value; };

/// The parts, streamed one after another.
template <Printable... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an Error made of `parts` unless `condition` holds.
template <Printable... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(message(parts...));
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
inline std::string readable_bytes(std::size_t bytes) {
  const auto in = [&](double unit, const char* name) {
    return message(std::fixed, std::setprecision(2), static_cast<double>(bytes) / unit, ' ', name);
  };
  if (bytes >= 1'000'000'000) return in(1e9, "GB");
  return bytes >= 1'000'000 ? in(1e6, "MB") : in(1e3, "kB");
}

/// Thrown in place of an allocation that would not fit.
class OutOfMemory : public Error {
public:
  OutOfMemory(const std::string& what, std::size_t needed, std::size_t available)
      : Error(message(what, " needs ", readable_bytes(needed), " (", needed, " bytes), but only ",
                      readable_bytes(available), " (", available, " bytes) are available")),
        needed_(needed),
        available_(available) {}

  std::size_t needed() const { return needed_; }
  std::size_t available() const { return available_; }

private:
  std::size_t needed_;
  std::size_t available_;
};

}  // namespace laminate
