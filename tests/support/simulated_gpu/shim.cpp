// Gives a CPU-only torch a device of type "cuda" whose memory is host memory. The kernels are in kernels.py.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

using namespace c10;
using std::optional;

namespace {

constexpr size_t kAlignment = 64;
DeviceIndex device_count = 0;
thread_local DeviceIndex thread_device = 0;  // Per thread, as in CUDA.
std::atomic<int> used_devices = 0;            // A bit for each device on which this process has allocated.

// Returns memory in which every float is NaN, so that reading it before writing shows.
void* allocate_poisoned(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
  TORCH_CHECK(data != nullptr, "CUDA out of memory");
  return memset(data, 0xff, bytes);
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = allocate_poisoned(bytes);
    used_devices |= 1 << thread_device;
    return {data, data, free, Device(kCUDA, thread_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_allocator;

// Ordinary host memory, whose addresses are remembered for is_pinned().
struct PinnedAllocator : Allocator {
  static inline std::mutex lock;
  static inline std::set<const void*>& blocks = *new std::set<const void*>;  // Outlives the tensors freed at exit.

  static bool owns(const void* data) {
    std::lock_guard guard(lock);
    return blocks.contains(data);
  }
  static void release(void* data) {
    std::lock_guard guard(lock);
    blocks.erase(data);
    free(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = allocate_poisoned(bytes);
    std::lock_guard guard(lock);
    if (data != nullptr) blocks.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

// Switches devices. Streams and events are simulated in Python, so C++ sees one stream that is always idle.
struct GuardImpl : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, thread_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) thread_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Tells torch that it has CUDA. Autograd then runs backward in a thread for each device.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return thread_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
};

at::Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                 optional<bool> /*pin_memory*/, optional<MemoryFormat> format) {
  DeviceGuard guard(*device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                         optional<Device> device, optional<bool> /*pin_memory*/) {
  DeviceGuard guard(*device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, dtype_or_default(dtype));
}

// Returns a CPU tensor on the same bytes, which keeps them alive.
at::Tensor on_host(const at::Tensor& tensor) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  // As on a GPU, reading must leave a copy-on-write mark in place.
  DataPtr data(const_cast<void*>(tensor.storage().data()), new Storage(tensor.storage()), release, kCPU);
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), GetCPUAllocator(),
                  /*resizable=*/true);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  return alias;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}
TORCH_LIBRARY(simulated_gpu, library) { library.def("on_host(Tensor tensor) -> Tensor"); }
TORCH_LIBRARY_IMPL(simulated_gpu, CUDA, library) { library.impl("on_host", on_host); }
TORCH_LIBRARY_IMPL(simulated_gpu, Autograd, library) { library.impl("on_host", on_host); }

extern "C" {

void install(int devices) {
  device_count = devices;
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new GuardImpl);
  SetAllocator(kCUDA, &device_allocator);
  // torch has made its stub hooks already and has no way to swap them, so ours are constructed in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

int get_device() { return thread_device; }
void set_device(int index) { thread_device = index; }
int get_used_devices() { return used_devices; }
}
