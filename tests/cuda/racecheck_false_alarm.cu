// A correct kernel in which compute-sanitizer 2025.3 reports a race, in most launches. The report
// needs some warps to wait in __syncthreads while others pass a named barrier.
//
//   nvcc -arch=native racecheck_false_alarm.cu && compute-sanitizer --tool racecheck ./a.out

__global__ void kernel(int* out) {
  __shared__ int cells[64];
  if (threadIdx.x < 64) {
    for (int i = 0; i < 20; ++i) asm volatile("bar.sync 1, 64;" ::: "memory");
    cells[threadIdx.x] = threadIdx.x;
  }
  __syncthreads();
  out[threadIdx.x] = cells[threadIdx.x / 32];
}

int main() {
  int* out;
  cudaMalloc(&out, 1024 * sizeof(int));
  for (int i = 0; i < 50; ++i) kernel<<<1, 1024>>>(out);
  return cudaDeviceSynchronize();
}
