// Lets a module built on a newer system load where torch does: glibc 2.28, with GCC 8's libstdc++.
// Newer headers make calls that those lack. These definitions are hidden, so only we get them.
#include <new>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

// From glibc 2.32. Zero is always safe: it makes std::shared_ptr count atomically.
char __libc_single_threaded = 0;

// Since GCC 11, std::exception_ptr counts through two new functions. The old library still has the
// copy constructor and the destructor that did the same.
void copy_exception_ptr(void* to, const void* from);
void destroy_exception_ptr(void* self);
// By version, or the linker would take the inline ones, which call the new functions.
asm(".symver copy_exception_ptr,_ZNSt15__exception_ptr13exception_ptrC1ERKS0_@CXXABI_1.3.3");
asm(".symver destroy_exception_ptr,_ZNSt15__exception_ptr13exception_ptrD1Ev@CXXABI_1.3.3");

void add_reference(void* self) asm("_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv");
void drop_reference(void* self) asm("_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv");
[[noreturn]] void throw_bad_length() asm("_ZSt28__throw_bad_array_new_lengthv");

void add_reference(void* self) {
  void* copy = nullptr;
  copy_exception_ptr(static_cast<void*>(&copy), self);
}

void drop_reference(void* self) { destroy_exception_ptr(self); }

void throw_bad_length() { throw std::bad_array_new_length(); }
}
// NOLINTEND(bugprone-reserved-identifier)
