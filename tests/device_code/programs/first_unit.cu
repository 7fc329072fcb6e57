// With second_unit.cu, a program whose translation units use the same functions and tables.
#include "isorand_device.cuh"
#include "isorand_device.cuh"

#include <cstdio>
#include <cuda_runtime.h>

void launch_second_kernel(float *out, isorand::Stream stream);

__global__ void fill_first_half(float *out, isorand::Stream stream) {
    out[threadIdx.x] = isorand::gamma<float>(stream, threadIdx.x, 2.5, 1);
}

int main() {
    float samples[64], *out;
    if (cudaMalloc(&out, sizeof samples)) return 1;
    fill_first_half<<<1, 32>>>(out, 7);
    launch_second_kernel(out, isorand::Stream(7, 0, 0));
    if (cudaMemcpy(samples, out, sizeof samples, cudaMemcpyDeviceToHost)) return 1;
    for (float sample : samples) std::printf("%a\n", sample);
}
