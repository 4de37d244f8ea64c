/* A stand-in for libcuda.so that runs Taichi's kernels on the host, one thread after another. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "races.h"

/* Counters. */
long emulator_launches, emulator_syncs, emulator_downloads, emulator_lines, emulator_warps;
long emulator_longest; /* The most global accesses that one traced thread has made. */
/* Settings: the order of threads; and a number of threads for which to count each warp's cache lines. */
long emulator_shuffled, emulator_traced_threads;

enum { WARP = 32, LINE_BYTES = 128, LINE_SLOTS = 1 << 16, STACK_BYTES = 1 << 20, FAILED = 1 };
typedef void Kernel(void *parameter, unsigned thread, unsigned threads, unsigned block, unsigned blocks);
typedef struct { Kernel *run; void (**on_access)(uint64_t, int, int); char name[256]; } Function;

/* Taichi's own runtime module is not run. Kernels read only its pointer to their temporaries. */
static char handle;
static Function ask_size, start_runtime, other;
static void *runtime[8192], *temporaries[1 << 17];

#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return 0; }
#define ALLOCATES(name) int name(void **block, size_t bytes) { return posix_memalign(block, 256, bytes + 1); }
#define FREES(name) int name(void *block) { free(block); return 0; }
#define COPIES(name, down) \
    int name(void *to, void *from, size_t bytes) { emulator_downloads += down; memcpy(to, from, bytes); return 0; }

ANSWERS(cuDriverGetVersion, int, 12020) ANSWERS(cuDeviceGetCount, int, 1) ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDevicePrimaryCtxRetain, void *, &handle) ANSWERS(cuCtxGetCurrent, void *, &handle)
ANSWERS(cuDeviceGetName, char, '\0')
ANSWERS(cuPointerGetAttribute, unsigned, 2) /* Every pointer is device memory. */
ALLOCATES(cuMemAlloc_v2) ALLOCATES(cuMemAllocAsync) ALLOCATES(cuMemAllocManaged)
FREES(cuMemFree_v2) FREES(cuMemFreeAsync)
COPIES(cuMemcpyHtoD_v2, 0) COPIES(cuMemcpyHtoDAsync_v2, 0) COPIES(cuMemcpyDtoD_v2, 0)
COPIES(cuMemcpyDtoH_v2, 1) COPIES(cuMemcpyDtoHAsync_v2, 1)

int cuStreamSynchronize(void) { emulator_syncs++; return 0; }
int cuGetErrorName(int error, const char **name) { *name = "EMULATOR_ERROR"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "see the standard error"; return 0; }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = *total = (size_t)16 << 30;
    return 0;
}

/* A device so small that each thread takes several rows. */
int cuDeviceGetAttribute(int *answer, int attribute) {
    switch (attribute) {
    case 2: *answer = 1024; break;   /* threads in a block */
    case 16:                         /* multiprocessors */
    case 41:                         /* unified addressing */
    case 106:                        /* blocks on a multiprocessor */
    case 115: *answer = 1; break;    /* memory pools */
    case 75: *answer = 8; break;     /* major compute capability */
    case 97: *answer = 49152; break; /* shared memory */
    default: *answer = 0;
    }
    return 0;
}

/* Modules are named by their contents, so each is translated once. $EMULATOR_LOG lists those in use. */
int cuModuleLoadDataEx(void **module, const char *ptx) {
    uint64_t hash = 0;
    char source[4096], library[4096], command[16384];
    for (const char *c = ptx; *c; c++) hash = hash * 1099511628211 + *c;
    snprintf(source, sizeof source, "%s/%016lx.ptx", getenv("EMULATOR_MODULES"), hash);
    snprintf(library, sizeof library, "%s/%016lx.so", getenv("EMULATOR_MODULES"), hash);
    *module = &handle;
    if (strstr(ptx, ".entry runtime_initialize(")) return 0;
    if (access(library, F_OK)) {
        snprintf(command, sizeof command, "%s.%d", source, getpid());
        FILE *draft = fopen(command, "w");
        if (!draft || fputs(ptx, draft) < 0 || fclose(draft) || rename(command, source)) return FAILED;
        snprintf(command, sizeof command, "%s '%s' '%s'", getenv("EMULATOR_TRANSLATE"), source, library);
        if (system(command)) return FAILED;
    }
    FILE *log = getenv("EMULATOR_LOG") ? fopen(getenv("EMULATOR_LOG"), "a") : NULL;
    if (log) fprintf(log, "%s\n", source), fclose(log);
    return (*module = dlopen(library, RTLD_NOW)) ? 0 : FAILED;
}

