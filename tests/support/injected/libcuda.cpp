// Stands in for NVIDIA's driver, with the real header's names and signatures. GPU memory is a memfd.
//
// It is as strict as a driver may be: a thread needs a context, fresh memory holds garbage, a copy happens only
// when its stream is waited for, and the host cannot touch GPU memory, unless STAND_IN_VISIBLE lets interpreted
// kernels do so. With STAND_IN_APART, no peer's memory can be mapped.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr size_t CAPACITY = 1 << 30;

struct Range { char* real; size_t size; int fd; };
struct Exported { pid_t pid; int fd; size_t size; };

std::mutex lock;
std::map<CUdeviceptr, Range> ranges;
std::vector<std::function<void()>> queued;
thread_local CUcontext current;

#define ENTER std::lock_guard<std::mutex> held(lock); if (!current) return CUDA_ERROR_INVALID_CONTEXT

CUdeviceptr reveal(char* real, size_t size, int fd) {
  void* seen = getenv("STAND_IN_VISIBLE") ? real : mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ranges[CUdeviceptr(seen)] = {real, size, fd};
  return CUdeviceptr(seen);
}

char* map(int fd, size_t size) { return (char*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0); }

char* find(CUdeviceptr address, size_t size) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  auto& [base, range] = *--after;
  return address + size <= base + range.size ? range.real + (address - base) : nullptr;
}

CUresult release(CUdeviceptr address) {
  ENTER;
  auto found = ranges.extract(address);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  munmap(found.mapped().real, found.mapped().size);
  close(found.mapped().fd);
  return CUDA_SUCCESS;
}

CUresult enqueue(void* to, const void* from, size_t size, CUstream stream) {
  if (!to || !from || !stream) return CUDA_ERROR_INVALID_VALUE;
  queued.push_back([=] { memcpy(to, from, size); });
  return CUDA_SUCCESS;
}

auto pinned(void* host) {
  auto at = ranges.begin();
  while (at != ranges.end() && at->second.real != host) ++at;
  return at;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = 7; return index ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice) { snprintf(id, size, "0000:3B:00.0"); return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return CUDA_SUCCESS; }
CUresult cuCtxGetStreamPriorityRange(int* least, int* most) { ENTER; *least = 0, *most = -5; return CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) { return release(address); }
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return release(address); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY             ? "out of memory"
          : error == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED ? "peer access is not supported between these two devices"
                                                        : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = CUcontext(&ranges);
  return device == 7 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  ENTER;
  *stream = CUstream(&queued);
  return flags == CU_STREAM_NON_BLOCKING && priority < 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamSynchronize(CUstream) {
  ENTER;
  for (auto& work : queued) work();
  queued.clear();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER;
  int fd = size > CAPACITY ? -1 : memfd_create("gpu", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reveal((char*)memset(map(fd, size), 0xAB, size), size, fd);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  ENTER;
  if (!find(address, 1)) return CUDA_ERROR_NOT_FOUND;
  auto at = --ranges.upper_bound(address);
  *base = at->first, *size = at->second.size;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  ENTER;
  char* to = find(address, size);
  if (!to || !stream) return CUDA_ERROR_INVALID_VALUE;
  queued.push_back([=] { memset(to, value, size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER;
  return enqueue(find(to, size), find(from, size), size, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  ENTER;
  return enqueue(find(to, size), from, size, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER;
  return enqueue(to, find(from, size), size, stream);
}

CUresult cuMemHostRegister(void* host, size_t size, unsigned flags) {
  ENTER;
  if (pinned(host) != ranges.end()) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)) return CUDA_ERROR_INVALID_VALUE;
  reveal((char*)host, size, -1);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
  ENTER;
  if (pinned(host) == ranges.end()) return CUDA_ERROR_INVALID_VALUE;
  *address = pinned(host)->first;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* host) {
  ENTER;
  if (pinned(host) == ranges.end()) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  ranges.erase(pinned(host));
  return CUDA_SUCCESS;
}

// What matters goes at the handle's end, so that one which is cut short or passed wrongly is of no use.
CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  ENTER;
  if (!ranges.count(address)) return CUDA_ERROR_INVALID_VALUE;
  Exported exported{getpid(), ranges[address].fd, ranges[address].size};
  memcpy(handle->reserved + CU_IPC_HANDLE_SIZE - sizeof exported, &exported, sizeof exported);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  ENTER;
  Exported exported;
  memcpy(&exported, handle.reserved + CU_IPC_HANDLE_SIZE - sizeof exported, sizeof exported);
  if (exported.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (getenv("STAND_IN_APART")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.pid, exported.fd);
  int fd = flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? open(path, O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
  *address = reveal(map(fd, exported.size), exported.size, fd);
  return CUDA_SUCCESS;
}
