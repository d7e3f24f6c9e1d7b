// The sum of the rows' losses uses no atomics, whose order would vary. One block does it. If there
// are many rows, a block for each group first leaves the group's two sums in place of its first two
// losses.
#pragma once

#include "cuda/cross_entropy.cuh"

namespace pyutils::cuda {

inline constexpr int64_t kGroupRows = 8192;

// 0 for a row that does not count. That includes a bad target, so that it is never used as an
// index.
template <class V>
PYUTILS_DEVICE V token_weight(const CrossEntropyForward& args, int64_t row) {
  if (args.target) {
    const int64_t target = args.target[row];
    if (target == args.ignore_index || !is_valid_target(args, target)) return 0;
  }
  return args.token_weight ? static_cast<const V*>(args.token_weight)[row] : 1;
}

struct Totals {
  double loss;
  double weight;
};

template <class Fetch>
PYUTILS_DEVICE Totals sum_in_block(int count, Fetch fetch) {
  const Teams block{kBlockBits, false};
  const auto add = [](Totals& totals, Totals part) {
    totals.loss += part.loss;
    totals.weight += part.weight;
  };
  Totals totals{};
  walk_in_batches<4>(block.member(), count, fetch,
                     [&](int64_t, Totals part) { add(totals, part); });
  return reduce_team(block, totals, add);
}

// The last group takes the remainder, so that each has room for its sums.
template <class V>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sum_rows_kernel(const CrossEntropyForward __grid_constant__ args, const int64_t rows) {
  const int64_t first = blockIdx.x * kGroupRows;
  const int count = blockIdx.x + 1 < gridDim.x ? kGroupRows : rows - first;
  V* losses = static_cast<V*>(args.row_loss) + first;
  const Totals totals = sum_in_block(count, [&](int64_t i) {
    double weight = token_weight<V>(args, first + i);
    if (weight != 0 && args.target) weight *= class_weight<V>(args, args.target[first + i]);
    return Totals{losses[i], weight};
  });
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    write_reduction<V>(args, totals.loss, totals.weight);
  } else {
    losses[0] = static_cast<V>(totals.loss);
    losses[1] = static_cast<V>(totals.weight);
  }
}

template <class V>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sum_groups_kernel(const CrossEntropyForward __grid_constant__ args, const int groups) {
  const Totals totals = sum_in_block(groups, [&](int64_t group) {
    const V* sums = static_cast<const V*>(args.row_loss) + group * kGroupRows;
    return Totals{sums[0], sums[1]};
  });
  if (threadIdx.x == 0) write_reduction<V>(args, totals.loss, totals.weight);
}

// With no reduction there is still the denominator to write.
template <class V>
void sum_rows(const CrossEntropyForward& args, cudaStream_t stream) {
  const int64_t rows = args.reduction == Reduction::None ? 0 : args.rows;
  const int groups = std::max<int64_t>(rows / kGroupRows, 1);
  launch(sum_rows_kernel<V>, dim3(groups), kBlockThreads, stream, args, rows);
  if (groups > 1) launch(sum_groups_kernel<V>, dim3(1), kBlockThreads, stream, args, groups);
}

}  // namespace pyutils::cuda
