#include "headroom.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>

namespace mkldnn_bn {
namespace {

constexpr std::uint64_t kUnbounded = std::uint64_t{1} << 60U;

// The rest of the first line that contains `key`.
std::optional<std::string> after(const std::string& path, const std::string& key) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"),
                                                             std::fclose);
  char buffer[4096];
  while (file && std::fgets(buffer, sizeof buffer, file.get())) {
    const std::string line(buffer);
    if (const auto start = line.find(key); start != std::string::npos) {
      return line.substr(start + key.size(), line.find('\n') - start - key.size());
    }
  }
  return std::nullopt;
}

// A cgroup without a limit has "max" for one, which is no number.
std::optional<std::uint64_t> number(const std::string& path, const std::string& key = "") {
  const std::string text = after(path, key).value_or("");
  char* end = nullptr;
  const std::uint64_t value = std::strtoull(text.c_str(), &end, 10);
  return end == text.c_str() ? std::nullopt : std::optional(value);
}

void bound(Headroom& headroom, std::uint64_t total, std::uint64_t used) {
  headroom.total = std::min(headroom.total, total);
  headroom.available = std::min(headroom.available, total - std::min(total, used));
}

struct Hierarchy {
  const char* membership;  // what precedes the path in /proc/self/cgroup
  const char* mount;
  const char* limit;
  const char* usage;
  const char* cache;  // in memory.stat
};

constexpr Hierarchy kHierarchies[] = {
    {"0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file "},
    {"0::", "/sys/fs/cgroup", "/memory.high", "/memory.current", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "total_inactive_file "},
};

// Every ancestor's limit holds. In a container, the top of the mount is the container's cgroup.
void bound_by_cgroups(Headroom& headroom, const std::string& root, const Hierarchy& hierarchy) {
  std::string path = after(root + "/proc/self/cgroup", hierarchy.membership).value_or("");
  const std::string mount = root + hierarchy.mount;
  while (true) {
    const std::string folder = mount + path;
    const std::uint64_t limit = number(folder + hierarchy.limit).value_or(kUnbounded);
    if (limit < kUnbounded) {
      const std::uint64_t usage = number(folder + hierarchy.usage).value_or(0);
      const std::uint64_t cache = number(folder + "/memory.stat", hierarchy.cache).value_or(0);
      bound(headroom, limit, usage - std::min(usage, cache));
    }
    const auto slash = path.rfind('/');
    if (slash == std::string::npos) return;
    path.resize(slash);
  }
}

}  // namespace

Headroom read_headroom(const std::string& root) {
  const auto bytes = [&](const char* path, const char* key, std::uint64_t otherwise) {
    const auto kibibytes = number(root + path, key);
    return kibibytes ? *kibibytes << 10U : otherwise;
  };
  Headroom headroom{bytes("/proc/meminfo", "MemTotal:", kUnbounded),
                    bytes("/proc/meminfo", "MemAvailable:", kUnbounded)};
  for (const Hierarchy& hierarchy : kHierarchies) bound_by_cgroups(headroom, root, hierarchy);
  if (rlimit space{}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    bound(headroom, space.rlim_cur, bytes("/proc/self/status", "VmSize:", 0));
  }
  return headroom;
}

}  // namespace mkldnn_bn
