// A block writes the gradient at all of its classes as if none were a target, and then again at
// those that are. The second step takes their logits from `saved`, so this is safe in place.
#include "cuda/kernels.h"
#include "cuda/logits.cuh"

namespace pyutils::cuda {
namespace {

// A row's targets, and the gradients of their log-probabilities.
template <class V>
struct Targets {
  PYUTILS_DEVICE Targets(const TokenStatsBackward& args, int64_t row)
      : count(row < args.rows && args.grad_log_prob ? args.targets_per_row : 0),
        classes(args.target + row * count),
        grads(static_cast<const V*>(args.grad_log_prob) + row * count) {}

  // Of the targets that name one class, the first stands for all.
  PYUTILS_DEVICE bool is_repeat(int64_t k) const {
#pragma unroll 1
    for (int64_t earlier = 0; earlier < k; ++earlier) {
      if (classes[earlier] == classes[k]) return true;
    }
    return false;
  }

  PYUTILS_DEVICE V grad_with_repeats(int64_t k) const {
    V sum = 0;
#pragma unroll 1
    for (int64_t later = k; later < count; ++later) {
      if (classes[later] == classes[k]) sum += grads[later];
    }
    return sum;
  }

  int64_t count;
  const int64_t* classes;
  const V* grads;
};

template <class T, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    stats_backward_kernel(const TokenStatsBackward __grid_constant__ args, const LaunchPlan plan,
                          const Softcap<T> softcap) {
  using V = Accumulator<T>;
  const Member member = plan.teams.member();
  // Threads past the last row stay on for the barriers, with no targets and no classes.
  Span span = plan.span(args);
  const Targets<V> targets(args, span.row);
  if (span.row >= args.rows) span = {0, 0, 0};

  V grad_log_prob = 0;
#pragma unroll 1
  for (int64_t k = member.rank; k < targets.count; k += member.team_size) {
    if (targets.classes[k] != args.ignore_index) grad_log_prob += targets.grads[k];
  }
  grad_log_prob = reduce_team(plan.teams, grad_log_prob, [](V& sum, V part) { sum += part; });
  const V* saved = static_cast<const V*>(args.saved) + span.row;
  const StatsCoefficients<V> row = stats_coefficients<V>(
      {saved[0], saved[args.rows], saved[2 * args.rows]}, args.inverse_temperature, grad_log_prob,
      args.grad_entropy ? static_cast<const V*>(args.grad_entropy)[span.row] : 0);

  const auto logits = span.of<A, const T>(args, args.logits, args.strides);
  const auto grad = span.of<A, T>(args, args.grad_logits, args.grad_strides);
  const auto write_slice = [&](auto indices, auto stored) {
    write_gradient(grad, indices, stored, softcap,
                   [&](int, V logit) { return stats_gradient(row, logit); });
  };
  if (row.is_zero()) {
    write_zeros(member, span.count, grad);
  } else {
    walk_batches<A, kLanesOf<T>>(member, span.count, grad.data, kNone, [&](auto indices) {
      in_slices(write_slice, indices, logits.read(indices));
    });
  }

  __syncthreads();
#pragma unroll 1
  for (int64_t k = member.rank; k < targets.count; k += member.team_size) {
    const int place = span.find(targets.classes[k]);
    if (place == kNone || targets.classes[k] == args.ignore_index || targets.is_repeat(k)) continue;
    const V own = row.inverse_temperature * targets.grad_with_repeats(k);
    const V* stored = saved + (kSavedRowFields + k) * args.rows;
    write_gradient(grad, Indices<1, 1>{place}, stored, softcap, [&](int, V logit) {
      return (row.is_zero() ? 0 : stats_gradient(row, logit)) + own;
    });
  }
}

}  // namespace

void token_stats_backward(const TokenStatsBackward& args, cudaStream_t stream) {
  if (args.rows == 0) return;
  dispatch_floating(args.dtype, [&](auto logit) {
    using T = decltype(logit);
    dispatch_access<T, Access::Packed, Access::Misaligned>(
        gradient_access<T>(args), [&](auto access) {
          launch_backward(stats_backward_kernel<T, decltype(access)::value>, stream, args,
                          Softcap<T>(args.softcap));
        });
  });
}

}  // namespace pyutils::cuda
