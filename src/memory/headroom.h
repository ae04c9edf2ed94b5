// How much more memory the process may take.
#pragma once

#include <cstdint>
#include <string>

namespace mkldnn_bn {

// In bytes, each the least of what the machine, the process's cgroups, strict overcommit and
// `ulimit -v` allow.
struct Headroom {
  std::uint64_t total;
  std::uint64_t available;  // clean file cache counts as available
};

// Reads /proc and /sys under `root`. What cannot be read sets no bound. The `offered` bytes, which
// the process gave MADV_FREE, do not count as available.
Headroom read_headroom(std::uint64_t offered, const std::string& root = "");

}  // namespace mkldnn_bn
