// The bytes of device tensors: seen from the CPU, and reported to the check of stream order.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

extern "C" {
void mock_access(cudaStream_t stream, const char* op, const void* start, size_t size, size_t pitch,
                 size_t width, bool writes);
bool mock_is_pinned(const void* address);
}

// The bytes from the first element to the last, and the pitch and width of rows that have gaps.
struct Extent {
  size_t size, pitch = 0, width = 0;
};

inline Extent extent_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous() || !tensor.numel()) return {tensor.nbytes()};
  size_t size = tensor.itemsize(), pitch = 0, outer_size = 0;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) {
    size_t stride = tensor.stride(dim) * tensor.itemsize(), span = (tensor.size(dim) - 1) * stride;
    size += span;
    if (span && stride > pitch) pitch = stride, outer_size = span;
  }
  size_t width = size - outer_size;
  return width < pitch ? Extent{size, pitch, width} : Extent{size};
}

// The defined tensors in an argument or a result.
inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const auto& item : value.isList() ? value.toListRef() : c10::ArrayRef(value))
    if (item.isTensor() && item.toTensor().defined()) tensors.push_back(item.toTensor());
  return tensors;
}

// Reports an access on the current stream to each tensor that is on the device or pinned.
inline void touch(const c10::IValue& value, const char* op, bool writes) {
  for (const auto& tensor : tensors_in(value)) {
    if (!tensor.has_storage()) continue;
    // A single number on the host is read at the launch.
    if (!tensor.is_cuda() && !(tensor.dim() && mock_is_pinned(tensor.const_data_ptr()))) continue;
    auto [size, pitch, width] = extent_of(tensor);
    mock_access(c10::cuda::getCurrentCUDAStream(0), op, tensor.const_data_ptr(), size, pitch, width,
                writes);
  }
}

// A CPU tensor over the same bytes.
inline at::Tensor alias_of(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto options = at::TensorOptions(tensor.dtype());
  // Neither of these has any bytes.
  if (!tensor.numel() || tensor._is_zerotensor()) return at::empty(tensor.sizes(), options).zero_();
  void* address = const_cast<void*>(tensor.const_data_ptr());
  at::Tensor alias = at::from_blob(address, tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// An argument as a CPU kernel takes it.
inline c10::IValue on_host(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() ? alias_of(value.toTensor()) : value;
  if (value.isDevice()) return at::Device(at::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, on_host(list.get(i)));
  return list;
}

// Writes a CPU kernel's result to the device, unless it was computed in place.
inline void store(const at::Tensor& target, const at::Tensor& value) {
  if (target.numel() && value.numel() && target.const_data_ptr() != value.const_data_ptr())
    alias_of(target).copy_(value.reshape(target.sizes()));
}
