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

// The rest of the first line that contains `key`. A line starts with a newline.
std::optional<std::string> after(const std::string& path, const std::string& key) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"),
                                                             std::fclose);
  char buffer[4096];
  while (file && std::fgets(buffer, sizeof buffer, file.get())) {
    const std::string line = std::string("\n") + buffer;
    if (const auto start = line.find(key); start != std::string::npos) {
      return line.substr(start + key.size(), line.find('\n', 1) - start - key.size());
    }
  }
  return std::nullopt;
}

// The number that follows `key` at the start of a line. A cgroup without a limit has "max" for
// one, which is no number.
std::optional<std::uint64_t> number(const std::string& path, const std::string& key = "") {
  const std::string text = after(path, "\n" + key).value_or("");
  char* end = nullptr;
  const std::uint64_t value = std::strtoull(text.c_str(), &end, 10);
  return end == text.c_str() ? std::nullopt : std::optional(value);
}

std::uint64_t less(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }

void bound(Headroom& headroom, std::uint64_t total, std::uint64_t used) {
  headroom.total = std::min(headroom.total, total);
  headroom.available = std::min(headroom.available, less(total, used));
}

struct Hierarchy {
  const char* controller;  // its name in /proc/self/cgroup
  const char* mount;
  const char* limits[2][2];  // each a file, and a key in it
  const char* usage;
  const char* cache[2];  // this and the next are keys in memory.stat
  const char* unwritten[2];
};

constexpr Hierarchy kHierarchies[] = {
    {"",
     "/sys/fs/cgroup",
     {{"/memory.max", ""}, {"/memory.high", ""}},
     "/memory.current",
     {"active_file ", "inactive_file "},
     {"file_dirty ", "file_writeback "}},
    {"memory",
     "/sys/fs/cgroup/memory",
     {{"/memory.limit_in_bytes", ""}, {"/memory.stat", "hierarchical_memory_limit "}},
     "/memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "},
     {"total_dirty ", "total_writeback "}},
};

// Each line has a number, the controllers that are mounted together, and the path.
std::string own_cgroup(const std::string& root, const std::string& controller) {
  const std::string path = root + "/proc/self/cgroup";
  if (controller.empty()) return after(path, "\n0::").value_or("");
  for (const char* before : {":", ","}) {
    if (const auto rest = after(path, before + controller + ":")) return *rest;
    if (const auto rest = after(path, before + controller + ","))
      return rest->substr(rest->find(':') + 1);
  }
  return "";
}

// Every ancestor's limit holds. In a container, the top of the mount is the container's cgroup.
void bound_by_cgroups(Headroom& headroom, const std::string& root, const Hierarchy& hierarchy) {
  std::string path = own_cgroup(root, hierarchy.controller);
  const std::string mount = root + hierarchy.mount;
  while (true) {
    const std::string folder = mount + path;
    const auto sum = [&](const auto& keys) {
      const std::string stat = folder + "/memory.stat";
      return number(stat, keys[0]).value_or(0) + number(stat, keys[1]).value_or(0);
    };
    for (const auto& [file, key] : hierarchy.limits) {
      const std::uint64_t limit = number(folder + file, key).value_or(kUnbounded);
      if (limit >= kUnbounded) continue;
      const std::uint64_t clean = less(sum(hierarchy.cache), sum(hierarchy.unwritten));
      bound(headroom, limit, less(number(folder + hierarchy.usage).value_or(0), clean));
    }
    const auto slash = path.rfind('/');
    if (slash == std::string::npos) return;
    path.resize(slash);
  }
}

}  // namespace

Headroom read_headroom(std::uint64_t offered, const std::string& root) {
  const auto bytes = [&](const char* path, const char* key, std::uint64_t otherwise) {
    const auto kibibytes = number(root + path, key);
    return kibibytes ? *kibibytes << 10U : otherwise;
  };
  Headroom headroom{bytes("/proc/meminfo", "MemTotal:", kUnbounded),
                    bytes("/proc/meminfo", "MemAvailable:", kUnbounded)};
  for (const Hierarchy& hierarchy : kHierarchies) bound_by_cgroups(headroom, root, hierarchy);
  // Those figures count offered pages as file cache. The ones below count what is mapped.
  headroom.available = less(headroom.available, offered);
  constexpr std::uint64_t kStrictOvercommit = 2;
  if (number(root + "/proc/sys/vm/overcommit_memory") == kStrictOvercommit) {
    const std::uint64_t reserved = bytes("/proc/sys/vm/admin_reserve_kbytes", "", 0) +
                                   bytes("/proc/sys/vm/user_reserve_kbytes", "", 0);
    bound(headroom, bytes("/proc/meminfo", "CommitLimit:", kUnbounded),
          bytes("/proc/meminfo", "Committed_AS:", 0) + reserved);
  }
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      bound(headroom, limit.rlim_cur, bytes("/proc/self/status", key, 0));
    }
  }
  return headroom;
}

}  // namespace mkldnn_bn
