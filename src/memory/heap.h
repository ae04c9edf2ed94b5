// One best-fit, coalescing heap on huge pages. Each of its addresses is live, idle (it has memory,
// and waits for reuse) or without memory.
#pragma once

#include <chrono>
#include <unordered_map>

#include "address_space.h"
#include "arena.h"

namespace mkldnn_bn::arena {

std::size_t page_size();

// Its bookkeeping may throw std::bad_alloc. Addresses are then lost, but never handed out twice.
class Heap {
 public:
  using Clock = std::chrono::steady_clock;

  void* acquire(std::size_t requested);
  [[nodiscard]] bool owns(const void* data) const { return live_.count(data) != 0; }
  void release(const void* data);

  // Returns idle memory to the system until at most `limit` bytes are left.
  void trim(std::size_t limit);
  void set_limit(std::optional<std::size_t> idle_bytes);
  // This many small tensors have been made since the last block.
  void note_lull(std::size_t small_tensors);
  void stop_recycling_live_blocks() { ++generation_; }

  [[nodiscard]] std::size_t idle_bytes() const { return idle_.bytes(); }
  State state() { return {live_bytes_, idle_.bytes(), limit()}; }

  void before_fork();
  void in_parent();
  void in_child();

 private:
  struct Block {
    Span span;
    std::size_t generation;
    bool apart;  // from the heap, in a mapping of its own
  };

  Span carve(std::size_t size);
  void grow(std::size_t size);
  void take_idle(Span span);
  void age();
  std::size_t spare();
  std::size_t limit();
  void keep_bounds();
  void offer(std::size_t released);

  AddressSpace space_;
  std::unordered_map<const void*, Block> live_;
  SpanSet idle_;
  SpanSet unused_;     // idle, or without memory
  SpanSet untouched_;  // idle since the epoch began
  SpanSet offered_;    // idle, and the kernel may take it
  SpanSet unforked_;   // idle, and kept from the child of a fork that is under way
  std::size_t live_bytes_ = 0;
  std::size_t largest_released_ = 0;
  std::size_t unoffered_ = 0;
  std::size_t generation_ = 0;

  std::size_t allocations_left_ = 0;  // in this epoch
  std::size_t peak_blocks_ = 0;
  std::size_t peak_bytes_ = 0;
  std::size_t last_peak_bytes_ = 0;
  std::size_t false_lulls_ = 0;
  Clock::time_point lull_;  // when one last emptied the heap

  std::optional<std::size_t> fixed_limit_;
  std::size_t room_ = 0;
  Clock::time_point measured_;
};

// A lull is a multiple of this many small tensors.
constexpr std::size_t kLullTensors = 2048;

}  // namespace mkldnn_bn::arena
