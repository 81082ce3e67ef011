// Stands in for an allocator's `allocate`. It is C++ because Rust cannot catch the refusal.
#include <cstddef>
#include <cstring>
#include <exception>
#include <typeinfo>

// `c10::DataPtr`. The destructor makes it a type that is returned through the caller's pointer.
struct DataPtr {
  void *data, *deleter, *context;
  signed char device[2];
  ~DataPtr() {}
};

using Allocate = DataPtr (*)(void *allocator, size_t bytes);

extern "C" {
// These two may fill `spilled`, which then serves the request.
Allocate lowtide_before_allocate(void *allocator, size_t bytes, DataPtr *spilled);
bool lowtide_after_failure(size_t bytes, unsigned attempt, DataPtr *spilled);
void lowtide_set_inside(void *allocator, bool is_inside);

struct Inside {
  void *allocator;
  explicit Inside(void *it) : allocator(it) { lowtide_set_inside(allocator, true); }
  ~Inside() { lowtide_set_inside(allocator, false); }
};

DataPtr lowtide_allocate(void *allocator, size_t bytes) {
  DataPtr spilled{};
  for (unsigned attempt = 0; !spilled.data; attempt++) {
    std::exception_ptr failure;
    try {
      Allocate allocate = lowtide_before_allocate(allocator, bytes, &spilled);
      if (spilled.data) break;
      Inside inside(allocator);
      return allocate(allocator, bytes);
    } catch (const std::exception &error) {
      // An out-of-memory observer may throw anything, such as a KeyboardInterrupt. The name is that
      // of `c10::OutOfMemoryError`, whose library is not linked.
      if (std::strcmp(typeid(error).name(), "N3c1016OutOfMemoryErrorE") != 0) throw;
      failure = std::current_exception();
    }
    // Outside the handler, because Python may end a daemon thread from in here.
    if (!lowtide_after_failure(bytes, attempt, &spilled)) std::rethrow_exception(failure);
  }
  return spilled;
}
}
