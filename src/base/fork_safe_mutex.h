#pragma once

#include <pthread.h>

#include <mutex>

namespace mkldnn_bn {

// One mutex per `Owner`, taken before every fork so that no child inherits it locked.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace mkldnn_bn
