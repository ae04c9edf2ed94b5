// The only OpenMP code. The runtime is the one that torch loaded.
#pragma once

#include <functional>

#include "norm/problem.h"

namespace mkldnn_bn {

struct Range {
  Index begin;
  Index end;

  [[nodiscard]] Index size() const { return end - begin; }
  bool operator==(Range other) const { return begin == other.begin && end == other.end; }
};

// A thread's place in the team that really started, which may be smaller than the one asked for.
struct Worker {
  int index;
  int team;

  [[nodiscard]] Range share(Index items) const {
    return {items * index / team, items * (index + 1) / team};
  }
  [[nodiscard]] Range share(Range items) const {
    const Range own = share(items.size());
    return {items.begin + own.begin, items.begin + own.end};
  }
  void barrier() const;
};

// All of `threads`, or one for a small tensor. Nothing in between: libgomp ends the threads that
// a smaller team leaves idle, and torch's next operation would have to start them again.
int threads_for(Index bytes, int threads);

// If so, torch may have started OpenMP's threads in the parent, and any team would wait for ever.
bool was_forked();

// Runs `body`, which must not throw, on every thread of a team, in the caller's floating-point
// mode.
void parallel(int threads, const std::function<void(Worker)>& body);

// Makes OpenMP's default team one that will really start, for as long as it lives. oneDNN's
// kernels spin on a barrier sized when the primitive is created, so a smaller team hangs.
class FixedTeam {
 public:
  explicit FixedTeam(int threads);
  ~FixedTeam();
  FixedTeam(const FixedTeam&) = delete;
  FixedTeam& operator=(const FixedTeam&) = delete;

  [[nodiscard]] int size() const { return size_; }

 private:
  int previous_threads_;
  int previous_dynamic_;
  int size_ = 1;
};

}  // namespace mkldnn_bn
