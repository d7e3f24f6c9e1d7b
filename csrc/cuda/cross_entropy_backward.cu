// The thread that reads an element is the one that writes it, which makes this safe in place.
#include "cuda/cross_entropy.cuh"

namespace pyutils::cuda {
namespace {

template <class V>
PYUTILS_DEVICE RowCoefficients<V> saved_coefficients(const CrossEntropyBackward& args,
                                                     int64_t row) {
  const V* saved = static_cast<const V*>(args.coefficients) + row;
  return {saved[0], saved[args.rows], saved[2 * args.rows], saved[3 * args.rows]};
}

// Applied before rounding, so that loss scaling saves small half-precision gradients.
template <class V>
PYUTILS_DEVICE V row_scale(const CrossEntropyBackward& args, int64_t row) {
  return static_cast<const V*>(args.grad_loss)[row * args.grad_loss_stride] /
         *static_cast<const V*>(args.denominator);
}

template <class T, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    index_backward_kernel(const CrossEntropyBackward __grid_constant__ args, const LaunchPlan plan,
                          const Softcap<T> softcap) {
  using V = Accumulator<T>;
  const Member member = plan.teams.member();
  const Span span = plan.span(args);
  if (span.row >= args.rows) return;
  const auto logits = span.of<A, const T>(args, args.logits, args.strides);
  const auto grad = span.of<A, T>(args, args.grad_logits, args.grad_strides);
  const RowCoefficients<V> unscaled = saved_coefficients<V>(args, span.row);
  const RowCoefficients<V> row = unscaled.scaled(row_scale<V>(args, span.row));
  const int target = span.find(args.target[span.row]);
  if (unscaled.is_zero()) return write_zeros(member, span.count, grad);

  const ClassWeights<V> weights(args, span);
  const auto write_slice = [&](auto indices, auto stored) {
    weights.of_batch(indices, stored, [&](auto weight_of) {
      write_gradient(grad, indices, stored, softcap, [&](int k, V logit) {
        return where(indices.is_target(k, target), row.target,
                     class_gradient(row, logit, weight_of(k).in_smoothing()));
      });
    });
  };
  walk_batches<A, kLanesOf<T>>(member, span.count, grad.data, target, [&](auto indices) {
    in_slices(write_slice, indices, logits.read(indices));
  });
}

template <class T, class Q, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, 80>)
    probability_backward_kernel(const CrossEntropyBackward __grid_constant__ args,
                                const LaunchPlan plan, const Softcap<T> softcap) {
  using V = Accumulator<T>;
  constexpr int kLanes = kLanesOf<T, Q>;
  const Member member = plan.teams.member();
  const Span span = plan.span(args);
  if (span.row >= args.rows) return;
  const auto logits = span.of<A, const T>(args, args.logits, args.strides);
  const auto targets = span.of<A, const Q>(args, args.probabilities, args.probability_strides);
  const auto grad = span.of<A, T>(args, args.grad_logits, args.grad_strides);
  const RowCoefficients<V> unscaled = saved_coefficients<V>(args, span.row);
  const RowCoefficients<V> row = unscaled.scaled(row_scale<V>(args, span.row));
  if (unscaled.is_zero()) return write_zeros(member, span.count, grad);

  const ClassWeights<V> weights(args, span);
  const auto write_slice = [&](auto indices, auto stored, auto probabilities) {
    weights.of_batch(indices, stored, [&](auto weight_of) {
      write_gradient(grad, indices, stored, softcap, [&](int k, V logit) {
        const Weight<V> weight = weight_of(k);
        return class_gradient(row, logit, weight.in_smoothing(), weight.value * probabilities[k]);
      });
    });
  };
  walk_batches<A, kLanes, kPacksInBatch / 2>(
      member, span.count, grad.data, kNone, [&](auto indices) {
        in_slices(write_slice, indices, logits.read(indices), targets.read(indices));
      });
}

template <class T>
void backward_from_indices(const CrossEntropyBackward& args, cudaStream_t stream) {
  dispatch_access<T, Access::Packed, Access::Misaligned>(
      gradient_access<T>(args), [&](auto access) {
        launch_backward(index_backward_kernel<T, decltype(access)::value>, stream, args,
                        Softcap<T>(args.softcap));
      });
}

template <class T, class Q>
void backward_from_probabilities(const CrossEntropyBackward& args, cudaStream_t stream) {
  const Access wanted =
      probabilities_line_up<T, Q>(args) ? gradient_access<T>(args) : Access::Scalar;
  dispatch_access<T, Access::Packed>(wanted, [&](auto access) {
    launch_backward(probability_backward_kernel<T, Q, decltype(access)::value>, stream, args,
                    Softcap<T>(args.softcap));
  });
}

}  // namespace

void cross_entropy_backward(const CrossEntropyBackward& args, cudaStream_t stream) {
  if (args.rows == 0) return;
  if (args.probabilities) {
    dispatch_probabilities(args, [&](auto logit, auto probability) {
      backward_from_probabilities<decltype(logit), decltype(probability)>(args, stream);
    });
  } else {
    dispatch_floating(args.dtype,
                      [&](auto logit) { backward_from_indices<decltype(logit)>(args, stream); });
  }
}

}  // namespace pyutils::cuda
