// A set of addresses, kept as its maximal runs.
//
// Most changes come just after a kernel has left the caches cold. Sorted arrays then take far fewer
// misses than trees would, which outweighs moving their items.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mkldnn_bn {

struct Span {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::size_t size() const { return end - begin; }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(begin); }
};

// A change that throws std::bad_alloc may forget addresses, but never invents any.
class SpanSet {
 public:
  void add(Span span);
  void remove(Span span);

  // These return an empty span if there is none.
  // The shortest run of at least `size`, and of equals the lowest.
  [[nodiscard]] Span best_fit(std::size_t size) const;
  // The lowest run of members within `span`.
  [[nodiscard]] Span first_within(Span span) const;
  [[nodiscard]] Span run_with(std::uintptr_t address) const;
  [[nodiscard]] Span last() const;

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::size_t runs() const { return by_address_.size(); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Span run : by_address_) visit(run);
  }

 private:
  using Runs = std::vector<Span>;

  [[nodiscard]] Runs::const_iterator first_ending_after(std::uintptr_t address) const;
  void insert(Span run);
  void erase(Span run);

  Runs by_address_;
  Runs by_size_;  // and equals by address
  std::size_t bytes_ = 0;
};

}  // namespace mkldnn_bn
