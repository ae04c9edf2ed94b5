// A set of addresses, kept as its maximal runs. Lookups and changes take logarithmic time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>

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
  [[nodiscard]] std::size_t runs() const { return by_end_.size(); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [end, begin] : by_end_) visit(Span{begin, end});
  }

 private:
  void insert(Span run);
  void erase(Span run);

  std::map<std::uintptr_t, std::uintptr_t> by_end_;           // end, begin
  std::set<std::pair<std::size_t, std::uintptr_t>> by_size_;  // size, begin
  std::size_t bytes_ = 0;
};

}  // namespace mkldnn_bn
