#pragma once
/// Numbers that a layer reads and the application changes between steps. Each is a handle: copies share a value.

#include <functional>
#include <laminate/core/functor.hpp>
#include <laminate/runtime/device.hpp>
#include <memory>

namespace laminate {

/// A number in device memory; the device must outlive it. `set` is stream-ordered, and needs no new graph capture.
class DeviceScalar {
public:
  template <Device D>
  DeviceScalar(D& device, double value)
      : value_(device.memory().allocate("a device scalar", sizeof(double))),
        owner_(&device),
        write_([own = detail::DeviceRef(device, "a DeviceScalar")](double* to, double next) {
          detail::bare_operations(own.get()).each("set scalar", 1, 1, detail::Assign<double>{to, next});
        }) {
    set(value);
  }

  void set(double value) const { write_(data(), value); }

  /// In device memory, for an application's own kernels to change.
  double* data() const { return reinterpret_cast<double*>(value_.get()); }

  bool lives_on(const void* device) const { return device == owner_; }

private:
  Allocation value_;
  const void* owner_;
  std::function<void(double*, double)> write_;
};

template <class S>
concept StepScalar = std::same_as<S, HostScalar> || std::same_as<S, DeviceScalar>;

}  // namespace laminate
