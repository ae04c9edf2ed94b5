// torch's allocator interface, declared here so that nothing links libtorch. A test compares it
// with torch's headers, and `torch_allocator::install` with the library that is loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace mkldnn_bn::c10 {

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> context;
  std::int8_t device_type = 0;  // the CPU
  std::int8_t device_index = -1;
};

struct Allocator {
  virtual ~Allocator() = default;
  virtual DataPtr allocate(std::size_t size) = 0;
  [[nodiscard]] virtual bool is_simple_data_ptr(const DataPtr& pointer) const = 0;
  [[nodiscard]] virtual Deleter raw_deleter() const = 0;
  virtual void copy_data(void* destination, const void* source, std::size_t size) const = 0;
};

// The entries of its virtual table. A destructor takes two.
enum Slot : std::uint8_t { kAllocate = 2, kIsSimple, kRawDeleter, kCopyData, kSlots };

}  // namespace mkldnn_bn::c10