int cuModuleGetFunction(Function **function, void *module, const char *name) {
    if (module == &handle) {
        *function = !strcmp(name, "runtime_get_memory_requirements") ? &ask_size
                  : !strcmp(name, "runtime_initialize") ? &start_runtime : &other;
        return 0;
    }
    static Function found; /* Taichi looks a function up again for each launch. */
    found = (Function){dlsym(module, name), dlsym(module, "on_access")};
    snprintf(found.name, sizeof found.name, "%s", name);
    *function = &found;
    return found.run ? 0 : FAILED;
}

static uint64_t lines[LINE_SLOTS];
static long line_owners[LINE_SLOTS];

/* Counts the different cache lines of the running warp, in a hash set. */
static void count_line(uint64_t address) {
    uint64_t line = address / LINE_BYTES, slot = line * 0x9E3779B97F4A7C15 >> 48;
    while (line_owners[slot] == emulator_warps && lines[slot] != line) slot = (slot + 1) % LINE_SLOTS;
    emulator_lines += line_owners[slot] != emulator_warps;
    line_owners[slot] = emulator_warps, lines[slot] = line;
}

static struct { unsigned number; long launch, accesses; int traced; uint64_t stack; } thread;

static void on_access(uint64_t address, int bytes, int kind) {
    if (thread.stack - address < STACK_BYTES) return; /* Local memory, through a generic pointer. */
    if (thread.traced) count_line(address);
    thread.accesses++;
    watch(thread.launch, thread.number, address, bytes, kind);
}

static void run(Function *function, void *parameter, unsigned blocks, unsigned threads) {
    int traced = thread.traced = emulator_traced_threads && threads > 1;
    if (traced) blocks = (emulator_traced_threads - 1) / threads + 1;
    *function->on_access = on_access;
    thread.launch++; /* Tests reset the public counter. */
    thread.stack = (uint64_t)__builtin_frame_address(0);
    unsigned count = blocks * threads, *order = malloc(count * sizeof *order), seed = emulator_launches;
    for (unsigned i = 0; i < count; i++) { /* Fisher and Yates's shuffle, from the inside out. */
        unsigned j = emulator_shuffled && !traced ? rand_r(&seed) % (i + 1) : i;
        order[i] = order[j], order[j] = i;
    }
    for (unsigned i = 0; i < count; i++) {
        emulator_warps += traced && i % WARP == 0;
        thread.number = order[i], thread.accesses = 0;
        function->run(parameter, order[i] % threads, threads, order[i] / threads, blocks);
        if (emulator_traced_threads && thread.accesses > emulator_longest) emulator_longest = thread.accesses;
    }
    free(order);
    report_conflicts(function->name);
}

int cuLaunchKernel(Function *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream, void **arguments) {
    emulator_launches++;
    if (function == &ask_size) {
        **(uint64_t **)arguments[0] = 1 << 12;
    } else if (function == &start_runtime) {
        for (size_t i = 0; i < sizeof runtime / sizeof *runtime; i++) runtime[i] = temporaries;
        **(void ***)arguments[0] = runtime;
    } else if (function != &other) {
        run(function, arguments[0], blocks, threads);
    }
    return 0;
}

SUCCEEDS(cuInit) SUCCEEDS(cuCtxCreate_v2) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuStreamCreate) SUCCEEDS(cuMemAdvise) SUCCEEDS(cuMemsetD8_v2) SUCCEEDS(cuMemsetD32_v2)
SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuDeviceGetDefaultMemPool) SUCCEEDS(cuFuncGetAttribute)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuOccupancyMaxActiveBlocksPerMultiprocessor) SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuImportExternalMemory) SUCCEEDS(cuImportExternalSemaphore) SUCCEEDS(cuSurfObjectCreate)
SUCCEEDS(cuExternalMemoryGetMappedBuffer) SUCCEEDS(cuExternalMemoryGetMappedMipmappedArray)
SUCCEEDS(cuMipmappedArrayGetLevel) SUCCEEDS(cuSignalExternalSemaphoresAsync)
SUCCEEDS(cuWaitExternalSemaphoresAsync)
