// Shows our kernels to torch's profiler.
#pragma once

#include <cstddef>
#include <string_view>

#include "base/symbols.h"

namespace mkldnn_bn::libtorch {

// Throws if this torch lacks a function. Nothing is shown until it has returned.
void load_profiler(const Symbols& symbols);

// An event that lasts as long as this object.
class Event {
 public:
  explicit Event(std::string_view name);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

 private:
  bool started_ = false;
  alignas(16) std::byte record_[2048];  // an at::RecordFunction, with room to spare
};

// While this is set, the profiler does not see inside a call that we pass on. torch runs some
// convolutions group by group, and recording all their ops takes gigabytes.
inline thread_local bool hides_inner_ops = false;

// Does that for as long as it lives.
class InnerOps {
 public:
  InnerOps();
  ~InnerOps();
  InnerOps(const InnerOps&) = delete;
  InnerOps& operator=(const InnerOps&) = delete;

 private:
  const bool hidden_;
};

constexpr std::string_view kNormForward = "mkldnn_bn::forward";
constexpr std::string_view kNormBackward = "mkldnn_bn::backward";

}  // namespace mkldnn_bn::libtorch
