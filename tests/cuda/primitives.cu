// Each building block of the tensor-core kernels by itself. The data are small integers, so every
// result is exact.

#define ORTOPS_BOUNDED_WAITS

#include <cstdio>
#include <vector>

#include "cuda/common/gemm_sm80.cuh"
#include "cuda/common/gemm_sm90.cuh"
#include "cuda/common/tma_loader.cuh"

using namespace ortops;
using namespace ortops::cuda;

constexpr int kRows = 64, kKeys = 80, kHeadDim = 128;

__device__ int mismatches;

ORTOPS_SHARED float entry(int row, int column) {
  return (row * 7 + column * 3 + row * column) % 9 - 4;
}

ORTOPS_DEVICE void expect(bool holds) {
  if (!holds) atomicAdd(&mismatches, 1);
}

template <int kCount>
ORTOPS_DEVICE void fill(Tile<Half, kCount, kHeadDim>& tile, int first_row) {
  for (int i = threadIdx.x; i < kCount * kHeadDim / 8; i += blockDim.x) {
    const int row = i / (kHeadDim / 8), chunk = i % (kHeadDim / 8);
    store_chunk(tile.at(row, chunk),
                make_chunk<Half>([&](int c) { return entry(first_row + row, chunk * 8 + c); }));
  }
  ptx::fence_async_proxy();
  __syncthreads();
}

// Calls visit(value, row, column) for this thread's part of an accumulator.
template <int kBlocks, class Visit>
ORTOPS_DEVICE void each(float (&c)[kBlocks][4], Visit visit) {
#pragma unroll
  for (int e = 0; e < kBlocks * 4; ++e) {
    visit(c[e / 4][e % 4], threadIdx.x / 32 * 16 + lane_index() / 4 + e / 2 % 2 * 8,
          e / 4 * 8 + lane_index() % 4 * 2 + e % 2);
  }
}

template <bool kWarpgroup>
__global__ void transposed_product() {
  __shared__ Tile<Half, kRows, kHeadDim> a;
  __shared__ Tile<Half, kKeys, kHeadDim> b;
  fill(a, 0);
  fill(b, 100);
  float c[1][kKeys / 8][4] = {};
  if constexpr (kWarpgroup) {
    issue_qk(c[0], a, 0, b);
    ptx::wgmma_wait<0>();
    ptx::pin(c[0]);
  } else {
    gemm_qk<Half>(c, a, threadIdx.x / 32 * 16, b);
  }
  each(c[0], [](float value, int row, int key) {
    for (int k = 0; k < kHeadDim; ++k) value -= entry(row, k) * entry(100 + key, k);
    expect(value == 0.f);
  });
}

template <bool kWarpgroup>
__global__ void plain_product() {
  __shared__ Tile<Half, kKeys, kHeadDim> b;
  fill(b, 100);
  float left[kKeys / 8][4], c[1][kHeadDim / 8][4] = {};
  each(left, [](float& value, int row, int key) { value = entry(row, key); });
  Probabilities<Half, kKeys> a[1];
  a[0].assign(left);
  if constexpr (kWarpgroup) {
    issue_pv(c[0], a[0].steps, b);
    ptx::wgmma_wait<0>();
    ptx::pin(c[0]);
  } else {
    gemm_pv<Half>(c, a, b);
  }
  each(c[0], [](float value, int row, int channel) {
    for (int k = 0; k < kKeys; ++k) value -= entry(row, k) * entry(100 + k, channel);
    expect(value == 0.f);
  });
}

// TMA's swizzle is the tile's, and it pads a narrow cache and a short one with zeros.
constexpr int kCacheWidth = 104, kCacheSlots = 70;

