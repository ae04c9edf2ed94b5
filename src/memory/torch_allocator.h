// Puts the arena under torch's CPU tensors.
#pragma once

#include <string>

namespace mkldnn_bn::torch_allocator {

// Puts our allocator in front of torch's, where it stays: `to_mkldnn()` tensors are freed through
// whichever is current. Until told otherwise it passes every request on, and its one effect is
// that a request that fails gets the arena's idle memory. `library` names the loaded libc10.
// Returns why that could not be done, or nothing. Callers hold the GIL.
std::string install(const std::string& library);

// Whether the large requests of every thread come from the arena.
void serve_everything(bool on);

// While one of these lives, this thread's large requests come from the arena.
class Scope {
 public:
  Scope();
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
};

}  // namespace mkldnn_bn::torch_allocator
