#include "profiled.h"

#include <chrono>
#include <utility>

#include "libtorch/profiler.h"

namespace mkldnn_bn::fused {
namespace {

thread_local bool is_timing = false;
thread_local std::vector<Timing> timings;

}  // namespace

std::vector<Timing> time_calls(bool from_now_on) {
  is_timing = from_now_on;
  return std::exchange(timings, {});
}

ProfiledStage::ProfiledStage(std::shared_ptr<const Stage> stage, const std::string& name,
                             std::vector<Index> input, std::vector<Index> weight)
    : stage_(std::move(stage)),
      forward_name_("mkldnn_bn::" + name),
      backward_name_(forward_name_ + "_backward"),
      blank_{std::move(input), std::move(weight), 0} {}

template <class Run>
void ProfiledStage::run(const std::string& name, Run kernels) const {
  const libtorch::Event event(name);
  if (!is_timing) return kernels();
  const auto start = std::chrono::steady_clock::now();
  kernels();
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  timings.emplace_back(blank_).seconds = spent.count();
}

void ProfiledStage::forward(const Forward& call) const {
  run(forward_name_, [&] { stage_->forward(call); });
}

void ProfiledStage::backward(const Backward& call) const {
  run(backward_name_, [&] { stage_->backward(call); });
}

}  // namespace mkldnn_bn::fused
