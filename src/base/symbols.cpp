#include "symbols.h"

#include <dlfcn.h>

#include <stdexcept>

#ifdef __x86_64__
// glibc 2.34 gave these a new version, which older systems lack.
asm(".symver dlopen,dlopen@GLIBC_2.2.5");
asm(".symver dlsym,dlsym@GLIBC_2.2.5");
#endif

namespace mkldnn_bn {

void expect(bool condition, const std::string& failure) {
  if (!condition) throw std::runtime_error(failure);
}

Symbols::Symbols(const std::string& library)
    : library_(dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
  expect(library_ != nullptr, library + " is not loaded");
}

void* Symbols::address_of(const char* name) const {
  void* address = dlsym(library_, name);
  expect(address != nullptr, std::string("torch has no symbol ") + name);
  return address;
}

}  // namespace mkldnn_bn
