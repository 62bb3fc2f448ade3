// What the program says about one custom call: its name, and which devices form which groups.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "protocol/faults.h"

namespace jaxcoll {

struct Placement {
  std::string name;    // the public function, for messages
  std::string detail;  // its static arguments, for messages
  // By position in the mesh, row-major:
  std::vector<int32_t> devices;  // jax.Device.id
  std::vector<int32_t> group_of;
  std::vector<int32_t> rank_of;

  // The position of the running device. A negative `partition` means a one-device program.
  int locate(int device, int64_t partition) const {
    const auto position = std::ranges::find(devices, device) - devices.begin();
    if (position == std::ssize(devices) || (partition >= 0 && partition != position)) {
      throw Error(explain({Fault::kMoved, device}));
    }
    return static_cast<int>(position);
  }

  // The device ids of the group that holds `position`, by rank.
  std::vector<int32_t> members(int position) const {
    std::vector<int32_t> ids(std::ranges::count(group_of, group_of[position]));
    for (size_t p = 0; p < devices.size(); ++p) {
      if (group_of[p] == group_of[position]) ids.at(rank_of[p]) = devices[p];
    }
    return ids;
  }
};

}  // namespace jaxcoll
