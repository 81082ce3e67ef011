// Gives the mock GPU values, by wrapping PyTorch's CUDA kernels.
//
// The kernel's real host code runs first. It checks the arguments, allocates the results and the
// workspaces, and advances the generator. Then the CPU computes the op on the device's bytes, and
// the results are copied in. Whatever a kernel would not write, such as padding, stays dirty.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <mutex>

#include "tensors.hpp"

extern "C" {
void mock_dry(bool dry);
bool mock_is_dry();
bool mock_is_capturing();
void mock_count_launch();
}

namespace {

using c10::DispatchKey, c10::DispatchKeySet, c10::IValue, c10::OperatorHandle, c10::Stack;

// Python registers its references, and planted faults, under this key, which no tensor has.
constexpr DispatchKey REFERENCE = DispatchKey::PrivateUse3;

// No tensor has this key. It is excluded for as long as host code is in charge of the thread.
constexpr DispatchKey IN_HOST_CODE = DispatchKey::Vulkan;

// While this lives, what the thread launches and copies moves nothing.
struct Dry {
  c10::impl::ExcludeDispatchKeyGuard mark{IN_HOST_CODE};
  Dry() { mock_dry(true); }
  ~Dry() { mock_dry(false); }
};

// While this lives, ops are hidden from autograd, autocast, function transforms and every mode.
struct Hidden : c10::impl::ForceDispatchKeyGuard {
  Hidden()
      : ForceDispatchKeyGuard(
            DispatchKeySet(DispatchKey::BackendSelect),
            DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::PythonDispatcher) -
                DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Python) -
                DispatchKeySet({DispatchKey::BackendSelect, DispatchKey::Conjugate,
                                DispatchKey::Negative, DispatchKey::ZeroTensor})) {}
};

at::Generator generator_in(const Stack& arguments) {
  for (const auto& argument : arguments)
    if (argument.isGenerator()) return argument.toGenerator();
  return at::globalContext().defaultGenerator(at::Device(at::kCUDA, 0));
}

// The device generator's seed and offset as one number. They cannot be read during a capture.
uint64_t position_of(const at::Generator& generator) {
  static std::atomic<uint64_t> captured_draws;
  if (mock_is_capturing()) return captured_draws++;
  return c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + generator.get_offset());
}

bool is_half(const IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         (value.toTensor().dtype() == at::kHalf || value.toTensor().dtype() == at::kBFloat16);
}

at::Tensor upload(const at::Tensor& value, const IValue& out) {
  // In deterministic mode, new memory is filled by a kernel.
  Dry dry;
  at::Tensor target = out.isTensor() ? out.toTensor().resize_(value.sizes())
                                     : at::empty_like(value, value.options().device(at::kCUDA));
  store(target, value);
  return target;
}

