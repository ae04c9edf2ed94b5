// Enumerations cross the binding by name.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "norm/problem.h"

namespace mkldnn_bn::python {

using Names = std::vector<std::string_view>;  // in the order of the enumerators

inline Names names(DType /*any*/) { return {"float32", "float64", "bfloat16", "float16"}; }
inline Names names(Layout /*any*/) { return {"contiguous", "channels_last", "blocked"}; }
inline Names names(Engine /*any*/) { return {"auto", "simd", "onednn"}; }
inline Names names(Source /*any*/) { return {"batch", "running", "shared"}; }
inline Names names(Activation /*any*/) {
#define MKLDNN_BN_NAME(name, Struct) #name,
  return {MKLDNN_BN_ACTIVATIONS(MKLDNN_BN_NAME)};
#undef MKLDNN_BN_NAME
}

template <class Enum>
Enum named(const std::string& name) {
  std::string known;
  int value = 0;
  for (const std::string_view candidate : names(Enum{})) {
    if (candidate == name) return static_cast<Enum>(value);
    known += (value++ ? ", " : "") + std::string(candidate);
  }
  throw std::invalid_argument("the kernels know " + known + ", but not '" + name + "'");
}

template <class Enum>
std::string_view name_of(Enum value) {
  return names(value)[static_cast<int>(value)];
}

}  // namespace mkldnn_bn::python
