#pragma once

#include <cstddef>
#include <vector>

namespace laminate {

/// Memory through one real step, from the arena's allocations and releases.
struct Timeline {
  struct Event {
    double ms;                  ///< on the device's clock, since the step began
    std::size_t working_bytes;  ///< live from then until the next event
  };

  std::size_t parameter_bytes = 0;
  std::size_t optimizer_bytes = 0;
  std::size_t high_water = 0;  ///< the most of the arena that has been in use, gaps included
  std::vector<Event> events;
};

}  // namespace laminate
