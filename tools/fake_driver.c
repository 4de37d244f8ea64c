/* A CUDA driver that runs nothing, so that Taichi will compile for a GPU that is not there.
 * It appends each PTX module to $FAKE_DRIVER_OUT, and counts the calls that would stall a real one. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int fake_downloads, fake_syncs, fake_launches;

#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return 0; }
#define ALLOCATES(name) int name(void **block, size_t bytes) { *block = calloc(1, bytes + 1); return 0; }
#define COUNTS(name, counter) int name(void) { counter++; return 0; }

static char handle;
ANSWERS(cuDriverGetVersion, int, 12020) ANSWERS(cuDeviceGetCount, int, 1) ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDevicePrimaryCtxRetain, void *, &handle) ANSWERS(cuCtxGetCurrent, void *, &handle)
ANSWERS(cuModuleGetFunction, void *, &handle) ANSWERS(cuDeviceGetName, char, '\0')
ANSWERS(cuPointerGetAttribute, unsigned, 2) /* Every pointer is device memory. */
ALLOCATES(cuMemAlloc_v2) ALLOCATES(cuMemAllocAsync) ALLOCATES(cuMemAllocManaged)
COUNTS(cuStreamSynchronize, fake_syncs) COUNTS(cuLaunchKernel, fake_launches)
COUNTS(cuMemcpyDtoHAsync_v2, fake_downloads)

int cuDeviceGetAttribute(int *answer, int attribute) {
    switch (attribute) {
    case 2: *answer = 1024; break;   /* threads in a block */
    case 16: *answer = 108; break;   /* multiprocessors */
    case 41:                         /* unified addressing */
    case 115: *answer = 1; break;    /* memory pools */
    case 75: *answer = 8; break;     /* major compute capability */
    case 97: *answer = 49152; break; /* shared memory */
    case 106: *answer = 32; break;   /* blocks on a multiprocessor */
    default: *answer = 0;
    }
    return 0;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = *total = (size_t)16 << 30;
    return 0;
}

/* While it starts, Taichi reads back sizes and pointers, and needs only that they are not zero. */
int cuMemcpyDtoH_v2(void *host, void *device, size_t bytes) {
    if (bytes == sizeof(uint64_t)) *(uint64_t *)host = 1 << 12;
    fake_downloads++;
    return 0;
}

int cuModuleLoadDataEx(void **module, const char *ptx) {
    FILE *out = fopen(getenv("FAKE_DRIVER_OUT"), "a");
    fwrite(ptx, 1, strlen(ptx) + 1, out);
    *module = &handle;
    return fclose(out);
}

SUCCEEDS(cuInit) SUCCEEDS(cuGetErrorName) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuCtxCreate_v2)
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuStreamCreate) SUCCEEDS(cuMemAdvise)
SUCCEEDS(cuMemcpyHtoD_v2) SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuMemcpyDtoD_v2) SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeAsync) SUCCEEDS(cuMemsetD8_v2) SUCCEEDS(cuMemsetD32_v2) SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuDeviceGetDefaultMemPool) SUCCEEDS(cuFuncGetAttribute) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuOccupancyMaxActiveBlocksPerMultiprocessor) SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventDestroy)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuImportExternalMemory) SUCCEEDS(cuImportExternalSemaphore) SUCCEEDS(cuSurfObjectCreate)
SUCCEEDS(cuExternalMemoryGetMappedBuffer) SUCCEEDS(cuExternalMemoryGetMappedMipmappedArray)
SUCCEEDS(cuMipmappedArrayGetLevel) SUCCEEDS(cuSignalExternalSemaphoresAsync)
SUCCEEDS(cuWaitExternalSemaphoresAsync)
