#include "cpu/row_walks.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

// Writes gradient_at(place, coefficients, logit, weight, smoothed_weight) over one block.
template <class T, class Walk, class Options, class GradientAt>
void write_block(const CrossEntropyBackward& args, const Options& options, const Walk& walk,
                 GradientAt gradient_at) {
  using V = typename Walk::V;
  using Scalar = typename V::Scalar;
  const auto logits = walk.operand(static_cast<const T*>(args.logits), args.strides);
  const auto grad = walk.operand(static_cast<T*>(args.grad_logits), args.grad_strides);
  const auto* saved = static_cast<const Scalar*>(args.coefficients);
  const auto* upstream = static_cast<const Scalar*>(args.grad_loss);
  const V denominator(*static_cast<const Scalar*>(args.denominator));

  typename Walk::template ByGroup<RowCoefficients<V>> coefficients;
  typename Walk::template ByGroup<typename V::Mask> is_zero;
  walk.for_each_group([&](auto group) {
    const auto field = [&](int index) { return group.read(saved + index * args.rows); };
    const RowCoefficients<V> unscaled{field(0), field(1), field(2), field(3)};
    // Applied before the result is rounded, so that loss scaling saves small 16-bit gradients.
    const V scale = (args.grad_loss_stride ? group.read(upstream) : V(*upstream)) / denominator;
    coefficients[group.index] = unscaled.scaled(scale);
    is_zero[group.index] = unscaled.is_zero();
  });
  walk.fill(grad, is_zero, [&](typename Walk::Place at) {
    logits.prefetch_soon(at);
    const V stored = logits.read(at);
    const auto [logit, slope] = options.capped(stored);
    const V weight = options.weights(walk, at);
    const V smoothed_weight = options.unless_masked(stored, weight);
    return gradient_at(at, coefficients[at.group], logit, weight, smoothed_weight) * slope;
  });
}

template <class T, class Walk, class Options>
void write_for_indices(const CrossEntropyBackward& args, const Options options, const Walk walk) {
  using V = typename Walk::V;
  const auto targets = walk.find_targets(args.target);
  write_block<T>(args, options, walk, [&](auto at, const auto& row, V logit, V, V smoothed) {
    return at.where_target(targets[at.group], row.target, class_gradient(row, logit, smoothed));
  });
}

template <class T, class Q, class Walk, class Options>
void write_for_probabilities(const CrossEntropyBackward& args, const Options options,
                             const Walk walk) {
  using V = typename Walk::V;
  const auto probabilities =
      walk.operand(static_cast<const Q*>(args.probabilities), args.probability_strides);
  write_block<T>(args, options, walk, [&](auto at, const auto& row, V logit, V weight, V smoothed) {
    probabilities.prefetch_soon(at);
    return class_gradient(row, logit, smoothed, weight * probabilities.read(at));
  });
}

}  // namespace

void cross_entropy_backward(const CrossEntropyBackward& args, int /*device*/) {
  if (args.grad_logits != args.logits) {
    prefer_huge_pages(args.grad_logits, args.rows * args.classes * element_size(args.dtype));
  }
  const RowRange rows{0, args.rows};
  const bool is_adjacent = args.grad_strides.classes == 1;
  if (args.probabilities) {
    dispatch_probabilities(args, [&]<class T, class Q>(T, Q) {
      using V = Vec<Accumulator<T>>;
      const LogitOptions<V> options(args, args.class_weight, args.skip_masked);
      walk_blocks<V>(
          args, rows, is_adjacent && args.probability_strides.classes == 1,
          [&](auto walk, const Block&) { write_for_probabilities<T, Q>(args, options, walk); });
    });
    return;
  }
  dispatch_floating(args.dtype, [&]<class T>(T) {
    using V = Vec<Accumulator<T>>;
    const auto run = [&]<Uses Used>() {
      const LogitOptions<V, Used> options(args, args.class_weight, args.skip_masked);
      walk_blocks<V>(args, rows, is_adjacent,
                     [&](auto walk, const Block&) { write_for_indices<T>(args, options, walk); });
    };
    if (args.softcap != 0 || args.skip_masked) {
      run.template operator()<Uses::Any>();
    } else if (args.class_weight) {
      run.template operator()<Uses::Weights>();
    } else {
      run.template operator()<Uses::None>();
    }
  });
}

}  // namespace pyutils::cpu::PYUTILS_ISA
