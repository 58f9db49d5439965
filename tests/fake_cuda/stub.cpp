// Preloaded into a CPU build of torch, so that autograd and the dispatcher accept tensors that say they are on CUDA.
// There is one device, with one stream, and switching to either does nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <mutex>
#include <optional>
#include <set>

namespace {

constexpr auto kCuda = c10::DeviceType::CUDA;

struct OnlyDevice final : c10::impl::NoOpDeviceGuardImpl<kCuda> {
  c10::Device getDevice() const override { return {kCuda, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

// Ordinary memory, whose addresses are remembered.
struct PinnedMemory final : c10::Allocator {
  static inline auto& lock = *new std::mutex;  // neither is destroyed, since tensors may outlive them at exit
  static inline auto& addresses = *new std::set<const void*>;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard guard(lock);
    addresses.insert(data);
    return {data, data, &release, c10::DeviceType::CPU};
  }
  static void release(void* data) {
    std::lock_guard guard(lock);
    addresses.erase(data);
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} pinned_memory;

struct NoContext final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  bool hasCUDA() const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(PinnedMemory::lock);
    return PinnedMemory::addresses.contains(data);
  }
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
