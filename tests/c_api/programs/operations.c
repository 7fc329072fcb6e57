/* Writes one draw of each kind from a child stream to stdout. It is valid C and C++. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "isorand.h"

static uint64_t offset;

static void write_samples(const void *samples, size_t item_size, size_t count) {
    assert(fwrite(samples, item_size, count, stdout) == count);
    offset += count;
}

int main(void) {
    const float shapes[] = {0.5f, 1, 8}, scale = 2, logits[] = {0, 1, 2, 2, 1, 0};
    const double pvals[] = {0.25, 0.25, 0.5};
    isorand_stream stream = {42, 0};
    float reals[5];
    int64_t integers[100];
    size_t bytes;
    void *workspace;

    assert(isorand_stream_fold_in(NULL, 1, &stream) == ISORAND_INVALID);
    assert(isorand_stream_spawn(&stream, 1, NULL) == ISORAND_INVALID);
    assert(isorand_cpu_gamma_f32_run_stream(5, 1, 1, NULL, 0, reals, NULL, 0, NULL)
           == ISORAND_INVALID);
    assert(!isorand_stream_fold_in(&stream, (uint64_t)-7, &stream));
    assert(!isorand_stream_spawn(&stream, 1, &stream));

    assert(!isorand_cpu_gamma_f32_run_stream(5, 2.5, 0.1, &stream, offset, reals, NULL, 0, NULL));
    write_samples(reals, sizeof *reals, 5);
    assert(!isorand_cpu_gamma_arrays_f32_run_stream(3, shapes, 1, &scale, 0, &stream, offset,
                                                    reals, NULL, 0, NULL));
    write_samples(reals, sizeof *reals, 3);

    assert(!isorand_cpu_permutation_i64_workspace_size(100, &bytes));
    workspace = malloc(bytes);
    assert(!isorand_cpu_permutation_i64_run_stream(100, &stream, offset, integers, workspace,
                                                   bytes, NULL));
    write_samples(integers, sizeof *integers, 100);

    assert(!isorand_cpu_categorical_logits_f32_workspace_size(20, 2, 3, &bytes));
    workspace = realloc(workspace, bytes);
    assert(!isorand_cpu_categorical_logits_f32_run_stream(
        20, 2, 3, logits, 0.5, 2, 1, 0, &stream, offset, integers, workspace, bytes, NULL));
    write_samples(integers, sizeof *integers, 40);

    assert(!isorand_cpu_multinomial_i64_workspace_size(4, 1, 3, &bytes));
    workspace = realloc(workspace, bytes);
    assert(!isorand_cpu_multinomial_i64_run_stream(4, 1, 3, 1000, pvals, &stream, offset,
                                                   integers, workspace, bytes, NULL));
    write_samples(integers, sizeof *integers, 12);
    free(workspace);
    return 0;
}
