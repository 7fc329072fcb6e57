/* A libcuda.so.1 with one device, which prints each call to stdout and runs no kernel.
 *
 * The test sets the exported variables. `out` is never dereferenced, so any address will do.
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define PRIMARY_CONTEXT 0x100
#define MULTIPROCESSOR_COUNT 132
#define LOG_CALL(format, ...) (printf("%s" format "\n", __func__, ##__VA_ARGS__), fflush(stdout))

uint64_t word_count; /* of the argument block */
uint64_t is_capturing, pointer_result, load_result, launch_result;
static uint64_t current_context;

static int cuInit(unsigned flags) { return LOG_CALL(" %u", flags); }

static int cuPointerGetAttribute(void *result, int attribute, uint64_t address) {
    LOG_CALL(" %d %lu", attribute, address);
    if (attribute == 9) *(int *)result = 0;
    else *(uint64_t *)result = attribute == 1 ? PRIMARY_CONTEXT : address;
    return pointer_result;
}

static int cuCtxGetCurrent(uint64_t *context) {
    *context = current_context;
    return LOG_CALL("");
}

static int cuCtxGetDevice(int *device) {
    *device = 0;
    return LOG_CALL("");
}

static int cuCtxPushCurrent(uint64_t context) {
    current_context = context;
    return LOG_CALL(" %lu", context);
}

static int cuCtxPopCurrent(uint64_t *context) {
    *context = current_context;
    current_context = 0;
    return LOG_CALL("");
}

static int cuStreamIsCapturing(uint64_t cuda_stream, int *status) {
    *status = is_capturing;
    return LOG_CALL(" %lu", cuda_stream);
}

static int cuThreadExchangeStreamCaptureMode(int *mode) {
    static int thread_mode;
    int previous_mode = thread_mode;
    thread_mode = *mode;
    *mode = previous_mode;
    return LOG_CALL(" %d", thread_mode);
}

static int cuDeviceGetAttribute(int *result, int attribute, int device) {
    *result = attribute == 16 ? MULTIPROCESSOR_COUNT : 0;
    return LOG_CALL(" %d %d", attribute, device);
}

static int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return LOG_CALL(" %d", device);
}

static int cuDevicePrimaryCtxRetain(uint64_t *context, int device) {
    *context = PRIMARY_CONTEXT;
    return LOG_CALL(" %d", device);
}

/* A library's handle and its kernel's handle are the address of its PTX. */
static int cuLibraryLoadData(const char **library, const char *ptx) {
    LOG_CALL("");
    *library = ptx;
    return load_result;
}

static int cuLibraryGetKernel(const char **kernel, const char *library, const char *name) {
    *kernel = library;
    return LOG_CALL(" %s", name);
}

/* Prints the grid, the block, the shared memory size, the stream, and then the argument block. */
static int cuLaunchKernel(const char *ptx, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, uint64_t cuda_stream, uint64_t **parameters,
                          void *extra) {
    if (!strstr(ptx, ".entry fill") || current_context != PRIMARY_CONTEXT || extra) return 1;
    printf("cuLaunchKernel %u %u %u %u %u %u %u %lu", grid_x, grid_y, grid_z, block_x, block_y,
           block_z, shared_bytes, cuda_stream);
    for (uint64_t i = 0; i < word_count; i++) printf(" %lu", parameters[0][i]);
    printf("\n");
    fflush(stdout);
    return launch_result;
}

#define RESOLVE(function) if (!strcmp(name, #function)) *address = (void *)function

int cuGetProcAddress_v2(const char *name, void **address, int version, long flags, void *status) {
    RESOLVE(cuInit);
    RESOLVE(cuPointerGetAttribute);
    RESOLVE(cuCtxGetCurrent);
    RESOLVE(cuCtxGetDevice);
    RESOLVE(cuCtxPushCurrent);
    RESOLVE(cuCtxPopCurrent);
    RESOLVE(cuStreamIsCapturing);
    RESOLVE(cuThreadExchangeStreamCaptureMode);
    RESOLVE(cuDeviceGetAttribute);
    RESOLVE(cuDevicePrimaryCtxGetState);
    RESOLVE(cuDevicePrimaryCtxRetain);
    RESOLVE(cuLibraryLoadData);
    RESOLVE(cuLibraryGetKernel);
    RESOLVE(cuLaunchKernel);
    return 0;
}
