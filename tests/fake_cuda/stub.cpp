// Preloaded into a CPU build of torch, so that autograd and the dispatcher accept tensors that say they are on CUDA.
// There is one device, with one stream, and switching to either does nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>

namespace {

constexpr auto kCuda = c10::DeviceType::CUDA;

struct OnlyDevice final : c10::impl::NoOpDeviceGuardImpl<kCuda> {
  c10::Device getDevice() const override { return {kCuda, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};

struct NoContext final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

C10_REGISTER_GUARD_IMPL(CUDA, OnlyDevice);

}  // namespace

// These two take the place of libtorch's own, which would say that there is no accelerator.
namespace at::accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return kCuda; }
}  // namespace at::accelerator

namespace at::detail {
const CUDAHooksInterface& getCUDAHooks() {
  static const NoContext hooks;
  return hooks;
}
}  // namespace at::detail
