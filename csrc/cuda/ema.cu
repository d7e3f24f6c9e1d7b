// One kernel takes every mix of dtypes, so a whole model needs one launch. Each block finds its
// pair in the table, and updates one chunk of it.
#include <algorithm>

#include "cuda/batch.cuh"
#include "cuda/kernels.h"

namespace pyutils::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunkElements = 4096;
constexpr int kBatch = 2;

// An array for each field, since padding in an array of structs would cost a fifth of the pairs.
// Neighbours with one source have the same blocks, which read it once for them all.
struct EmaTable {
  static constexpr int kCapacity = 1050;

  double decays[kMaxDecays];
  const double* device_decays;
  int size;
  void* average[kCapacity];
  const void* source[kCapacity];
  int64_t count[kCapacity];
  uint32_t first_block[kCapacity];
  DType average_dtype[kCapacity];
  DType source_dtype[kCapacity];
  uint8_t decay_index[kCapacity];

  // The last of the pairs that this block works on.
  PYUTILS_DEVICE int find_pair(uint32_t block) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The first of the pairs that have the same blocks as `pair`.
  PYUTILS_DEVICE int find_first(int pair) const {
    while (pair > 0 && first_block[pair - 1] == first_block[pair]) --pair;
    return pair;
  }

  PYUTILS_DEVICE double weight(int pair) const {
    return 1 - (device_decays ? device_decays[decay_index[pair]] : decays[decay_index[pair]]);
  }
};

// A block's share of the pairs from `first_pair` to `last_pair`.
struct Chunk {
  int first_pair;
  int last_pair;
  int64_t start;
  int count;
};

// Calls body(access) with the widest Access that suits two contiguous arrays.
template <int Lanes, class A, class B, class Body>
PYUTILS_DEVICE void with_access(const A* a, const B* b, Body body) {
  if (head_length<Lanes>(a) == head_length<Lanes>(b)) {
    body(std::integral_constant<Access, Access::Packed>{});
  } else {
    body(std::integral_constant<Access, Access::Scalar>{});
  }
}

template <class Average, class Source>
PYUTILS_DEVICE void update_chunk(Member member, const EmaTable& table, Chunk chunk) {
  using V = Accumulator<Average, Source>;
  // The wider dtype moves 16 bytes at a time. Were it the narrower, a warp's accesses to the other
  // would have gaps.
  constexpr int kLanes = kLanesOf<Average, Source>;
  const auto average_of = [&](int pair) {
    return static_cast<Average*>(table.average[pair]) + chunk.start;
  };
  Average* const average = average_of(chunk.last_pair);
  const auto* const source =
      static_cast<const Source*>(table.source[chunk.last_pair]) + chunk.start;
  const V last_weight = static_cast<V>(table.weight(chunk.last_pair));

  with_access<kLanes>(average, source, [&](auto access) {
    constexpr Access A = decltype(access)::value;
    walk_batches<A, kLanes, kBatch>(member, chunk.count, average, kNone, [&](auto indices) {
      constexpr int n = decltype(indices)::kCount;
      const auto sources = ArrayView<const Source, A>{source}.read(indices);
      const auto update = [&](ArrayView<Average, A> run, V weight) {
        const auto averages = run.read(indices);
        V values[n];
#pragma unroll
        for (int k = 0; k < n; ++k) values[k] = ema_step<V>(averages[k], sources[k], weight);
        run.write(indices, values);
      };
      // Outside the loop, so that the usual lone average is loaded together with its source.
      update({average}, last_weight);
#pragma unroll 1
      for (int pair = chunk.first_pair; pair < chunk.last_pair; ++pair) {
        update({average_of(pair)}, static_cast<V>(table.weight(pair)));
      }
    });
  });
}

PYUTILS_DEVICE void copy_chunk(Member member, uint8_t* to, const uint8_t* from, int count) {
  with_access<kPackBytes>(to, from, [&](auto access) {
    constexpr Access A = decltype(access)::value;
    walk_batches<A, kPackBytes, 1>(member, count, to, kNone, [&](auto indices) {
      ArrayView<uint8_t, A>{to}.write(indices, ArrayView<const uint8_t, A>{from}.read(indices));
    });
  });
}

__global__ void __launch_bounds__(kThreads) ema_kernel(const EmaTable __grid_constant__ table) {
  const int pair = table.find_pair(blockIdx.x);
  const int64_t start = static_cast<int64_t>(blockIdx.x - table.first_block[pair]) * kChunkElements;
  const int64_t left = table.count[pair] - start;
  const int count = left < kChunkElements ? static_cast<int>(left) : kChunkElements;
  const Member member{static_cast<int>(threadIdx.x), kThreads};

  if (table.average_dtype[pair] == DType::Byte) {
    copy_chunk(member, static_cast<uint8_t*>(table.average[pair]) + start,
               static_cast<const uint8_t*>(table.source[pair]) + start, count);
    return;
  }
  const Chunk chunk{table.find_first(pair), pair, start, count};
  with_storage_type(table.average_dtype[pair], [&](auto average) {
    with_storage_type(table.source_dtype[pair], [&](auto source) {
      update_chunk<decltype(average), decltype(source)>(member, table, chunk);
    });
  });
}

// One walk serves two averages only if their packs start at the same elements.
bool share_blocks(const EmaPair& a, const EmaPair& b) {
  const auto apart =
      reinterpret_cast<uintptr_t>(a.average) - reinterpret_cast<uintptr_t>(b.average);
  return share_source(a, b) && apart % kPackBytes == 0;
}

}  // namespace

void ema_update(const EmaArgs& args, cudaStream_t stream) {
  EmaTable table{};
  std::copy_n(args.decays, kMaxDecays, table.decays);
  table.device_decays = args.device_decays;
  for (int64_t next = 0; next < args.pair_count;) {
    uint32_t blocks = 0;
    for (table.size = 0; table.size < EmaTable::kCapacity && next < args.pair_count; ++next) {
      const EmaPair& pair = args.pairs[next];
      if (pair.count == 0) continue;
      const int slot = table.size++;
      table.average[slot] = pair.average;
      table.source[slot] = pair.source;
      table.count[slot] = pair.count;
      table.average_dtype[slot] = pair.average_dtype;
      table.source_dtype[slot] = pair.source_dtype;
      table.decay_index[slot] = pair.decay_index;
      if (slot > 0 && share_blocks(args.pairs[next - 1], pair)) {
        table.first_block[slot] = table.first_block[slot - 1];
      } else {
        table.first_block[slot] = blocks;
        blocks += ceil_div(pair.count, kChunkElements);
      }
    }
    if (blocks > 0) launch(ema_kernel, dim3(blocks), kThreads, stream, table);
  }
}

}  // namespace pyutils::cuda
