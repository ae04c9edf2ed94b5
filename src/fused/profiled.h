// A stage as its callers run it: under a name that the profiler shows, and timed for `explain`.
#pragma once

#include <memory>
#include <string>

#include "stage.h"

namespace mkldnn_bn::fused {

struct Timing {
  std::vector<Index> input;  // its shape
  std::vector<Index> weight;
  double seconds;
};

// Returns the calls of this thread that were timed so far, and forgets them.
std::vector<Timing> time_calls(bool from_now_on);

class ProfiledStage {
 public:
  ProfiledStage(std::shared_ptr<const Stage> stage, const std::string& name,
                std::vector<Index> input, std::vector<Index> weight);

  void forward(const Forward& call) const;
  void backward(const Backward& call) const;
  const Stage* operator->() const { return stage_.get(); }

 private:
  template <class Run>
  void run(const std::string& name, Run kernels) const;

  std::shared_ptr<const Stage> stage_;
  std::string forward_name_;
  std::string backward_name_;
  Timing blank_;
};

}  // namespace mkldnn_bn::fused
