// Gives a CPU build of torch a CUDA device whose memory is the host's. Its tensors are ordinary CUDA tensors to the
// dispatcher, to autograd and to other libraries. Each operator runs its CPU kernel on copies.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

namespace {

const c10::Device kDevice(c10::kCUDA, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} memory;

using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Device = std::optional<at::Device>;

at::Tensor empty(at::IntArrayRef size, Type type, Layout, Device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, Layout, Device, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, c10::dtype_or_default(type));
}

// Returns a CPU tensor on the same memory.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.nbytes() || !tensor.numel(), "an illegal memory access was encountered");
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU);
  c10::Storage alias(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data));
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(alias), c10::DispatchKey::CPU, tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return host;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) { return on_host(to).copy_(on_host(from)); }

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return copy_from(from, to, false);
}

void resize_storage(const at::Tensor& tensor, int64_t bytes) {
  at::native::resize_bytes_cpu(tensor.storage().unsafeGetStorageImpl(), bytes);
}

void with_the_cpus_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// A CUDA kernel takes no CPU tensor, except a scalar or an index.
void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  auto values = torch::jit::last(stack, arguments.size());
  auto check = [&](const at::Tensor& tensor) {
    bool is_on_host = tensor.defined() && tensor.is_cpu() && tensor.dim();
    TORCH_CHECK(!is_on_host, "Expected all tensors to be on the same device, in ", op.schema().name());
  };
  for (size_t index = 0; index < values.size(); ++index) {
    if (values[index].isTensor()) check(values[index].toTensor());
    if (values[index].isTensorList() && arguments[index].name() != "indices") {
      for (const at::Tensor& tensor : values[index].toTensorVector()) check(tensor);
    }
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY(fake_cuda, library) {
  c10::SetAllocator(c10::kCUDA, &memory);
  library.def("on_host(Tensor tensor) -> Tensor").impl("on_host", c10::kCUDA, on_host);
  library.def("resize_storage", resize_storage);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy);
  // These touch no values, so the CPU's kernels work on any device's tensors.
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                           "is_set_to", "set_.source_Storage", "set_.source_Tensor", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&with_the_cpus_kernel>());
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()); }
