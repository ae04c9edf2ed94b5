// How much more memory the process may take.
#pragma once

#include <cstdint>
#include <string>

namespace mkldnn_bn {

// In bytes, each the least of what the machine, the process's cgroups and `ulimit -v` allow.
struct Headroom {
  std::uint64_t total;
  std::uint64_t available;  // file cache that the kernel would drop counts as available
};

// Reads /proc and /sys under `root`. What cannot be read sets no bound.
Headroom read_headroom(const std::string& root = "");

}  // namespace mkldnn_bn
