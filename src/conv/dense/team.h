// Runs a pass on a team of threads.
#pragma once

#include <memory>

#include "schedule.h"
#include "source.h"

namespace mkldnn_bn::dense {

// A schedule, with the scratch memory that it needs.
struct Plan : Schedule {
  int threads = 0;       // that were asked for
  Index own_floats = 0;  // for each thread
  Index shared_floats = 0;
};

// Remembers the last plans of a stage's passes. Any thread may use it.
class Plans {
 public:
  [[nodiscard]] std::shared_ptr<const Plan> of(const Call& call, Results makes, int threads) const;

 private:
  mutable std::vector<std::shared_ptr<const Plan>> known_;
};

void run(fused::Io& io, const Call& call, const Plan& plan);

// Each thread's estimated cycles, and what it writes of `target`.
Split split_of(Plan plan, const fused::Image& target);

}  // namespace mkldnn_bn::dense
