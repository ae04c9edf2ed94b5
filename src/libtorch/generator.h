// Lends us the state of one of torch's CPU generators.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>

#include "base/symbols.h"
#include "random/kernels.h"

namespace mkldnn_bn::libtorch {

// Throws if this torch lacks a function, or its generator is not as we know it.
void load_generator(const Symbols& symbols);

// The start of a c10::GeneratorImpl.
struct Generator {
  void* virtual_functions;
  std::uint64_t references;
  std::mutex mutex;
  std::int8_t device_type;
  std::int8_t device_index;
};

// An at::mt19937, with room to spare.
struct Engine {
  std::uint64_t seed;
  std::int32_t left;  // one more than the words that are yet to be used
  bool seeded;
  std::uint32_t next;
  std::uint32_t words[random::kStateWords];
  std::byte spare[256];
};

// Lets `draw` advance a generator while no other thread can. Null stands for the default one.
// Returns false if it is not an ordinary CPU generator.
bool draw_from(Generator* generator, const std::function<void(random::Twister&)>& draw);

}  // namespace mkldnn_bn::libtorch
