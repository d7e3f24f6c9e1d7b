// How some threads share a run of values. Runs of tensor elements have a leaner loop, in batch.cuh.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace pyutils::cuda {

// A thread's place among those that share a run.
struct Member {
  int rank;
  int team_size;
};

// Calls use(i, fetch(i)) for this thread's share of [0, count). It takes several
// loads in flight from each thread to keep memory busy, so a batch is fetched before any is used.
template <int Batch, class Fetch, class Use>
PYUTILS_DEVICE void walk_in_batches(Member member, int64_t count, Fetch fetch, Use use) {
#pragma unroll 1
  for (int64_t first = member.rank; first < count; first += Batch * member.team_size) {
    decltype(fetch(first)) fetched[Batch] = {};
#pragma unroll
    for (int k = 0; k < Batch; ++k) {
      const int64_t i = first + k * member.team_size;
      if (i < count) fetched[k] = fetch(i);
    }
#pragma unroll
    for (int k = 0; k < Batch; ++k) {
      const int64_t i = first + k * member.team_size;
      if (i < count) use(i, fetched[k]);
    }
  }
}

}  // namespace pyutils::cuda
