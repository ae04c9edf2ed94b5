// The part of DLPack 1.x's C exchange interface that we use. Through it, a tensor describes itself
// in nanoseconds, with no link to torch.
#pragma once

#include <cstdint>

namespace mkldnn_bn::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kSigned = 0;
constexpr std::uint8_t kUnsigned = 1;
constexpr std::uint8_t kFloat = 2;
constexpr std::uint8_t kBFloat = 4;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

// Each function returns 0, or sets a Python exception.
struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_version;
  const void* unused_functions[3];
  int (*describe)(void* python_tensor, Tensor* result);
};

}  // namespace mkldnn_bn::dlpack
