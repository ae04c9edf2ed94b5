#include "span_set.h"

#include <algorithm>

namespace mkldnn_bn {

void SpanSet::add(Span span) {
  if (span.empty()) return;
  for (auto next = by_end_.lower_bound(span.begin);
       next != by_end_.end() && next->second <= span.end;) {
    const Span run{next->second, next->first};
    ++next;
    span = {std::min(span.begin, run.begin), std::max(span.end, run.end)};
    erase(run);
  }
  insert(span);
}

void SpanSet::remove(Span span) {
  for (auto next = by_end_.upper_bound(span.begin);
       next != by_end_.end() && next->second < span.end;) {
    const Span run{next->second, next->first};
    ++next;
    erase(run);
    insert({run.begin, span.begin});
    insert({span.end, run.end});
  }
}

Span SpanSet::best_fit(std::size_t size) const {
  const auto found = by_size_.lower_bound({size, 0});
  return found == by_size_.end() ? Span{} : Span{found->second, found->second + found->first};
}

Span SpanSet::first_within(Span span) const {
  const auto found = by_end_.upper_bound(span.begin);
  if (found == by_end_.end()) return {};
  return {std::max(span.begin, found->second), std::min(span.end, found->first)};
}

Span SpanSet::run_with(std::uintptr_t address) const {
  const auto found = by_end_.upper_bound(address);
  return found == by_end_.end() || found->second > address ? Span{}
                                                           : Span{found->second, found->first};
}

Span SpanSet::last() const {
  return by_end_.empty() ? Span{} : Span{by_end_.rbegin()->second, by_end_.rbegin()->first};
}

void SpanSet::insert(Span run) {
  if (run.empty()) return;
  // Both nodes exist before either index has one.
  decltype(by_size_) spare{{run.size(), run.begin}};
  by_end_.emplace(run.end, run.begin);
  by_size_.merge(spare);
  bytes_ += run.size();
}

void SpanSet::erase(Span run) {
  by_end_.erase(run.end);
  by_size_.erase({run.size(), run.begin});
  bytes_ -= run.size();
}

}  // namespace mkldnn_bn
