#include "threading.h"

#include <omp.h>
#include <pthread.h>

#include <cfenv>

namespace mkldnn_bn {
namespace {

constexpr Index kSerialBytes = Index{96} << 10;

thread_local bool forked = false;
[[maybe_unused]] const int kWatching = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// A forked child inherits libgomp's record of the forking thread's team but not the team, and would
// wait for it for ever. So the team is ended before a fork, and each process starts a new one when
// it needs one. That is safe only on a thread whose team has run: another's may be such a record.
void end_team_before_forks() {
  thread_local bool has_team = false;
  has_team = true;
  // Registered late, so that it runs before the arena is locked. An ending thread may free memory.
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] {
        if (has_team) omp_pause_resource_all(omp_pause_soft);
      },
      nullptr, nullptr);
}

}  // namespace

void Worker::barrier() const {
  if (team > 1) {
#pragma omp barrier
  }
}

bool was_forked() { return forked; }

int threads_for(Index bytes, int threads) { return bytes < kSerialBytes ? 1 : threads; }

void parallel(int threads, const std::function<void(Worker)>& body) {
  if (threads <= 1 || omp_in_parallel()) return body({0, 1});
  end_team_before_forks();
  // `torch.set_flush_denormal` reaches only the thread that calls it.
  femode_t callers;
  fegetmode(&callers);
#pragma omp parallel num_threads(threads)
  {
    femode_t own;
    fegetmode(&own);
    fesetmode(&callers);
    body({omp_get_thread_num(), omp_get_num_threads()});
    fesetmode(&own);
  }
}

FixedTeam::FixedTeam(int threads)
    : previous_threads_(omp_get_max_threads()), previous_dynamic_(omp_get_dynamic()) {
  omp_set_dynamic(0);
  // Starting a team is the one test that covers every setting that can shrink it.
  parallel(threads, [this](Worker worker) {
    if (worker.index == 0) size_ = worker.team;
  });
  omp_set_num_threads(size_);
}

FixedTeam::~FixedTeam() {
  omp_set_num_threads(previous_threads_);
  omp_set_dynamic(previous_dynamic_);
}

}  // namespace mkldnn_bn
