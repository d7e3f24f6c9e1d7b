#include <algorithm>
#include <cstring>
#include <span>

#include "cpu/kernels.h"
#include "cpu/runtime.h"
#include "cpu/vec_memory.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

constexpr int64_t kElementsPerThread = 32768;
constexpr int kLineElements = 16;  // a cache line of floats
constexpr int64_t kShortestStream = 512;

// Neighbouring pairs with one source. There are kMaxDecays at most.
using Group = std::span<const EmaPair>;

template <class Average, class Source, bool Several>
__attribute__((flatten)) void update(Group group, int64_t begin, int64_t size,
                                     const double* decays) {
  using V = Vec<Accumulator<Average, Source>>;
  const size_t members = Several ? group.size() : 1;
  const Source* const source = static_cast<const Source*>(group[0].source) + begin;
  Average* averages[kMaxDecays];
  typename V::Scalar weights[kMaxDecays];
  for (size_t k = 0; k < members; ++k) {
    averages[k] = static_cast<Average*>(group[k].average) + begin;
    weights[k] = 1 - decays[group[k].decay_index];
  }
  const auto step = [&](Average* average, V weight, int64_t i, int count) {
    const V next = ema_step(load<V>(average + i, count), load<V>(source + i, count), weight);
    store(average + i, next, count);
  };

  // A long run is walked at several places at once. They lie an odd number of cache lines apart,
  // or they would compete for the same cache sets.
  const int64_t lines =
      size < kMemoryStreams * kShortestStream ? 0 : (size / kLineElements / kMemoryStreams - 1) | 1;
  const int64_t stream = lines * kLineElements;
  const int64_t done = kMemoryStreams * stream;
  // A lone stream must look further ahead to keep as many reads in flight.
  const int64_t ahead = kMemoryStreams == 1 ? 2048 : 512;
  for (int64_t start = 0; start < stream; start += kLineElements) {
    for (int64_t i = start; i < done; i += stream) {
      prefetch(source + i, ahead);
      for (size_t k = 0; k < members; ++k) {
        Average* const average = averages[k];
        const V weight(weights[k]);
        prefetch(average + i, ahead);
#pragma GCC unroll 8
        for (int lane = 0; lane < kLineElements; lane += V::kLanes) {
          step(average, weight, i + lane, V::kLanes);
        }
      }
    }
  }
  for (size_t k = 0; k < members; ++k) {
    Average* const average = averages[k];
    const V weight(weights[k]);
    for_each_vector<V>(size - done,
                       [&](int64_t i, int count) { step(average, weight, done + i, count); });
  }
}

// A small tensor is over before the hardware prefetcher has noticed it.
void prefetch_start(const EmaPair& pair) {
  const int64_t bytes = std::min<int64_t>(pair.count * element_size(pair.source_dtype), 1024);
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    prefetch(pair.average, offset);
    prefetch(pair.source, offset);
  }
}

void update_part(Group group, int64_t begin, int64_t end, const double* decays) {
  const EmaPair& pair = group[0];
  if (pair.average_dtype == DType::Byte) {
    std::memmove(static_cast<char*>(pair.average) + begin,
                 static_cast<const char*>(pair.source) + begin, end - begin);
    return;
  }
  dispatch_floating(pair.average_dtype, [&](auto average) {
    dispatch_floating(pair.source_dtype, [&](auto source) {
      dispatch_bool(group.size() > 1, [&](auto several) {
        update<decltype(average), decltype(source), decltype(several)::value>(group, begin,
                                                                              end - begin, decays);
      });
    });
  });
}

Group group_at(const EmaPair* first, const EmaPair* end) {
  const EmaPair* next = first + 1;
  while (next < end && next - first < kMaxDecays && share_source(*first, *next)) ++next;
  return {first, next};
}

}  // namespace

void ema_update(const EmaArgs& args, int /*device*/) {
  const double* const decays = args.device_decays ? args.device_decays : args.decays;
  int64_t total = 0;
  for (int64_t i = 0; i < args.pair_count; ++i) total += args.pairs[i].count;

  // Threads share out elements, not tensors, as one embedding can outweigh all the rest.
  parallel_for(total, kElementsPerThread, [&](int64_t begin, int64_t end) {
    const EmaPair* next = args.pairs;
    for (int64_t start = 0, stop = 0; start < end; start = stop) {
      const Group group = group_at(next, args.pairs + args.pair_count);
      const auto members = static_cast<int64_t>(group.size());
      next += members;
      stop = start + members * group[0].count;
      if (stop <= begin || stop == start) continue;
      if (stop < end) prefetch_start(*next);
      const int64_t first = begin > start ? (begin - start) / members : 0;
      const int64_t last = end < stop ? (end - start) / members : group[0].count;
      update_part(group, first, last, decays);
    }
  });
}

}  // namespace pyutils::cpu::PYUTILS_ISA
