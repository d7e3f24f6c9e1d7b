// For the softmax p of a student's row and t of a teacher's, let M = beta t + (1 - beta) p. The
// loss, and its gradient for a logit times the temperature, are
//
//   beta = 0    KL(t|p)                              p - t
//   beta = 1    KL(p|t)                              p (log(p/t) - KL(p|t))
//   otherwise   beta KL(t|M) + (1 - beta) KL(p|M)    (1 - beta) p (log(p/M) - KL(p|M))
//
// Forward passes over a row twice: for each side's Softmax, and then for the DivergenceSums.
// Backward passes over it once.
//
// A student that has learned makes p - t cancel, so everything is derived from log(p/t), which
// comes from the logits' differences. Its one large error, that of the two normalisers, is the same
// at every class. Forward sums terms that this affects only to second order, and measures it, as
// the sum of p - t, for backward.
//
// `Math` has a backend's exp(x), exp_and_expm1(x) for x <= 0, and log(x, x - 1).
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/logits.h"

namespace pyutils {

// The teacher has the student's shape, and any dtype and strides. "acc" goes by the student.
struct DistillationInput : Logits {
  Logits teacher;
  double beta;
  double inverse_temperature;
  double teacher_inverse_temperature;
};

inline constexpr int kDistillationFields = 6;

struct DistillationForward : DistillationInput {
  // acc [rows], or null. A row whose weight is 0 has a loss, saved values and a gradient of 0,
  // whatever its logits hold. The other weights are not applied.
  const void* weight;
  void* losses;  // out: acc [rows]
  void* saved;   // out: acc [rows][kDistillationFields], the fields of a DistilledRow
};

struct DistillationBackward : DistillationInput {
  const void* saved;
  const void* grad_losses;  // acc [rows]

  void* grad_logits;  // out: dtype and shape of the logits; may be the logits themselves
  RowStrides grad_strides;
};

enum class Divergence { Forward, Reverse, JensenShannon };

// Calls `body` with the divergence that `beta` stands for, as a std::integral_constant.
template <class Body>
void dispatch_divergence(double beta, Body body) {
  using enum Divergence;
  if (beta == 0) return body(std::integral_constant<Divergence, Forward>{});
  if (beta == 1) return body(std::integral_constant<Divergence, Reverse>{});
  body(std::integral_constant<Divergence, JensenShannon>{});
}

template <class V>
struct DistillationOptions {
  explicit DistillationOptions(const DistillationInput& args)
      : inverse_temperature(args.inverse_temperature),
        teacher_inverse_temperature(args.teacher_inverse_temperature),
        // Never rounded to 0, as the mixture must have a logarithm.
        teacher_share(std::max<double>(args.beta, std::numeric_limits<float>::min())),
        student_share(1 - args.beta),
        close_gap(args.inverse_temperature == args.teacher_inverse_temperature
                      ? 1 / args.inverse_temperature
                      : 0),
        is_lopsided(args.beta < 0.1 || args.beta > 0.9) {}

  V inverse_temperature;
  V teacher_inverse_temperature;
  V teacher_share;
  V student_share;
  V close_gap;  // rows whose maxima are nearer than this are compared logit by logit
  bool is_lopsided;
};

// The normaliser of some logits, after any softcap.
template <class V>
struct Softmax {
  V max;    // starts at kLowest
  V total;  // of exp((logit - max) / temperature)

