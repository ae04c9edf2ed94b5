#include "span_set.h"

#include <algorithm>
#include <utility>

namespace mkldnn_bn {
namespace {

bool is_shorter(Span a, Span b) {
  return std::pair(a.size(), a.begin) < std::pair(b.size(), b.begin);
}

}  // namespace

void SpanSet::add(Span span) {
  if (span.empty()) return;
  for (;;) {
    const auto next = first_ending_after(std::max<std::uintptr_t>(span.begin, 1) - 1);
    if (next == by_address_.end() || next->begin > span.end) return insert(span);
    span = {std::min(span.begin, next->begin), std::max(span.end, next->end)};
    erase(*next);
  }
}

void SpanSet::remove(Span span) {
  while (!span.empty()) {
    const auto next = first_ending_after(span.begin);
    if (next == by_address_.end() || next->begin >= span.end) return;
    const Span run = *next;
    erase(run);
    insert({run.begin, span.begin});
    insert({span.end, run.end});
  }
}

Span SpanSet::best_fit(std::size_t size) const {
  const auto found = std::lower_bound(by_size_.begin(), by_size_.end(), Span{0, size}, is_shorter);
  return found == by_size_.end() ? Span{} : *found;
}

Span SpanSet::first_within(Span span) const {
  const auto found = first_ending_after(span.begin);
  if (found == by_address_.end()) return {};
  return {std::max(span.begin, found->begin), std::min(span.end, found->end)};
}

Span SpanSet::run_with(std::uintptr_t address) const {
  const auto found = first_ending_after(address);
  return found == by_address_.end() || found->begin > address ? Span{} : *found;
}

Span SpanSet::last() const { return by_address_.empty() ? Span{} : by_address_.back(); }

SpanSet::Runs::const_iterator SpanSet::first_ending_after(std::uintptr_t address) const {
  return std::partition_point(by_address_.begin(), by_address_.end(),
                              [=](Span run) { return run.end <= address; });
}

void SpanSet::insert(Span run) {
  if (run.empty()) return;
  // Both have room before either changes.
  for (Runs* runs : {&by_address_, &by_size_}) {
    if (runs->size() == runs->capacity()) runs->reserve(2 * runs->size() + 1);
  }
  by_address_.insert(first_ending_after(run.begin), run);
  by_size_.insert(std::lower_bound(by_size_.begin(), by_size_.end(), run, is_shorter), run);
  bytes_ += run.size();
}

void SpanSet::erase(Span run) {
  by_address_.erase(first_ending_after(run.begin));
  by_size_.erase(std::lower_bound(by_size_.begin(), by_size_.end(), run, is_shorter));
  bytes_ -= run.size();
}

}  // namespace mkldnn_bn
