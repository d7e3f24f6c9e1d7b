// A team is the threads of a block that share one row. Its size is chosen at launch, so one
// kernel serves everything from a thread for each row to a block for each row.
#pragma once

#include <cstring>

#include "common/scalar.h"
#include "cuda/walk.cuh"

namespace pyutils::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockBits = 8;
inline constexpr int kBlockThreads = 1 << kBlockBits;

// Sizes are powers of two, and are kept as exponents since a GPU has no instruction to divide.
struct Teams {
  int size_bits;
  bool interleaved;  // neighbouring threads are in neighbouring teams, not in the same one

  PYUTILS_INLINE int size() const { return 1 << size_bits; }
  PYUTILS_INLINE int per_block() const { return kBlockThreads >> size_bits; }
  // Between a team's threads.
  PYUTILS_DEVICE int spacing() const { return interleaved ? per_block() : 1; }

  PYUTILS_DEVICE Member member() const {
    const int thread = threadIdx.x;
    return {interleaved ? thread >> (kBlockBits - size_bits) : thread & (size() - 1), size()};
  }

  // Which team of the grid this thread is in.
  PYUTILS_DEVICE int64_t index() const {
    const int in_block = interleaved ? threadIdx.x & (per_block() - 1) : threadIdx.x >> size_bits;
    return static_cast<int64_t>(blockIdx.x) * per_block() + in_block;
  }
};

template <class Part>
PYUTILS_DEVICE Part shuffle_xor(Part part, int distance) {
  uint32_t words[sizeof(Part) / sizeof(uint32_t)];
  memcpy(words, &part, sizeof(part));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
  memcpy(&part, words, sizeof(part));
  return part;
}

// Gives every member the result of fold(total, part) over its team's parts, in a fixed order. Every
// thread of the block must call this. Each `Fold` has its own shared memory, and may be used once.
template <class Part, class Fold>
PYUTILS_DEVICE Part reduce_team(const Teams& teams, Part part, Fold fold) {
  const int spacing = teams.spacing();
  const int extent = spacing << teams.size_bits;
#pragma unroll 1
  for (int distance = spacing; distance < extent && distance < kWarpSize; distance *= 2) {
    fold(part, shuffle_xor(part, distance));
  }
  const int step = spacing > kWarpSize ? spacing : kWarpSize;
  if (step >= extent) return part;

  __shared__ Part parts[kBlockThreads];
  parts[threadIdx.x] = part;
  __syncthreads();
  const int leader = threadIdx.x - teams.member().rank * spacing;
  part = parts[leader];
#pragma unroll 1
  for (int distance = step; distance < extent; distance += step) {
    fold(part, parts[leader + distance]);
  }
  return part;
}

}  // namespace pyutils::cuda
