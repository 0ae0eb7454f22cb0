#pragma once

#include <laminate/runtime/queue.hpp>

namespace laminate {

/// Cpu or Cuda.
template <class D>
concept Device = requires(D& device, void* data, std::size_t bytes) {
  typename D::Operations;
  typename D::Clock;
  { device.memory() } -> std::same_as<Ledger&>;
  { device.plans_only() } -> std::same_as<bool>;
  { D::uses_host_memory } -> std::convertible_to<bool>;
  { device.capturing() } -> std::same_as<bool>;
  { device.host_visible(bytes) } -> std::same_as<Allocation>;
  { device.headroom() } -> std::same_as<std::size_t>;
  { device.flops_per_byte() } -> std::same_as<double>;
  { device.flops_per_paged_byte() } -> std::same_as<double>;
  { device.multiprocessors_to_move(1.0, 1.0) } -> std::same_as<int>;
  device.copy_bytes(data, data, bytes);
  device.synchronize();
  { device.lifetime() } -> std::same_as<std::weak_ptr<const void>>;
};

namespace detail {

/// A reference to a device, which throws if the device is gone. `holder` names what has outlived it.
template <Device D>
class DeviceRef {
public:
  DeviceRef(D& device, const char* holder) : device_(&device), lifetime_(device.lifetime()), holder_(holder) {}

  D& get() const {
    require(!lifetime_.expired(), holder_, " has outlived its device, which must be destroyed last");
    return *device_;
  }

private:
  D* device_;
  std::weak_ptr<const void> lifetime_;
  const char* holder_;
};

/// A device's operations, for work that needs no arena. On a device that only plans, they do nothing.
template <Device D>
typename D::Operations bare_operations(D& device) {
  return {device, device.plans_only() ? std::make_shared<Arena>() : std::make_shared<Arena>(Allocation{}, 0)};
}

}  // namespace detail

}  // namespace laminate