// The CPU's own `_int_mm` is a plain loop. Sums of 1,024 products of bytes are exact in float32.
at::Tensor integer_product(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor total = a.new_zeros({a.size(0), b.size(1)}, at::TensorOptions(at::kInt));
  for (int64_t start = 0; start < a.size(1); start += 1024) {
    auto left = a.slice(1, start, start + 1024), right = b.slice(0, start, start + 1024);
    total.add_(left.to(at::kFloat).mm(right.to(at::kFloat)).to(at::kInt));
  }
  return total;
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(const OperatorHandle& op, const char* name, bool has_host_code, bool widens)
      : op_(op),
        name_(name),
        host_code_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        has_host_code_(has_host_code),
        depends_on_values_(op.hasTag(at::Tag::dynamic_output_shape) ||
                           op.hasTag(at::Tag::data_dependent_output)),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        widens_(widens) {}

  void operator()(const OperatorHandle&, DispatchKeySet keys, Stack* stack) {
    // An op that a hook runs in the middle of host code, under keys of its own, needs values too.
    bool was_dry = mock_is_dry();
    mock_dry(was_dry && c10::impl::tls_is_dispatch_key_excluded(IN_HOST_CODE));
    auto resume = c10::make_scope_exit([&] { mock_dry(was_dry); });
    Stack arguments = torch::jit::pop(*stack, declared().size());
    Stack results = mock_is_dry() ? run_host_code(keys, arguments) : run(keys, arguments);
    // This covers the temporaries of host code too, whose blocks another stream may still be using.
    for (size_t i = 0; i < results.size(); i++)
      if (mock_is_dry() || !returns_an_input(i)) touch(results[i], name_.c_str(), true);
    std::move(results.begin(), results.end(), std::back_inserter(*stack));
  }

 private:
  const std::vector<c10::Argument>& declared() const { return op_.schema().arguments(); }

  // An `out` argument does not count, since it may have moved when it was resized.
  bool returns_an_input(size_t result) const {
    return op_.schema().returns()[result].alias_info() && !declared().back().is_out();
  }

  // Whether the host has to read values, as for the size of a result. Indexing does so for masks.
  bool waits(const Stack& arguments) const {
    if (!depends_on_values_ || op_.schema().name() != "aten::index") return depends_on_values_;
    auto is_mask = [](const at::Tensor& index) { return index.itemsize() == 1; };
    return std::ranges::any_of(tensors_in(arguments[1]), is_mask);
  }

  Stack run(DispatchKeySet keys, const Stack& arguments) {
    // These come first, because the host code of a copy ends by waiting for it.
    for (size_t i = 0; i < arguments.size(); i++) {
      const auto* alias = declared()[i].alias_info();
      touch(arguments[i], name_.c_str(), alias && alias->isWrite());
    }
    uint64_t seed = is_random_ ? position_of(generator_in(arguments)) : 0;
    auto results = try_host_code(keys, arguments);
    Hidden hidden;
    if (!results) return run_without_host_code(arguments, seed);
    Stack computed = compute(arguments, seed);
    for (size_t i = 0; i < computed.size(); i++) {
      auto targets = tensors_in((*results)[i]), values = tensors_in(computed[i]);
      for (size_t j = 0; j < std::min(targets.size(), values.size()); j++)
        store(targets[j], values[j]);
    }
    return *results;
  }

  Stack run_host_code(DispatchKeySet keys, Stack stack) {
    host_code_.callBoxed(op_, keys, &stack);
    return stack;
  }

  std::optional<Stack> try_host_code(DispatchKeySet keys, const Stack& arguments) {
    if (!has_host_code_ || waits(arguments)) return {};
    try {
      Dry dry;
      return run_host_code(keys, arguments);
    } catch (const std::exception& error) {
      // PyTorch compiles some kernels at their first use, with more of the driver than the mock has.
      if (!strstr(error.what(), "undefined symbol: cu")) throw;
      return {};
    }
  }

  // One launch, with results that take their sizes from the CPU's.
  Stack run_without_host_code(Stack arguments, uint64_t seed) {
    mock_count_launch();
    if (waits(arguments)) c10::cuda::getCurrentCUDAStream(0).synchronize();
    if (is_random_ && !mock_is_capturing()) {
      at::Generator generator = generator_in(arguments);
      generator.set_offset(generator.get_offset() + 4);
    }
    // An alias cannot grow, as an `out` argument may have to.
    Stack outs;
    for (size_t i = 0; i < arguments.size(); i++) {
      if (!declared()[i].is_out() || !arguments[i].isTensor()) continue;
      outs.push_back(arguments[i]);
      arguments[i] = alias_of(arguments[i].toTensor()).new_empty({0});
    }
    Stack results = compute(arguments, seed);
    outs.resize(results.size());
    for (size_t i = 0; i < results.size(); i++) {
      if (returns_an_input(i)) {
        store(arguments[i].toTensor(), results[i].toTensor());
        results[i] = arguments[i];
      } else if (results[i].isTensorList()) {
        auto list = results[i].toTensorList();
        for (size_t j = 0; j < list.size(); j++) list.set(j, upload(list.get(j), {}));
      } else if (results[i].isTensor() && results[i].toTensor().defined()) {
        results[i] = upload(results[i].toTensor(), outs[i]);
      }
    }
    return results;
  }

  Stack compute(const Stack& arguments, uint64_t seed) {
    Stack stack;
    for (const auto& argument : arguments) {
      stack.push_back(on_host(argument));
      if (widens_ && is_half(argument)) stack.back() = stack.back().toTensor().to(at::kFloat);
    }
    if (!is_random_) return call_on_cpu(std::move(stack));
    // The CPU's draws become a function of the device's generator, and leave no trace.
    static std::recursive_mutex drawing;
    std::lock_guard lock(drawing);
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    auto restore = c10::make_scope_exit([&, state = generator.get_state()] {
      generator.set_state(state);
    });
    generator.set_current_seed(seed);
    return call_on_cpu(std::move(stack));
  }

  Stack call_on_cpu(Stack stack) {
    if (op_.hasKernelForDispatchKey(REFERENCE)) op_.callBoxedForDispatchKey(REFERENCE, stack);
    else if (op_.schema().name() == "aten::_int_mm")
      return {integer_product(stack[0].toTensor(), stack[1].toTensor())};
    else op_.callBoxed(stack);
    return stack;
  }

  OperatorHandle op_;
  std::string name_;
  c10::SafeKernelFunction host_code_;
  bool has_host_code_, depends_on_values_, is_random_, widens_;
};

}  // namespace

// Wraps the CUDA kernel of an op for the life of the process. Races are reported under `name`.
extern "C" void mock_wrap(const char* packet, const char* overload, const char* name,
                          bool has_host_code, bool widens) {
  auto& dispatcher = c10::Dispatcher::singleton();
  OperatorHandle op = dispatcher.findSchemaOrThrow(packet, overload);
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(op, name, has_host_code, widens)));
  // PyTorch warns that a kernel is being replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard guard(&silent);
  new auto(dispatcher.registerImpl(op.operator_name(), DispatchKey::CUDA, std::move(kernel),
                                   std::nullopt, nullptr, "the mock GPU"));
}
