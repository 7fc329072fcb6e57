#include "isorand_device.cuh"

__global__ void fill_second_half(float *out, isorand::Stream stream) {
    unsigned position = 32 + 4 * threadIdx.x;
    for (float sample : isorand::gamma4<float>(stream, position, 2.5f, 1.0f)) out[position++] = sample;
}

void launch_second_kernel(float *out, isorand::Stream stream) { fill_second_half<<<1, 8>>>(out, stream); }
