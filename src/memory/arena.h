// Recycled memory for large tensors: faulting in fresh pages costs more than the kernels do.
// Every function may be called from any thread, without the GIL.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

namespace mkldnn_bn::arena {

// glibc serves smaller requests from a heap that it recycles itself.
constexpr std::size_t kMinBytes = std::size_t{128} << 10U;

// A block that starts on a page. Null if there is no memory even after the idle part is returned.
void* acquire(std::size_t size) noexcept;
// A tensor was made elsewhere. A long run of those shows that the idle memory is no longer needed.
void note_small_tensor() noexcept;
// Whether `data` is the start of a block that has not been released.
bool owns(const void* data) noexcept;
// Takes a block back. False, having done nothing, for any other pointer.
bool release(void* data) noexcept;

struct State {
  std::size_t live_bytes;
  std::size_t idle_bytes;
  std::size_t limit_bytes;
};

State state();
// Bounds the idle memory. With no value, the bound follows the memory that the process may take.
void set_limit(std::optional<std::size_t> idle_bytes);
// Returns the idle memory to the system, and says whether there was any.
bool empty() noexcept;
// Does that, and returns each block that is live now once it is released.
void drain();

// A block for native code's own use, which is null if `size` is 0. Throws std::bad_alloc.
using Scratch = std::unique_ptr<void, bool (*)(void*)>;
Scratch scratch(std::size_t size);

}  // namespace mkldnn_bn::arena
