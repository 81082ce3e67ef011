// Stands in for the CUDA allocator's `allocate`. It is C++ because Rust cannot catch the refusal.
#include <cstddef>
#include <cstring>
#include <exception>
#include <typeinfo>

// `c10::DataPtr`. The destructor makes it a type that is returned through the caller's pointer,
// which is passed on untouched, so its true size does not matter.
struct DataPtr {
  ~DataPtr();
};

using Allocate = DataPtr (*)(void *allocator, size_t bytes);

extern "C" {
Allocate lowtide_before_allocate(size_t bytes);
bool lowtide_after_failure(size_t bytes, unsigned attempt);

DataPtr lowtide_allocate(void *allocator, size_t bytes) {
  for (unsigned attempt = 0;; attempt++) {
    std::exception_ptr failure;
    try {
      return lowtide_before_allocate(bytes)(allocator, bytes);
    } catch (const std::exception &error) {
      // An out-of-memory observer may throw anything, such as a KeyboardInterrupt. The name is that
      // of `c10::OutOfMemoryError`, whose library is not linked.
      if (std::strcmp(typeid(error).name(), "N3c1016OutOfMemoryErrorE") != 0) throw;
      failure = std::current_exception();
    }
    // Outside the handler, because Python may end a daemon thread from in here.
    if (!lowtide_after_failure(bytes, attempt)) std::rethrow_exception(failure);
  }
}
}