  template <class Math>
  PYUTILS_INLINE void raise_max(V new_max, V inverse_temperature) {
    total = total * Math::exp((max - new_max) * inverse_temperature);
    max = new_max;
  }
};

template <class V>
struct DistilledRow {
  V inverse_total;  // 0 only for a row that is skipped
  V teacher_inverse_total;
  V max;
  V teacher_max;
  V log_total_ratio;
  V student_kl;  // KL(p|M), once the row is finished
};

template <class Math, class V>
PYUTILS_INLINE DistilledRow<V> start_row(Softmax<V> student, Softmax<V> teacher) {
  // A row with a NaN, with +inf, or with nothing but -inf, has no softmax.
  const V one = where(student.total * teacher.total > V(0), V(1), V(kNaN<float>));
  const V excess = (student.total - teacher.total) / teacher.total;
  return {one / student.total,
          one / teacher.total,
          student.max,
          teacher.max,
          Math::log(student.total / teacher.total, excess),
          V(0)};
}

// 0 log(0) is 0.
template <class V>
PYUTILS_INLINE V times_log(V probability, V log) {
  return probability * where(probability == V(0), V(0), log);
}

template <class V>
struct ClassPair {
  V p;
  V difference;    // p - t
  V student_log;   // log(p/M)
  V student_term;  // p log(p/M)
  V teacher_term;  // t log(t/M)
};

// `student` and `teacher` are one class's logits, after any softcap.
template <Divergence D, class Math, class V>
PYUTILS_INLINE ClassPair<V> compare(const DistillationOptions<V>& options,
                                    const DistilledRow<V>& row, V student, V teacher) {
  const V below = (student - row.max) * options.inverse_temperature;
  const V teacher_below = (teacher - row.teacher_max) * options.teacher_inverse_temperature;
  // Subtracting close logits is exact. Distant ones would lose the digits that their maxima keep.
  const V gap = row.max - row.teacher_max;
  const V distance =
      where(fabs(gap) < options.close_gap,
            ((student - teacher) - gap) * options.inverse_temperature, below - teacher_below);
  const V log_ratio = distance - row.log_total_ratio;  // NaN if both logits are -inf

  // The smaller probability is the larger one times a factor, whose log is kept finite.
  const auto student_leads = log_ratio > V(0);
  const V larger = Math::exp(where(student_leads, below, teacher_below)) *
                   where(student_leads, row.inverse_total, row.teacher_inverse_total);
  const V log_factor = maximum(-fabs(log_ratio), V(kLowest<float>));
  const auto [factor, factor_less_one] = Math::exp_and_expm1(log_factor);
  const V smaller = larger * factor;
  const V p = where(student_leads, larger, smaller), t = where(student_leads, smaller, larger);
  const V difference = where(student_leads, -larger, larger) * factor_less_one;

  if constexpr (D == Divergence::JensenShannon) {
    const V larger_share = where(student_leads, options.student_share, options.teacher_share);
    const V smaller_share = where(student_leads, options.teacher_share, options.student_share);
    // One logarithm gives both. It is of M over the larger probability, unless a share near 0 puts
    // M next to the smaller one, whose log would then cancel.
    V mixture = larger_share + smaller_share * factor, excess = smaller_share * factor_less_one;
    V larger_log = V(0), smaller_log = log_factor;
    if (options.is_lopsided) {
      const auto from_smaller = larger_share < where(factor < V(0.5), factor, V(0.5));
      mixture = where(from_smaller, mixture / factor, mixture);
      excess = where(from_smaller, -larger_share * factor_less_one / factor, excess);
      larger_log = where(from_smaller, -log_factor, V(0));
      smaller_log = where(from_smaller, V(0), log_factor);
    }
    const V log_mixture = Math::log(mixture, excess);
    larger_log = larger_log - log_mixture;
    smaller_log = smaller_log - log_mixture;
    const V larger_term = larger * larger_log, smaller_term = smaller * smaller_log;
    return {p, difference, where(student_leads, larger_log, smaller_log),
            where(student_leads, larger_term, smaller_term),
            where(student_leads, smaller_term, larger_term)};
  } else {
    return {p, difference, log_ratio, times_log(p, log_ratio), times_log(t, -log_ratio)};
  }
}

// Each KL(q|M) is summed as q log(q/M) - (q - M), which is never negative.
template <class V>
struct DivergenceSums {
  V student_kl;
  V teacher_kl;
  V residual;  // of p - t: 0 but for the rounding of the normalisers

  PYUTILS_INLINE void add(DivergenceSums part) {
    student_kl = student_kl + part.student_kl;
    teacher_kl = teacher_kl + part.teacher_kl;
    residual = residual + part.residual;
  }
};

template <Divergence D, class V>
PYUTILS_INLINE void add_class(DivergenceSums<V>& sums, const DistillationOptions<V>& options,
                              const ClassPair<V>& pair) {
  if constexpr (D != Divergence::Forward) {
    const V excess = options.teacher_share * pair.difference;  // p - M
    sums.student_kl = sums.student_kl + (pair.student_term - excess);
  }
  if constexpr (D != Divergence::Reverse) {
    const V shortfall = options.student_share * pair.difference;  // M - t
    sums.teacher_kl = sums.teacher_kl + (pair.teacher_term + shortfall);
  }
  sums.residual = sums.residual + pair.difference;
}

// Returns the loss, and makes `row` ready for backward.
template <Divergence D, class V>
PYUTILS_INLINE V finish_row(const DistillationOptions<V>& options, const DivergenceSums<V>& sums,
                            DistilledRow<V>& row) {
  row.log_total_ratio = row.log_total_ratio + sums.residual;
  row.student_kl = sums.student_kl;
  if constexpr (D == Divergence::JensenShannon) {
    return maximum(
        V(0), options.teacher_share * sums.teacher_kl + options.student_share * sums.student_kl);
  } else {
    return maximum(V(0), D == Divergence::Forward ? sums.teacher_kl : sums.student_kl);
  }
}

// What each class_gradient of a row is multiplied by. Where it is 0, the logits are not read.
template <Divergence D, class V>
PYUTILS_INLINE V gradient_scale(const DistillationOptions<V>& options, const DistilledRow<V>& row,
                                V grad_loss) {
  const V share = D == Divergence::JensenShannon ? options.student_share : V(1);
  // What comes back to a skipped row may be NaN.
  return where(row.inverse_total == V(0), V(0), grad_loss * options.inverse_temperature * share);
}

template <Divergence D, class V>
PYUTILS_INLINE V class_gradient(const DistilledRow<V>& row, const ClassPair<V>& pair) {
  return D == Divergence::Forward ? pair.difference
                                  : times_log(pair.p, pair.student_log - row.student_kl);
}

}  // namespace pyutils
