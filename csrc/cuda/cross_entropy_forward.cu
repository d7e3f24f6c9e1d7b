// An online softmax: each thread rescales its sums as its maximum rises, so a row is read once.
//
// A bad target must stop the program in release builds too, as it does in torch.
#undef NDEBUG
#include <cassert>

#include "cuda/cross_entropy_sum.cuh"

namespace pyutils::cuda {
namespace {

// The options that a kernel supports. `Any` tests them for every eight logits, for which 16-bit
// ones leave little time, so their common cases get kernels of their own.
enum class Options { Smoothing, Softcap, Any };

// The usual case gets few registers, so that more threads are resident. Other options need more for
// the 32 logits in a batch of 16-bit packs.
template <class T, Access A, Options O>
constexpr int kRegisters = sizeof(T) > 2 || A == Access::Scalar ? 64
                           : O == Options::Smoothing            ? 48
                                                                : 80;

// One class, relative to the maximum so far. That passes over NaNs, which reach the result through
// the sum of exponentials.
template <class T, class V>
PYUTILS_DEVICE RowSummary<V> summarize_class(V logit, V max, Weight<V> weight) {
  const V power = softmax_term<T>(logit - max);
  if (!weight.is_smoothed) return {max, power, 0, 0, 0};
  return {max, power, weight.value * -(logit - max), weight.value, 1};
}

template <class V>
PYUTILS_DEVICE void write_row(const CrossEntropyForward& args, int64_t row,
                              const RowResult<V>& result) {
  static_cast<V*>(args.row_loss)[row] = result.loss;
  V* saved = static_cast<V*>(args.coefficients) + row;
  saved[0] = result.coefficients.max;
  saved[args.rows] = result.coefficients.softmax;
  saved[2 * args.rows] = result.coefficients.uniform;
  saved[3 * args.rows] = result.coefficients.target;
}

template <class T, Access A, Options O>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, kRegisters<T, A, O>>)
    index_forward_kernel(const CrossEntropyForward __grid_constant__ args, LaunchPlan plan,
                         const Softcap<T> softcap) {
  using V = Accumulator<T>;
  // The softcap leaves few instructions for each batch's own costs, so it takes larger ones.
  constexpr int kPacks = O == Options::Softcap ? 2 * kPacksInBatch : kPacksInBatch;
  if (A == Access::Packed) plan.teams.interleaved = false;  // a constant frees a register
  const bool has_softcap = O == Options::Softcap || (O == Options::Any && softcap.is_on());
  const Member member = plan.teams.member();
  const int64_t row = plan.teams.index();
  // Threads past the last row stay on, since the merge needs the whole block.
  const int64_t target = row < args.rows ? args.target[row] : args.ignore_index;
  const V weight = row < args.rows ? token_weight<V>(args, row) : 0;
  // Loaded early, so that the end of the row does not wait for them.
  Pack<T, 1> at_target{};
  V target_weight = 0;
  if (member.rank == 0) {
    assert(is_valid_target(args, target) && "cross_entropy: a target is out of bounds");

    if (weight != 0) {
      at_target =
          load<1>(Span{row, target, 1}.of<A, const T>(args, args.logits, args.strides).data);
      target_weight = class_weight<V>(args, target);
    }
  }

  RowSummary<V> summary{kLowest<V>, 0, 0, 0, 0};
  const bool is_merged = summarize_row<A>(args, plan, weight != 0, summary, [&](const Span& span) {
    const auto run = span.of<A, const T>(args, args.logits, args.strides);
    const ClassWeights<V> weights(args, span, O == Options::Any);
    const int target_index = span.find(target);
    RowSummary<V> part{kLowest<V>, 0, 0, 0, 0};
    const auto add_slice = [&](auto indices, auto stored) {
      constexpr int n = decltype(indices)::kCount;
      const Capped<T, n> logits(stored, softcap, has_softcap);
      weights.of_batch(indices, stored, [&](auto weight_of) {
        part.add(add_in_pairs<n>([&](int k) {
          RowSummary<V> one = summarize_class<T>(logits.values[k], part.max, weight_of(k));
          if (indices.is_target(k, target_index)) one.others = 0;
          if (O == Options::Softcap) one.spread = one.weight = 0;
          return one;
        }));
      });
    };
    walk_batches<A, kLanesOf<T>, kPacks>(
        member, span.count, run.data, target_index, [&](auto indices) {
          const auto stored = run.read(indices);
          part.raise_max(running_max(part.max, stored.max(), softcap, has_softcap));
          in_slices(add_slice, indices, stored);
        });
    return part;
  });
  if (!is_merged || member.rank != 0) return;

  RowResult<V> result{};
  if (weight != 0) {
    const V logit = at_target.template at<V>(0);
    result = finish_row(args, summary, has_softcap ? softcap(logit) : logit, target_weight, weight);
  }
  write_row(args, row, result);
}

template <class T, class Q, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, 80>)
    probability_forward_kernel(const CrossEntropyForward __grid_constant__ args,
                               const LaunchPlan plan, const Softcap<T> softcap) {
  using V = Accumulator<T>;
  constexpr int kLanes = kLanesOf<T, Q>;
  const Member member = plan.teams.member();
  const int64_t row = plan.teams.index();
  const V weight = row < args.rows ? token_weight<V>(args, row) : 0;

  ProbabilitySummary<V> summary{{kLowest<V>, 0, 0, 0, 0}, 0, 0};
  const bool is_merged = summarize_row<A>(args, plan, weight != 0, summary, [&](const Span& span) {
    const auto run = span.of<A, const T>(args, args.logits, args.strides);
    const auto targets = span.of<A, const Q>(args, args.probabilities, args.probability_strides);
    const ClassWeights<V> weights(args, span);
    ProbabilitySummary<V> part{{kLowest<V>, 0, 0, 0, 0}, 0, 0};
    const auto add_slice = [&](auto indices, auto stored, auto probabilities) {
      constexpr int n = decltype(indices)::kCount;
      const Capped<T, n> logits(stored, softcap, softcap.is_on());
      weights.of_batch(indices, stored, [&](auto weight_of) {
        part.add(add_in_pairs<n>([&](int k) {
          const V logit = logits.values[k], max = part.row.max;
          const V wanted = weight_of(k).value * probabilities[k];
          return ProbabilitySummary<V>{summarize_class<T>(logit, max, weight_of(k)),
                                       weigh(wanted, -(logit - max)), wanted};
        }));
      });
    };
    walk_batches<A, kLanes, kPacksInBatch / 2>(
        member, span.count, run.data, kNone, [&](auto indices) {
          const auto stored = run.read(indices);
          const auto probabilities = targets.read(indices);
          part.raise_max(running_max(part.row.max, stored.max(), softcap, softcap.is_on()));
          in_slices(add_slice, indices, stored, probabilities);
        });
    return part;
  });
  if (!is_merged || member.rank != 0) return;
  write_row(args, row, weight != 0 ? finish_row(args, summary, weight) : RowResult<V>{});
}