__global__ void box_load(const __grid_constant__ Problem p,
                         const __grid_constant__ CacheMap cache) {
  __shared__ Tile<Half, kKeys, kHeadDim> tile;
  __shared__ ptx::Barrier landed;
  if (threadIdx.x == 0) landed.init(1);
  fill(tile, 100);
  if (threadIdx.x < 32)
    TmaLoad<kKeys>(p, cache, Sequence{}, 0, {0, kCacheSlots}, 0).start(cache, tile, 0, 0, landed);
  landed.wait(0);
  for (int i = threadIdx.x; i < kKeys * kHeadDim; i += blockDim.x) {
    const int row = i / kHeadDim, c = i % kHeadDim;
    const float value = reinterpret_cast<Half*>(tile.at(row, c / 8))[c % 8];
    expect(value == (row < kCacheSlots && c < kCacheWidth ? entry(row, c) : 0.f));
  }
}

void run_box_load() {
  std::vector<Half> rows;
  for (int i = 0; i < kCacheSlots * kCacheWidth; ++i)
    rows.emplace_back(entry(i / kCacheWidth, i % kCacheWidth));
  Problem p;
  p.kv_heads = 1;
  p.paging.slots = kCacheSlots;
  p.key.width = kCacheWidth;
  p.key.slot_stride = p.key.head_stride = kCacheWidth * sizeof(Half);
  expect_success(cudaMalloc(&p.key.data, rows.size() * sizeof(Half)), "to allocate");
  cudaMemcpy(p.key.data, rows.data(), rows.size() * sizeof(Half), cudaMemcpyHostToDevice);
  box_load<<<1, 128>>>(p, map_cache<Half>(p, p.key, 0, kKeys));
}

// Two threads hand a mailbox back and forth, through many phases.
__global__ void barrier_phases() {
  __shared__ ptx::Barrier full, empty;
  __shared__ int mailbox;
  if (threadIdx.x == 0) full.init(1), empty.init(1);
  __syncthreads();
  for (int phase = 0; phase < 100; ++phase) {
    if (threadIdx.x == 0) {
      empty.wait(phase - 1);
      mailbox = phase;
      full.arrive();
    } else if (threadIdx.x == 32) {
      full.wait(phase);
      expect(mailbox == phase);
      empty.arrive();
    }
  }
}

// What a kernel read before its wait must not hide, in a cache, what the previous one wrote later.
__device__ int message;

__global__ void late_writer() {
  ptx::begin_kernel();
  for (const long long start = clock64(); clock64() - start < 1000000;) {
  }
  ++message;
}

__global__ void early_reader(const int* address, int expected) {
  const int early = *address;
  ptx::begin_kernel();
  expect(early <= expected && *address == expected);
}

void run_early_reads() {
  struct DefaultStream final : Resources {
    void* scratch(size_t) override { return nullptr; }
    void* stream() override { return nullptr; }
    void parallel_for(size_t, const std::function<void(size_t)>&) override {}
  } resources;
  Device device;
  device.has_pdl = true;
  void* address = nullptr;
  cudaGetSymbolAddress(&address, message);
  for (int round = 1; round <= 20; ++round) {
    launch(late_writer, {dim3(1), 1}, {device, resources});
    launch(early_reader, {dim3(64), 32}, {device, resources}, static_cast<const int*>(address),
           round);
  }
}

int main() {
  int failures = 0;
  const auto run = [&](const char* name, auto launch) {
    int count = 0;
    cudaMemcpyToSymbol(mismatches, &count, sizeof(count));
    launch();
    expect_success(cudaGetLastError(), name);
    expect_success(cudaMemcpyFromSymbol(&count, mismatches, sizeof(count)), name);
    std::printf("%s: %d mismatches\n", name, count);
    failures += count > 0;
  };
  run("barrier phases", [] { barrier_phases<<<1, 64>>>(); });
  run("box load", run_box_load);
  run("early reads", run_early_reads);
  run("mma, transposed", [] { transposed_product<false><<<1, 128>>>(); });
  run("mma", [] { plain_product<false><<<1, 128>>>(); });
  run("wgmma, transposed", [] { transposed_product<true><<<1, 128>>>(); });
  run("wgmma", [] { plain_product<true><<<1, 128>>>(); });
  return failures;
}
