// The CUDA runtime of one device whose memory is the host's. It counts what a step would wait for.

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

// benchmarks/cuda_traffic.py reads this.
struct {
    long uploads, uploaded_bytes, downloads, downloaded_bytes, waits, launches;
} traffic;

enum { VERSION = 13000, ALIGNMENT = 256, TO_DEVICE = 1, TO_HOST = 2 };
enum { MAJOR = 8, MULTIPROCESSORS = 108, WARP = 32, BLOCK = 1024, GRID = 65535 };
static const size_t MEMORY = (size_t)16 << 30;

// Memory. No kernel writes to it, and zeros are valid as indices and as sizes.

int cudaMalloc(void **memory, size_t size) {
    char *block = calloc(1, size + 2 * ALIGNMENT);
    if (!block) return 2;
    *memory = block + 2 * ALIGNMENT - (size_t)block % ALIGNMENT;
    ((void **)*memory)[-1] = block;
    return 0;
}
int cudaFree(void *memory) {
    if (memory) free(((void **)memory)[-1]);
    return 0;
}
int cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaMallocFromPoolAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFreeHost(void *memory) { return cudaFree(memory); }

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    memmove(to, from, size);
    if (direction == TO_DEVICE) traffic.uploads++, traffic.uploaded_bytes += size;
    if (direction == TO_HOST) traffic.downloads++, traffic.downloaded_bytes += size;
    return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    return cudaMemcpy(to, from, size, direction);
}
int cudaMemset(void *memory, int byte, size_t size) { return memset(memory, byte, size), 0; }
int cudaMemsetAsync(void *memory, int byte, size_t size) { return cudaMemset(memory, byte, size); }
int cudaMemGetInfo(size_t *available, size_t *total) { return *available = *total = MEMORY, 0; }

// Streams and kernels.

int cudaStreamSynchronize(void) { return traffic.waits++, 0; }
int cudaEventSynchronize(void) { return traffic.waits++, 0; }
int cudaLaunchKernel(void) { return traffic.launches++, 0; }
int __cudaLaunchKernel(void) { return traffic.launches++, 0; }
int __cudaGetKernel(void **kernel, void *function) { return *kernel = function, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    return function(data), 0;
}

// The device. Kernels divide by these limits, so none may be zero.

int cudaGetDevice(int *device) { return *device = 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaDriverGetVersion(int *version) { return *version = VERSION, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = VERSION, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }

struct properties {  // cudaDeviceProp
    char name[256], identifiers[32];
    size_t memory, shared_memory;
    int registers, warp;
    size_t pitch;
    int block, block_sides[3], grid_sides[3];
    size_t constant_memory;
    int major, minor;
    size_t alignments[2];
    int multiprocessors, other_limits[93];
};

int cudaGetDeviceProperties(struct properties *device) {
    *device = (struct properties){
        .name = "stand-in",
        .memory = MEMORY,
        .shared_memory = 48 << 10,
        .registers = 1 << 16,
        .warp = WARP,
        .block = BLOCK,
        .block_sides = {BLOCK, BLOCK, 64},
        .grid_sides = {0x7fffffff, GRID, GRID},
        .major = MAJOR,
        .multiprocessors = MULTIPROCESSORS,
        .other_limits = {[0 ... 92] = 2048},
    };
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {  // cudaDeviceAttr
    case 1: return *value = BLOCK, 0;
    case 5: return *value = 0x7fffffff, 0;
    case 10: return *value = WARP, 0;
    case 16: return *value = MULTIPROCESSORS, 0;
    case 75: return *value = MAJOR, 0;
    case 76: return *value = 0;  // the minor version
    default: return *value = GRID, 0;
    }
}

struct kernel {  // cudaFuncAttributes
    size_t memories[3];
    int block, registers, ptx_version, binary_version, others[4];
};

int cudaFuncGetAttributes(struct kernel *kernel) {
    *kernel = (struct kernel){.block = BLOCK, .ptx_version = 10 * MAJOR, .binary_version = 10 * MAJOR};
    return 0;
}
