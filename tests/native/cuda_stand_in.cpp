// Takes the place of the CUDA runtime and cuBLAS, by LD_PRELOAD. It describes an H100, holds each launch to
// that card's limits, prints its name, and computes nothing. So all of ggml's host code runs, with no card.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {

constexpr size_t kMemory = size_t{80} << 30, kSharedMemory = 227 << 10;
cudaError_t last_error = cudaSuccess;
cudaLaunchConfig_t pushed;

// Never destroyed, and made on first use: ggml calls before main and after it.
template <class Value>
Value& by_address(const void* address) {
    static auto* all = new std::map<const void*, Value>;
    return (*all)[address];
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared) {
    const char* lower = std::getenv("CUDA_STAND_IN_GRID");
    const unsigned most = lower ? std::atoi(lower) : 65535, threads = block.x * block.y * block.z;
    std::printf("launch %s\n", by_address<std::string>(kernel).c_str());
    const bool fits = grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y <= most && grid.z <= most &&
                      threads && threads <= 1024 && block.z <= 64 && shared <= kSharedMemory;
    return fits ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

template <class T, class Value>
cudaError_t give(T* out, Value value) {
    *out = T(value);
    return cudaSuccess;
}

}  // namespace

// These need no arguments, so they are defined under other names than their declarations have.
#define DEFINE(name, body)                \
    int stand_in_##name() __asm__(#name); \
    int stand_in_##name() { return body, 0; }
#define SUCCEEDS(name) DEFINE(name, (void)0)
#define IS_PRINTED(name) DEFINE(name, std::puts("launch " #name))

extern "C" {

SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphExecUpdate)
SUCCEEDS(cudaMemcpy2DAsync)
SUCCEEDS(cudaMemset)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamBeginCapture)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
IS_PRINTED(cublasGemmBatchedEx)
IS_PRINTED(cublasGemmEx)
IS_PRINTED(cublasGemmStridedBatchedEx)
IS_PRINTED(cublasSgemm_v2)
IS_PRINTED(cudaGraphLaunch)

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "not in the stand-in";
}
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return give(value, 1); }
cudaError_t cudaDeviceGetPCIBusId(char* id, int, int) { return give(id, 0); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return give(free, *total = kMemory); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return give(stream, &pushed); }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) { return give(graph, &pushed); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t, unsigned long long) {
    return give(instance, &pushed);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
    return give(blocks, 2);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    return give(&attributes->ptxVersion, 90);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
    *card = {};
    std::strcpy(card->name, "a stand-in that computes nothing");
    card->major = 9;
    card->multiProcessorCount = 132;
    card->warpSize = 32;
    card->totalGlobalMem = kMemory;
    card->sharedMemPerBlock = 48 << 10;
    card->sharedMemPerBlockOptin = kSharedMemory;
    return cudaSuccess;
}

// Addresses alone: nothing may touch them.
cudaError_t cudaMalloc(void** memory, size_t bytes) {
    if (bytes > kMemory) return last_error = cudaErrorMemoryAllocation;
    *memory = mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return give(&by_address<size_t>(*memory), bytes + 1);
}
cudaError_t cudaFree(void* memory) {
    return cudaError_t(memory && munmap(memory, by_address<size_t>(memory)));
}
cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, bytes);
    return cudaSuccess;
}
cudaError_t cudaMallocHost(void** memory, size_t bytes) {
    return give(memory, std::aligned_alloc(256, (bytes / 256 + 1) * 256));
}
cudaError_t cudaFreeHost(void* memory) { return std::free(memory), cudaSuccess; }

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
    by_address<std::string>(kernel) = name;
}
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) { return give(kernel, function); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = {grid, block, shared, stream, nullptr, 0};
    return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared = pushed.dynamicSmemBytes;
    return give(stream, pushed.stream);
}
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void**, size_t shared,
                               cudaStream_t) {
    return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
    return launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

}  // extern "C"
