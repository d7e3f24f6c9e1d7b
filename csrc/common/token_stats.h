// For a row of logits x, after any softcap, and a temperature T, let b = (x - max(x)) / T,
// S = sum(exp(b)) and U = sum(exp(b) b). Then
//
//   log_prob[c] = b[c] - log(S)        entropy = log(S) - U / S
//
// Forward reduces a row to an EntropySummary and a Prediction. Backward writes stats_gradient at
// every class, and then writes each target's class again with its own term added, so that a
// half-precision gradient is rounded once.
#pragma once

#include <cstdint>

#include "common/logits.h"

namespace pyutils {

// A row counts unless all its targets are `ignore_index`. One that does not has log-probabilities,
// an entropy, saved values and a gradient of 0, and a prediction of -1, whatever its logits hold.
struct TokenStatsInput : Logits {
  const int64_t* target;    // [rows][targets_per_row]; a row may name a class more than once
  int64_t targets_per_row;  // at least 1
  int64_t ignore_index;
  double inverse_temperature;
};

// `saved` holds the fields of a SavedRow, and then the logit of each target before any softcap (0
// if it is ignored): backward may have overwritten that one by the time it needs it.
inline constexpr int kSavedRowFields = 3;

struct TokenStatsForward : TokenStatsInput {
  void* log_prob;       // out: acc [rows][targets_per_row]; 0 for an ignored target
  void* entropy;        // out: acc [rows]
  int64_t* prediction;  // out: [rows]
  void* saved;          // out: acc [kSavedRowFields + targets_per_row][rows]
};

struct TokenStatsBackward : TokenStatsInput {
  const void* saved;
  const void* grad_log_prob;  // acc [rows][targets_per_row], or null for zeros
  const void* grad_entropy;   // acc [rows], or null for zeros

  void* grad_logits;  // out: dtype and shape of the logits; may be the logits themselves
  RowStrides grad_strides;
};

// b, kept finite so that a logit of -inf adds exp(b) b = 0. NaN stays NaN.
template <class V>
PYUTILS_INLINE V scaled_distance(V logit, V max, V inverse_temperature) {
  return maximum(V(kLowest<float>), (logit - max) * inverse_temperature);
}

// Some of a row's classes, after any softcap.
template <class V>
struct EntropySummary {
  V max;     // starts at kLowest
  V total;   // S
  V moment;  // U
  V inverse_temperature;

  PYUTILS_INLINE void raise_max(V new_max) {
    const V shift = scaled_distance(max, new_max, inverse_temperature);
    const V factor = exp(shift);
    // The factor comes first, since shift * total can overflow where the factor is 0.
    moment = factor * moment + (factor * shift) * total;
    total = factor * total;
    max = new_max;
  }

  // For a part with the same maximum.
  PYUTILS_INLINE void add(EntropySummary part) {
    total = total + part.total;
    moment = moment + part.moment;
  }

  PYUTILS_INLINE void merge(EntropySummary part) {
    const V new_max = maximum(max, part.max);
    raise_max(new_max);
    part.raise_max(new_max);
    add(part);
  }
};

// The first class with the largest logit, before any softcap, whose rounding would make ties. NaNs
// are passed over. It starts as {-inf, 0}.
template <class Scalar>
struct Prediction {
  Scalar logit;
  int64_t index;

  PYUTILS_INLINE void merge(Prediction part) {
    if (part.logit > logit || (part.logit == logit && part.index < index)) *this = part;
  }
};

template <class V>
struct SavedRow {
  V max;
  V inverse_total;  // 1 / S; 0 only for a row that does not count
  V mean;           // U / S
};

template <class V>
struct RowStats {
  V log_total;
  V entropy;
  SavedRow<V> saved;
};

template <class V>
PYUTILS_INLINE RowStats<V> finish_row(const EntropySummary<V>& row) {
  const V log_total = log_of_total(row.total, row.total - V(1));
  const V mean = row.moment / row.total;
  return {log_total, log_total - mean, {row.max, V(1) / row.total, mean}};
}

// `logit` is after any softcap.
template <class V>
PYUTILS_INLINE V log_probability(V logit, V max, V inverse_temperature, V log_total) {
  return (logit - max) * inverse_temperature - log_total;
}

// Before the softcap's slope, the gradient at a class is exp(b) (constant + linear b). A class that
// targets name also gets inverse_temperature times the sum of their grad_log_prob.
template <class V>
struct StatsCoefficients {
  V max;
  V inverse_temperature;
  V constant;
  V linear;

  // Such a row gets zeros, bar its targets' own terms, without a look at its logits.
  PYUTILS_INLINE auto is_zero() const { return (constant == V(0)) & (linear == V(0)); }
};

// `grad_log_prob` is the sum over the row's targets that are not ignored.
template <class V>
PYUTILS_INLINE StatsCoefficients<V> stats_coefficients(const SavedRow<V>& row,
                                                       V inverse_temperature, V grad_log_prob,
                                                       V grad_entropy) {
  const V scale = row.inverse_total * inverse_temperature;
  // What comes back to a row that does not count may be NaN.
  const V entropy_scale = where(row.inverse_total == V(0), V(0), grad_entropy * scale);
  return {row.max, inverse_temperature, entropy_scale * row.mean - grad_log_prob * scale,
          -entropy_scale};
}

// `distance` is from scaled_distance, and `power` is its exp.
template <class V>
PYUTILS_INLINE V stats_gradient(const StatsCoefficients<V>& row, V distance, V power) {
  return row.constant * power + row.linear * (power * distance);
}

template <class V>
PYUTILS_INLINE V stats_gradient(const StatsCoefficients<V>& row, V logit) {
  const V distance = scaled_distance(logit, row.max, row.inverse_temperature);
  return stats_gradient(row, distance, exp(distance));
}

}  // namespace pyutils