template <class T>
void forward_to_indices(const CrossEntropyForward& args, cudaStream_t stream) {
  const auto run = [&](auto kernel) {
    launch_forward(kernel, stream, args, Softcap<T>(args.softcap));
  };
  const bool packed = args.strides.classes == 1;
  if constexpr (sizeof(T) == 2) {
    // Only smoothing looks at the weights of other classes than the target.
    const bool smooths = args.smoothing != 0;
    if (args.softcap == 0 && !(smooths && (args.class_weight || args.skip_masked))) {
      return run(packed ? index_forward_kernel<T, Access::Packed, Options::Smoothing>
                        : index_forward_kernel<T, Access::Scalar, Options::Smoothing>);
    }
    if (packed && !smooths) return run(index_forward_kernel<T, Access::Packed, Options::Softcap>);
  }
  dispatch_access<T, Access::Packed>(packed ? Access::Packed : Access::Scalar, [&](auto access) {
    run(index_forward_kernel<T, decltype(access)::value, Options::Any>);
  });
}

template <class T, class Q>
void forward_to_probabilities(const CrossEntropyForward& args, cudaStream_t stream) {
  const bool packed = probabilities_line_up<T, Q>(args);
  dispatch_access<T, Access::Packed>(packed ? Access::Packed : Access::Scalar, [&](auto access) {
    launch_forward(probability_forward_kernel<T, Q, decltype(access)::value>, stream, args,
                   Softcap<T>(args.softcap));
  });
}

}  // namespace

void cross_entropy_forward(const CrossEntropyForward& args, cudaStream_t stream) {
  if (args.rows > 0 && args.probabilities) {
    dispatch_probabilities(args, [&](auto logit, auto probability) {
      forward_to_probabilities<decltype(logit), decltype(probability)>(args, stream);
    });
  } else if (args.rows > 0) {
    dispatch_floating(args.dtype,
                      [&](auto logit) { forward_to_indices<decltype(logit)>(args, stream); });
  }
  dispatch_floating(args.dtype,
                    [&](auto logit) { sum_rows<Accumulator<decltype(logit)>>(args, stream); });
}

}  // namespace pyutils::cuda
