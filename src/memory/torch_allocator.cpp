#include "torch_allocator.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "arena.h"
#include "base/symbols.h"
#include "c10_abi.h"

#ifdef __x86_64__
// glibc 2.34 gave this a new version, which older systems lack.
asm(".symver dladdr1,dladdr1@GLIBC_2.3.3");
#endif

namespace mkldnn_bn::torch_allocator {
namespace {

// What we call in libc10.
struct Torch {
  c10::Allocator* (*current)();
  c10::Allocator* (*standard)();
  void (*replace)(c10::Allocator*, std::uint8_t priority);
  void* (*profiler)();
  void (*report_new)(void* profiler, void* data, std::size_t size);
  void (*report_delete)(void* profiler, void* data);
};

Torch torch;
c10::Allocator* previous = nullptr;
c10::Deleter previous_deleter = nullptr;
std::atomic<bool> everything{false};
thread_local int scopes = 0;

void delete_block(void* data) {
  torch.report_delete(torch.profiler(), data);
  arena::release(data);
}

void delete_any(void* data) { (arena::owns(data) ? delete_block : previous_deleter)(data); }

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    if (size >= arena::kMinBytes && (everything.load(std::memory_order_relaxed) || scopes > 0)) {
      if (void* data = arena::acquire(size)) {
        c10::DataPtr block{data, {data, delete_block}};
        torch.report_new(torch.profiler(), data, size);
        return block;
      }
    }
    arena::note_small_tensor();
    try {
      return previous->allocate(size);
    } catch (...) {
      if (!arena::empty()) throw;
    }
    return previous->allocate(size);
  }

  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return pointer.context.get_deleter() == delete_block || previous->is_simple_data_ptr(pointer);
  }

  [[nodiscard]] c10::Deleter raw_deleter() const override {
    return previous_deleter ? delete_any : nullptr;
  }

  void copy_data(void* destination, const void* source, std::size_t size) const override {
    previous->copy_data(destination, source, size);
  }
};

// Reads the base class's virtual table, and calls nothing through it.
void verify_virtual_functions(const Symbols& library) {
  constexpr int kHeader = 2;  // the offset and the type, before the first function
  void** table = nullptr;
  void* is_simple = nullptr;
  void* pure = nullptr;
  library.find("_ZTVN3c109AllocatorE", table);
  library.find("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE", is_simple);
  library.find("__cxa_pure_virtual", pure);
  Dl_info place{};
  void* entry = nullptr;
  dladdr1(static_cast<void*>(table), &place, &entry, RTLD_DL_SYMENT);
  const auto* symbol = static_cast<const ElfW(Sym)*>(entry);
  void** slots = table + kHeader;
  expect(symbol && symbol->st_size == (kHeader + c10::kSlots) * sizeof(void*) &&
             slots[c10::kAllocate] == pure && slots[c10::kIsSimple] == is_simple &&
             slots[c10::kRawDeleter] != pure && slots[c10::kCopyData] == pure,
         "torch's Allocator has other virtual functions than those we know");
}

// Has torch's own allocator build a DataPtr in a buffer with room to spare.
void verify_data_ptr(c10::Allocator& standard) {
  constexpr unsigned char kUnwritten = 0xa5;
  alignas(64) unsigned char buffer[16 * sizeof(c10::DataPtr)];
  std::memset(buffer, kUnwritten, sizeof buffer);
  auto* block = new (buffer) c10::DataPtr(standard.allocate(64));
  const volatile unsigned char* bytes = buffer;
  expect(block->data && block->data == block->context.get() &&
             block->context.get_deleter() == standard.raw_deleter() && block->device_type == 0 &&
             block->device_index == -1 &&
             std::all_of(bytes + sizeof(c10::DataPtr), bytes + sizeof buffer,
                         [](unsigned char byte) { return byte == kUnwritten; }),
         "torch's DataPtr has another layout than the one we know");
  block->~DataPtr();
}

void verify_and_replace(const std::string& name) {
  const Symbols library(name);
  verify_virtual_functions(library);
  library.find("_ZN3c1022GetDefaultCPUAllocatorEv", torch.standard);
  verify_data_ptr(*torch.standard());
  library.find("_ZN3c1015GetCPUAllocatorEv", torch.current);
  library.find("_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh", torch.replace);
  library.find("_ZN3c1025profiledCPUMemoryReporterEv", torch.profiler);
  library.find("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", torch.report_new);
  library.find("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", torch.report_delete);

  static auto* const ours = new ArenaAllocator;  // never destroyed: storages point to it
  previous = torch.current();
  previous_deleter = previous->raw_deleter();
  std::atomic_thread_fence(std::memory_order_release);
  torch.replace(ours, 0);
  expect(torch.current() == ours, "another library's allocator has priority");
}

}  // namespace

std::string install(const std::string& library) {
  static const std::string failure = [&]() -> std::string {
    try {
      verify_and_replace(library);
      return {};
    } catch (const std::runtime_error& error) {
      return error.what();
    }
  }();
  return failure;
}

void serve_everything(bool on) { everything = on; }

Scope::Scope() { ++scopes; }
Scope::~Scope() { --scopes; }

}  // namespace mkldnn_bn::torch_allocator
