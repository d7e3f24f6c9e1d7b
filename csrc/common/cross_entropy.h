// For a row of logits x with target probabilities q, class weights w and smoothing e:
//
//   loss = (1 - e) sum(w q (lse - x))  +  e / K sum(w (lse - x))  +  z_loss lse^2
//
// where lse = log(sum(exp(x))). q need not sum to 1, and a class index stands for a one-hot q. The
// second sum is over K classes: all of them, or with `skip_masked` those whose logit is not -inf.
// Forward reduces a row to a summary, and from that derives the loss and four RowCoefficients.
// Backward needs only those, the logits and the targets.
#pragma once

#include <cstdint>

#include "common/logits.h"

namespace pyutils {

// The values are torch's.
enum class Reduction : int64_t { None = 0, Mean = 1, Sum = 2 };

// With any rows, exactly one of `target` and `probabilities` is given.
struct CrossEntropyInput : Logits {
  const int64_t* target;      // [rows]
  const void* probabilities;  // shaped like the logits
  DType probability_dtype;    // that of the logits, or Float32 for 16-bit logits
  RowStrides probability_strides;
  const void* class_weight;  // acc [classes], or null
  bool skip_masked;
};

// A row counts unless its target is `ignore_index` or its token weight is 0. One that does not
// has a loss and coefficients of 0, whatever its logits and probabilities hold.
//
// A row's share of a Mean's denominator is token_weight * w[target], or with probabilities its
// token weight alone.
struct CrossEntropyForward : CrossEntropyInput {
  const void* token_weight;  // acc [rows], or null
  const void* normalizer;    // acc [1], or null; replaces the denominator of a Mean
  int64_t ignore_index;
  Reduction reduction;
  double smoothing;
  double smoothing_per_class;  // smoothing / classes, since dividing doubles is slow on a GPU
  double z_loss;

  void* row_loss;      // out: acc [rows]; mere scratch space unless Reduction::None
  void* coefficients;  // out: acc [4][rows], in the order of RowCoefficients
  void* loss;          // out: acc [1], sum(row_loss) / denominator; null for Reduction::None
  void* denominator;   // out: acc [1], the sum of the rows' shares for a Mean, otherwise 1
};

struct CrossEntropyBackward : CrossEntropyInput {
  const void* coefficients;  // acc [4][rows]
  const void* denominator;   // acc [1]
  const void* grad_loss;     // acc [rows] or [1]
  int64_t grad_loss_stride;  // 1 or 0

  void* grad_logits;  // out: dtype and shape of the logits; may be the logits themselves
  RowStrides grad_strides;
};

// Calls `body` with values of the storage types of the logits and of the probabilities.
template <class Body>
void dispatch_probabilities(const CrossEntropyInput& args, Body&& body) {
  dispatch_floating(args.dtype, [&](auto storage) {
    if (args.probability_dtype == args.dtype) {
      body(storage, storage);
    } else {
      body(storage, Accumulator<decltype(storage)>{});
    }
  });
}

// The last step of forward, given the sums over rows of their losses and their shares.
template <class Scalar>
PYUTILS_INLINE void write_reduction(const CrossEntropyForward& args, double loss, double weight) {
  double denominator = 1;
  if (args.reduction == Reduction::Mean) {
    denominator = args.normalizer ? *static_cast<const Scalar*>(args.normalizer) : weight;
    // A batch of padding has a token count of 0, and must add nothing to a running loss.
    if (args.normalizer && denominator == 0 && weight == 0) denominator = 1;
  }
  *static_cast<Scalar*>(args.denominator) = static_cast<Scalar>(denominator);
  if (args.loss) *static_cast<Scalar*>(args.loss) = static_cast<Scalar>(loss / denominator);
}

// Takes the logit as it is stored, before any softcap.
template <class V>
PYUTILS_INLINE auto is_masked(V logit) {
  return logit == V(-kInfinity<float>);
}

// weight * distance, but 0 for no weight even at an infinite distance.
template <class V>
PYUTILS_INLINE V weigh(V weight, V distance) {
  return where(weight == V(0), V(0), weight * distance);
}

// Some of a row's classes, after any softcap. Everything is relative to the maximum, so that
// logits far from zero lose no digits. With `skip_masked`, the last three leave out masked classes.
template <class V>
struct RowSummary {
  V max;     // starts at kLowest, not at -inf, so that x - max is never -inf - -inf
  V others;  // sum(exp(x - max)) without an index target, whose 1 would swamp a confident row's sum
  V spread;  // sum(w (max - x)); read only with smoothing
  V weight;  // sum(w); read only with smoothing
  V count;   // the number of classes; read only with smoothing and `skip_masked`

  PYUTILS_INLINE void raise_max(V new_max) {
    others = others * exp(max - new_max);
    spread = spread + weigh(weight, new_max - max);
    max = new_max;
  }

  // For a part with the same maximum.
  PYUTILS_INLINE void add(RowSummary part) {
    others = others + part.others;
    spread = spread + part.spread;
    weight = weight + part.weight;
    count = count + part.count;
  }

  PYUTILS_INLINE void merge(RowSummary part) {
    const V new_max = maximum(max, part.max);
    raise_max(new_max);
    part.raise_max(new_max);
    add(part);
  }
};

// The same for a row whose target is probabilities.
template <class V>
struct ProbabilitySummary {
  RowSummary<V> row;
  V cost;  // sum(weigh(w q, max - x))
  V mass;  // sum(w q)

