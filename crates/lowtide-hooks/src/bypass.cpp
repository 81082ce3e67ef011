// Stands in for the functions that make views. It is C++ because they return a C++ object.
#include <cstddef>
#include <cstdint>
#include <utility>

// `at::Tensor`. The destructor makes it a type that is returned through the caller's pointer.
struct Tensor {
  void *implementation;
  ~Tensor() {}
};

// Each takes a tensor and at most four more words, all of which are passed in registers.
using Word = std::uintptr_t;
using View = Tensor (*)(Word, Word, Word, Word, Word);
constexpr std::size_t MOST_VIEWS = 16;

extern "C" {
bool lowtide_before_view();
void lowtide_after_view();
}

static View reals[MOST_VIEWS];

struct Bypass {
  bool is_taken = lowtide_before_view();
  ~Bypass() {
    if (is_taken) lowtide_after_view();
  }
};

template <std::size_t index> static Tensor view(Word self, Word a, Word b, Word c, Word d) {
  Bypass bypass;
  return reals[index](self, a, b, c, d);
}

template <std::size_t... all> static View stand_in(std::size_t index, std::index_sequence<all...>) {
  const View views[] = {view<all>...};
  return views[index];
}

// Returns the function that is to be called in place of `real`.
extern "C" View lowtide_wrap_view(std::size_t index, View real) {
  reals[index] = real;
  return stand_in(index, std::make_index_sequence<MOST_VIEWS>());
}
