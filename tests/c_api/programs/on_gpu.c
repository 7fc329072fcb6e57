/* Writes the same samples as on_cpu.c, drawn on a GPU by four threads. It needs no toolkit. */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "isorand.h"

#define CHUNK_SIZE 1100001
#define CALL_DRIVER(name, types, ...) assert(((int(*) types)dlsym(driver, name))(__VA_ARGS__) == 0)

static float samples[4 * CHUNK_SIZE], *device_memory;
static void *cuda_stream;

/* These threads have no current context, and race to load the kernel. */
static void *draw_chunk(void *chunk) {
    float *out = chunk;
    assert(isorand_cuda_gamma_f32_run(CHUNK_SIZE, 2.5, 0.1, 42, out - device_memory,
                                      out, NULL, 0, cuda_stream) == 0);
    return NULL;
}

int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *graph;
    float *pooled_memory, first_sample;
    pthread_t threads[4];

    CALL_DRIVER("cuInit", (int), 0);
    CALL_DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    CALL_DRIVER("cuCtxSetCurrent", (void *), context);
    CALL_DRIVER("cuStreamCreate", (void **, int), &cuda_stream, 1);
    CALL_DRIVER("cuMemAlloc_v2", (float **, size_t), &device_memory, sizeof samples);
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, draw_chunk, device_memory + i * CHUNK_SIZE);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    CALL_DRIVER("cuStreamSynchronize", (void *), cuda_stream);
    CALL_DRIVER("cuMemcpyDtoH_v2", (void *, void *, size_t), samples, device_memory,
                sizeof samples);

    CALL_DRIVER("cuMemAllocAsync", (float **, size_t, void *), &pooled_memory, 4, NULL);
    assert(isorand_cuda_gamma_f32_run(1, 2.5, 0.1, 42, 0, pooled_memory, NULL, 0, NULL) == 0);
    CALL_DRIVER("cuMemcpyDtoH_v2", (void *, void *, size_t), &first_sample, pooled_memory, 4);
    assert(first_sample == samples[0]);

    assert(isorand_cuda_gamma_f32_run(1, 2.5, 0.1, 42, 0, &first_sample, NULL, 0, NULL) == 2);
    CALL_DRIVER("cuStreamBeginCapture_v2", (void *, int), cuda_stream, 0);
    assert(isorand_cuda_gamma_f32_run(1, 2.5, 0.1, 42, 0,
                                      device_memory, NULL, 0, cuda_stream) == 3);
    assert(isorand_cuda_uniform_f32_run(1, 0, 1, 42, 0, device_memory, NULL, 0, cuda_stream) == 3);
    CALL_DRIVER("cuStreamEndCapture", (void *, void **), cuda_stream, &graph);
    return fwrite(samples, sizeof samples, 1, stdout) != 1;
}
