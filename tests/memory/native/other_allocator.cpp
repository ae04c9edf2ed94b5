// Stands in for a torch whose allocator has gained a virtual function.
#include <cstddef>

namespace c10 {
struct DataPtr {};
struct Allocator {
  virtual ~Allocator() = default;
  virtual DataPtr allocate(std::size_t) = 0;
  virtual void added() = 0;
  virtual bool is_simple_data_ptr(const DataPtr&) const;
  virtual void* raw_deleter() const { return nullptr; }
  virtual void copy_data(void*, const void*, std::size_t) const = 0;
};
bool Allocator::is_simple_data_ptr(const DataPtr&) const { return true; }
}  // namespace c10
