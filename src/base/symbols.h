// Finds functions in a library that the process has loaded, and to which we are not linked.
#pragma once

#include <string>

namespace mkldnn_bn {

// Throws std::runtime_error with `failure` unless the condition holds.
void expect(bool condition, const std::string& failure);

class Symbols {
 public:
  // They include those of the libraries that it depends on.
  explicit Symbols(const std::string& library);

  // A member function takes its object as the first argument.
  template <class Pointer>
  void find(const char* name, Pointer& result) const {
    result = reinterpret_cast<Pointer>(address_of(name));
  }

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  void* library_;
};

}  // namespace mkldnn_bn
