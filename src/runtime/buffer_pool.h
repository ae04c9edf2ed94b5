// Recycled memory for large outputs: faulting in fresh pages costs more than the kernels do.
#pragma once

#include <cstddef>

namespace mkldnn_bn {

// Memory from the pool, which gets it back when this is destroyed.
class PooledBuffer {
 public:
  // Out of memory, it empties the pool, tries again, and then throws std::bad_alloc.
  explicit PooledBuffer(std::size_t size);
  ~PooledBuffer();
  PooledBuffer(const PooledBuffer&) = delete;
  PooledBuffer& operator=(const PooledBuffer&) = delete;

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_;
  std::size_t capacity_;
};

struct PoolState {
  std::size_t live_bytes;
  std::size_t idle_bytes;
  std::size_t limit_bytes;
};

PoolState pool_state();
void set_pool_limit(std::size_t idle_bytes);
void empty_pool();

}  // namespace mkldnn_bn
