/* Checks the status codes, then writes gamma samples from four threads to stdout. */
#include <assert.h>
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "isorand.h"

#define CHUNK_SIZE 1100001
static float samples[4 * CHUNK_SIZE];

static void *draw_chunk(void *chunk) {
    float *out = (float *)chunk;
    fesetround(FE_UPWARD);
    assert(isorand_cpu_gamma_f32_run(CHUNK_SIZE, 2.5, 0.1, 42, out - samples,
                                     out, NULL, 0, NULL) == 0);
    assert(fegetround() == FE_UPWARD);
    return NULL;
}

static int run_uniform(int64_t n, double low, double high, uint64_t offset, void *out) {
    return isorand_cpu_uniform_f32_run(n, low, high, 42, offset, out, NULL, 0, NULL);
}

int main(void) {
    float out[2] = {7, 7};
    size_t byte_count = 1;
    pthread_t threads[4];

    assert(isorand_abi_version() == ISORAND_ABI_VERSION);
    assert(strstr(isorand_status_text(ISORAND_WORKSPACE_TOO_SMALL), "workspace"));
    assert(strstr(isorand_status_text(-1), "unknown"));
    assert(isorand_cpu_uniform_f32_workspace_size(9, &byte_count) == 0 && byte_count == 0);
    assert(isorand_cpu_uniform_f32_workspace_size(-1, &byte_count) == 2);
    assert(isorand_cuda_uniform_f32_workspace_size(9, NULL) == 2);

    assert(run_uniform(0, 0, 1, 0, NULL) == 0);
    assert(run_uniform(1, 0, 1, 0, NULL) == 2);
    assert(run_uniform(-1, 0, 1, 0, out) == 2);
    assert(run_uniform(1, 1, 0, 0, out) == 2);
    assert(run_uniform(1, NAN, 1, 0, out) == 2);
    assert(run_uniform(1, 0, 1e39, 0, out) == 2);
    assert(run_uniform(1, 0, 1, 0, (char *)out + 1) == 2);
    assert(run_uniform(2, 0, 1, UINT64_MAX - 1, out) == 2);
    assert(isorand_cpu_uniform_f32_run(1, 0, 1, 42, 0, out, NULL, 8, NULL) == 2);
    assert(isorand_cpu_integers_i16_run(1, 0, 40000, 42, 0, out, NULL, 0, NULL) == 2);
    assert(isorand_cuda_uniform_f32_run(1, 1, 0, 42, 0, out, NULL, 0, NULL) == 2);
    assert(isorand_cuda_uniform_f32_run(0, 0, 1, 42, 0, NULL, NULL, 0, NULL) == 0);
    /* The test sets CUDA_VISIBLE_DEVICES to an empty string. */
    assert(isorand_cuda_uniform_f32_run(1, 0, 1, 42, 0, out, NULL, 0, NULL) == 3);
    assert(isorand_cuda_uniform_f32_run(1, 0, 1, 42, 0, out, NULL, 0, NULL) == 3);
    assert(out[0] == 7 && out[1] == 7);
    assert(run_uniform(1, 0, 1, UINT64_MAX - 1, out) == 0 && out[0] < 1 && out[1] == 7);

    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, draw_chunk, samples + i * CHUNK_SIZE);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    return fwrite(samples, sizeof samples, 1, stdout) != 1;
}