  PYUTILS_INLINE void raise_max(V new_max) {
    cost = cost + weigh(mass, new_max - row.max);
    row.raise_max(new_max);
  }

  PYUTILS_INLINE void add(ProbabilitySummary part) {
    row.add(part.row);
    cost = cost + part.cost;
    mass = mass + part.mass;
  }

  PYUTILS_INLINE void merge(ProbabilitySummary part) {
    const V new_max = maximum(row.max, part.row.max);
    raise_max(new_max);
    part.raise_max(new_max);
    add(part);
  }
};

// The gradient of a row's loss is softmax * exp(x - max) - uniform * w, except that:
// - at an index target it is `target`;
// - probabilities add target * w q;
// - with `skip_masked`, a masked class has no `uniform` term.
template <class V>
struct RowCoefficients {
  V max;
  V softmax;
  V uniform;
  V target;

  // Such a row gets zeros without a look at its logits, which may be NaN.
  PYUTILS_INLINE auto is_zero() const {
    return (softmax == V(0)) & (uniform == V(0)) & (target == V(0));
  }

  PYUTILS_INLINE RowCoefficients scaled(V factor) const {
    return {max, softmax * factor, uniform * factor, target * factor};
  }
};

template <class V>
struct RowResult {
  V loss;
  RowCoefficients<V> coefficients;
};

// What smoothing and the z-loss add to a row, whatever the kind of its target.
template <class V>
struct Regularizers {
  V loss;
  V softmax;  // multiplies the softmax in the gradient
  V uniform;
};

template <class V>
PYUTILS_INLINE Regularizers<V> regularize(const CrossEntropyForward& args, const RowSummary<V>& row,
                                          V log_total) {
  Regularizers<V> terms{V(0), V(0), V(0)};
  // A term that is off must not be multiplied by 0 instead, since it can be infinite.
  if (args.smoothing != 0) {
    terms.uniform = args.skip_masked ? V(args.smoothing) / maximum(row.count, V(1))
                                     : V(args.smoothing_per_class);
    terms.loss = terms.uniform * (row.weight * log_total + row.spread);
    terms.softmax = terms.uniform * row.weight;
  }
  if (args.z_loss != 0) {
    const V lse = row.max + log_total;
    terms.loss = terms.loss + V(args.z_loss) * lse * lse;
    terms.softmax = terms.softmax + V(2 * args.z_loss) * lse;
  }
  return terms;
}

// `target_logit` is after any softcap, as the summary is.
template <class V>
PYUTILS_INLINE RowResult<V> finish_row(const CrossEntropyForward& args, const RowSummary<V>& row,
                                       V target_logit, V target_weight, V token_weight) {
  const V gap = row.max - target_logit;
  const V own = exp(-gap);
  const V total = row.others + own;
  // The largest class adds exactly 1 to the total. Taking that out before adding keeps the rest.
  const V log_total =
      log_of_total(total, where(gap == V(0), row.others, (row.others - V(1)) + own));
  const Regularizers<V> extra = regularize(args, row, log_total);

  const V hard_share = V(1 - args.smoothing) * target_weight;
  // A masked target that a softcap has made finite needs no such care: its slope is 0.
  const V smoothed_weight =
      args.skip_masked ? where(is_masked(target_logit), V(0), target_weight) : target_weight;
  // 1 - p is others / total, which does not cancel as p nears 1.
  const V target_grad =
      (extra.softmax * own - hard_share * row.others) / total - extra.uniform * smoothed_weight;
  const RowCoefficients<V> coefficients{row.max, (hard_share + extra.softmax) / total,
                                        extra.uniform, target_grad};
  const V loss = hard_share * (log_total + gap) + extra.loss;
  return {loss * token_weight, coefficients.scaled(token_weight)};
}

template <class V>
PYUTILS_INLINE RowResult<V> finish_row(const CrossEntropyForward& args,
                                       const ProbabilitySummary<V>& summary, V token_weight) {
  const V total = summary.row.others;
  const V log_total = log_of_total(total, total - V(1));
  const Regularizers<V> extra = regularize(args, summary.row, log_total);
  const V hard_share(1 - args.smoothing);
  const RowCoefficients<V> coefficients{summary.row.max,
                                        (hard_share * summary.mass + extra.softmax) / total,
                                        extra.uniform, -hard_share};
  const V loss = weigh(hard_share, summary.mass * log_total + summary.cost) + extra.loss;
  return {loss * token_weight, coefficients.scaled(token_weight)};
}

// The gradient at a class other than an index target, before the softcap's slope. `class_weight`
// is 0 for a class that `skip_masked` leaves out.
template <class V>
PYUTILS_INLINE V class_gradient(const RowCoefficients<V>& row, V logit, V class_weight) {
  return row.softmax * exp(logit - row.max) - row.uniform * class_weight;
}

// The same against probabilities. `wanted` is w q, whether or not the class is masked.
template <class V>
PYUTILS_INLINE V class_gradient(const RowCoefficients<V>& row, V logit, V class_weight, V wanted) {
  return class_gradient(row, logit, class_weight) + row.target * wanted;
}

}  // namespace pyutils
