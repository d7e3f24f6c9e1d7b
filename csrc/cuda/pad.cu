// Copies in the widest words that the addresses and the step allow, whatever the dtype, and writes
// each word of the output once. blockIdx.y is the sequence.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/walk.cuh"

namespace pyutils::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;
constexpr int kChunkWords = kThreads * kBatch;
constexpr int kTableCapacity = 2040;

template <class W>
struct PadTable {
  W* out;  // at the first step of this table's first sequence
  int64_t length;
  int64_t step_words;
  int64_t sequence_stride;  // of the output, in words
  int64_t step_stride;
  W fill;
  bool pad_left;
  PadSource sources[kTableCapacity];
};

template <class W>
__global__ void __launch_bounds__(kThreads) pad_kernel(const PadTable<W> __grid_constant__ table) {
  const W* source = static_cast<const W*>(table.sources[blockIdx.y].data);
  const int64_t source_words = table.sources[blockIdx.y].length * table.step_words;
  const int64_t padded_words = table.length * table.step_words;
  const int64_t lead = table.pad_left ? padded_words - source_words : 0;
  const int64_t first = static_cast<int64_t>(blockIdx.x) * kChunkWords;
  const int64_t count = blockIdx.x + 1 < gridDim.x ? kChunkWords : padded_words - first;
  W* out = table.out + blockIdx.y * table.sequence_stride;

  walk_in_batches<kBatch>(
      {static_cast<int>(threadIdx.x), kThreads}, count,
      [&](int64_t i) {
        const int64_t from = first + i - lead;
        W word = table.fill;
        if (from >= 0 && from < source_words) word = source[from];
        return word;
      },
      [&](int64_t i, W word) {
        const int64_t to = first + i;
        const int64_t gap = table.step_stride - table.step_words;
        out[gap == 0 ? to : to + to / table.step_words * gap] = word;
      });
}

template <class W>
void pad_in_words(const PadArgs& args, cudaStream_t stream) {
  PadTable<W> table{};
  table.length = args.length;
  table.step_words = args.step_bytes / sizeof(W);
  table.sequence_stride = table.step_words * (args.batch_first ? args.length : 1);
  table.step_stride = table.step_words * (args.batch_first ? 1 : args.source_count);
  std::memcpy(&table.fill, args.fill, sizeof(W));
  table.pad_left = args.pad_left;
  const int64_t chunks = ceil_div(args.length * table.step_words, kChunkWords);
  for (int64_t first = 0; first < args.source_count; first += kTableCapacity) {
    const int64_t count = std::min<int64_t>(args.source_count - first, kTableCapacity);
    table.out = static_cast<W*>(args.out) + first * table.sequence_stride;
    std::copy_n(args.sources + first, count, table.sources);
    launch(pad_kernel<W>, dim3(chunks, count), kThreads, stream, table);
  }
}

}  // namespace

void pad(const PadArgs& args, cudaStream_t stream) {
  if (args.length == 0 || args.step_bytes == 0) return;
  // All of these are multiples of the element size, so a word holds whole elements.
  uintptr_t low_bits = reinterpret_cast<uintptr_t>(args.out) | args.step_bytes;
  for (int64_t i = 0; i < args.source_count; ++i) {
    if (args.sources[i].length > 0) low_bits |= reinterpret_cast<uintptr_t>(args.sources[i].data);
  }
  if (low_bits % 16 == 0) return pad_in_words<Word<16>>(args, stream);
  if (low_bits % 8 == 0) return pad_in_words<Word<8>>(args, stream);
  if (low_bits % 4 == 0) return pad_in_words<Word<4>>(args, stream);
  if (low_bits % 2 == 0) return pad_in_words<Word<2>>(args, stream);
  pad_in_words<Word<1>>(args, stream);
}

}  // namespace pyutils::cuda
