// Compares our declaration of torch's allocator interface with the headers that torch ships.
#include <c10/core/Allocator.h>

#include <cstdio>
#include <cstring>
#include <type_traits>

#include "memory/c10_abi.h"

namespace ours = mkldnn_bn::c10;

// A pointer to a virtual function holds the function's offset in the virtual table.
template <class Ours, class Theirs>
bool same_slot(Ours our_function, Theirs their_function) {
  return std::memcmp(&our_function, &their_function, sizeof(Ours)) == 0;
}

// The first function after the interface's own shows how many those are.
template <class Base>
struct Extended : Base {
  virtual void next() = 0;
};

static_assert(sizeof(ours::DataPtr) == sizeof(c10::DataPtr));
static_assert(sizeof(ours::Allocator) == sizeof(c10::Allocator));
static_assert(std::is_same_v<ours::Deleter, c10::DeleterFnPtr>);
static_assert(std::is_same_v<decltype(&c10::Allocator::allocate),
                             c10::DataPtr (c10::Allocator::*)(std::size_t)>);
static_assert(std::is_same_v<decltype(&c10::Allocator::copy_data),
                             void (c10::Allocator::*)(void*, const void*, std::size_t) const>);

int main() {
  using Ours = ours::Allocator;
  using Theirs = c10::Allocator;
  const bool slots = same_slot(&Ours::allocate, &Theirs::allocate) &&
                     same_slot(&Ours::is_simple_data_ptr, &Theirs::is_simple_data_ptr) &&
                     same_slot(&Ours::raw_deleter, &Theirs::raw_deleter) &&
                     same_slot(&Ours::copy_data, &Theirs::copy_data) &&
                     same_slot(&Extended<Ours>::next, &Extended<Theirs>::next);
  int data = 0, context = 0;
  const ours::Deleter deleter = [](void*) {};
  const ours::DataPtr mine{&data, {&context, deleter}};
  const auto& seen = *reinterpret_cast<const c10::DataPtr*>(&mine);
  const bool fields = seen.get() == &data && seen.get_context() == &context &&
                      seen.get_deleter() == deleter && seen.device().is_cpu() &&
                      !seen.device().has_index();
  std::printf("slots %d fields %d\n", slots, fields);
}
