#include <vector>

#include "cpu/row_summaries.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

// Which of a RowSummary's sums a walk has to add up. The others are unread, or alike in all rows.
enum class Smoothing { Off, On, SkippingMasked };

template <Smoothing Mode>
constexpr size_t kRowSums = Mode == Smoothing::Off ? 1 : (Mode == Smoothing::On ? 2 : 4);

// Sets the first kRowSums terms, in the order of RowSummary. `below` is the capped logit less the
// maximum.
template <Smoothing Mode, class V, size_t N>
void set_row_terms(std::array<V, N>& terms, V power, V logit, V below, V weight) {
  terms[0] = power;
  if constexpr (Mode == Smoothing::On) {
    terms[1] = -(weight * below);
  } else if constexpr (Mode == Smoothing::SkippingMasked) {
    const auto masked = is_masked(logit);
    terms[1] = where(masked, V(0), -(weight * below));
    terms[2] = where(masked, V(0), weight);
    terms[3] = where(masked, V(0), V(1));
  }
}

template <Smoothing Mode, class V, size_t N>
RowSummary<V> row_summary(V max, const std::array<V, N>& sums, V segment_weight) {
  if constexpr (Mode == Smoothing::Off) {
    return {max, sums[0], V(0), V(0), V(0)};
  } else if constexpr (Mode == Smoothing::On) {
    return {max, sums[0], sums[1], segment_weight, V(0)};
  } else {
    return {max, sums[0], sums[1], sums[2], sums[3]};
  }
}

// The arguments, and what is worked out from them once for all rows.
template <class Scalar>
class Call {
 public:
  explicit Call(const CrossEntropyForward& forward) : args(forward) {
    const auto* class_weight = static_cast<const Scalar*>(args.class_weight);
    if (!class_weight || args.smoothing == 0) return;
    const Segments segments(args.classes);
    for (int64_t first = 0; first < args.classes; first += segments.length) {
      const int64_t end = std::min(first + segments.length, args.classes);
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t c = first; c < end; ++c) sum += class_weight[c];
      segment_weights_.push_back(sum);
    }
  }

  Scalar segment_weight(const Block& block) const {
    return segment_weights_.empty() ? block.classes : segment_weights_[block.segment];
  }
  bool counts(int64_t row) const {
    if (args.target && args.target[row] == args.ignore_index) return false;
    return !args.token_weight || static_cast<const Scalar*>(args.token_weight)[row] != 0;
  }
  void copy_token_weights(RowRange tile, Scalar* to) const {
    if (args.token_weight) {
      std::copy_n(static_cast<const Scalar*>(args.token_weight) + tile.first, tile.count, to);
    } else {
      std::fill_n(to, kTileRows, 1);
    }
  }

  const CrossEntropyForward& args;

 private:
  std::vector<Scalar> segment_weights_;
};

template <class T, Smoothing Mode, class Walk, class Options, class Scalar>
void summarize_indices(const Call<Scalar>& call, const Options options, const Walk walk,
                       const Block& block, const Summaries<RowSummary, Scalar>& summaries) {
  using V = Vec<Scalar>;
  using Place = typename Walk::Place;
  if (skips_row(walk, block, summaries, [&](int64_t row) { return call.counts(row); })) return;
  const auto logits = walk.operand(static_cast<const T*>(call.args.logits), call.args.strides);
  const auto targets = walk.find_targets(call.args.target);

  // NaNs are passed over here. They reach the result through the sum of exponentials.
  auto max = walk.max([&](Place at) { return logits.read(at); });
  walk.for_each_group(
      [&](auto group) { max[group.index] = options.summary_max(max[group.index]); });
  const auto sums = walk.template sum<kRowSums<Mode>>([&](Place at) {
    logits.prefetch_next_block(at);
    const V logit = logits.read(at);
    const V below = options.capped(logit).value - max[at.group];
    const V power = exp(at.where_target(targets[at.group], V(kLowest<Scalar>), below));
    std::array<V, kRowSums<Mode>> terms;
    set_row_terms<Mode>(terms, power, logit, below, options.weights(walk, at));
    return terms;
  });
  const V weight(call.segment_weight(block));
  walk.for_each_group([&](auto group) {
    summaries.set(block.segment, group,
                  row_summary<Mode>(max[group.index], sums[group.index], weight));
  });
}

template <class T, class Q, Smoothing Mode, class Walk, class Options, class Scalar>
void summarize_probabilities(const Call<Scalar>& call, const Options options, const Walk walk,
                             const Block& block,
                             const Summaries<ProbabilitySummary, Scalar>& summaries) {
  using V = Vec<Scalar>;
  using Place = typename Walk::Place;
  constexpr size_t kCost = kRowSums<Mode>, kMass = kCost + 1;
  const CrossEntropyForward& args = call.args;
  if (skips_row(walk, block, summaries, [&](int64_t row) { return call.counts(row); })) return;
  const auto logits = walk.operand(static_cast<const T*>(args.logits), args.strides);
  const auto probabilities =
      walk.operand(static_cast<const Q*>(args.probabilities), args.probability_strides);

  auto max = walk.max([&](Place at) { return logits.read(at); });
  walk.for_each_group(
      [&](auto group) { max[group.index] = options.summary_max(max[group.index]); });
  const auto sums = walk.template sum<kMass + 1>([&](Place at) {
    logits.prefetch_next_block(at);
    probabilities.prefetch_soon(at);
    const V logit = logits.read(at);
    const V below = options.capped(logit).value - max[at.group];
    const V weight = options.weights(walk, at);
    std::array<V, kMass + 1> terms;
    set_row_terms<Mode>(terms, exp(below), logit, below, weight);
    terms[kMass] = weight * probabilities.read(at);
    terms[kCost] = -weigh(terms[kMass], below);
    return terms;
  });
  const V weight(call.segment_weight(block));
  walk.for_each_group([&](auto group) {
    const auto& of_rows = sums[group.index];
    const RowSummary<V> row = row_summary<Mode>(max[group.index], of_rows, weight);
    summaries.set(block.segment, group, {row, of_rows[kCost], of_rows[kMass]});
  });
}

struct Totals {
  double loss = 0;
  double weight = 0;
};

// Stores result_of(i, count, token_weight) for each vector of the tile's rows, and adds them up.
template <class Scalar, class ResultOf>
Totals write_tile(const CrossEntropyForward& args, RowRange tile, const Scalar* token_weights,
                  const Scalar* shares, ResultOf result_of) {
  using V = Vec<Scalar>;
  Scalar* row_loss = static_cast<Scalar*>(args.row_loss) + tile.first;
  Scalar* coefficients = static_cast<Scalar*>(args.coefficients) + tile.first;
  for_each_vector<V>(tile.count, [&](int64_t i, int count) {
    const V token_weight = load<V>(token_weights + i, count);
    const RowResult<V> result = result_of(i, count, token_weight);
    const auto put = [&](Scalar* to, V value) {
      store(to + i, where(token_weight == V(0), V(0), value), count);
    };
    put(row_loss, result.loss);
    put(coefficients, result.coefficients.max);
    put(coefficients + args.rows, result.coefficients.softmax);
    put(coefficients + 2 * args.rows, result.coefficients.uniform);
    put(coefficients + 3 * args.rows, result.coefficients.target);
  });
  double loss = 0, weight = 0;
#pragma omp simd reduction(+ : loss, weight)
  for (int64_t i = 0; i < tile.count; ++i) {
    loss += row_loss[i];
    weight += static_cast<double>(token_weights[i]) * shares[i];
  }
  return {loss, weight};
}

template <class T, class Scalar>
__attribute__((flatten)) Totals finish_tile(const Call<Scalar>& call, RowRange tile,
                                            const Summaries<RowSummary, Scalar>& summaries) {
  using V = Vec<Scalar>;
  const CrossEntropyForward& args = call.args;
  const int64_t* targets = args.target + tile.first;
  const int64_t ignore_index = args.ignore_index;
  Scalar token_weights[kTileRows], target_weights[kTileRows];
  call.copy_token_weights(tile, token_weights);
  int64_t offsets[kTileRows];
  find_row_offsets(args, args.strides, tile, offsets);
#pragma omp simd
  for (int64_t i = 0; i < tile.count; ++i) {
    const int64_t target = targets[i] == ignore_index ? 0 : targets[i];
    token_weights[i] = targets[i] == ignore_index ? 0 : token_weights[i];
    target_weights[i] = 1;
    offsets[i] += target * args.strides.classes;
  }
  if (const auto* class_weight = static_cast<const Scalar*>(args.class_weight)) {
    for (int64_t i = 0; i < tile.count; ++i) {
      target_weights[i] = token_weights[i] == 0 ? 0 : class_weight[targets[i]];
    }
  }
  T target_logits[kTileRows];
  const T* logits = static_cast<const T*>(args.logits);
  for (int64_t i = 0; i < tile.count; ++i) target_logits[i] = logits[offsets[i]];

  const LogitOptions<V> options(args);
  const auto result_of = [&](int64_t i, int count, V token_weight) {
    return finish_row(args, summaries.merged(tile.first + i, count),
                      options.capped(load<V>(target_logits + i, count)).value,
                      load<V>(target_weights + i, count), token_weight);
  };
  return write_tile(args, tile, token_weights, target_weights, result_of);
}

template <class Scalar>
__attribute__((flatten)) Totals
finish_tile(const Call<Scalar>& call, RowRange tile,
            const Summaries<ProbabilitySummary, Scalar>& summaries) {
  Scalar token_weights[kTileRows], ones[kTileRows];
  call.copy_token_weights(tile, token_weights);
  std::fill_n(ones, kTileRows, 1);
  const auto result_of = [&](int64_t i, int count, Vec<Scalar> token_weight) {
    return finish_row(call.args, summaries.merged(tile.first + i, count), token_weight);
  };
  return write_tile(call.args, tile, token_weights, ones, result_of);
}

template <template <class> class Summary, class Scalar, class Summarize, class Finish>
void reduce_rows(const CrossEntropyForward& args, Summarize summarize, Finish finish) {
  prefer_huge_pages(args.coefficients, 4 * args.rows * sizeof(Scalar));
  // Summed tile by tile and then in order, so that the thread count cannot change the result.
  std::vector<Totals> tiles(ceil_div(args.rows, kTileRows));
  summarize_and_finish<Summary, Scalar>(args, summarize, [&](RowRange tile, const auto& summaries) {
    tiles[tile.first / kTileRows] = finish(tile, summaries);
  });
  Totals totals;
  for (const Totals& tile : tiles) {
    totals.loss += tile.loss;
    totals.weight += tile.weight;
  }
  write_reduction<Scalar>(args, totals.loss, totals.weight);
}

template <class T>
void forward_indices(const CrossEntropyForward& args) {
  using Scalar = Accumulator<T>;
  using V = Vec<Scalar>;
  const Call<Scalar> call(args);
  const auto summarize = [&](RowRange rows, const auto& summaries) {
    const auto run = [&]<Smoothing Mode, Uses Used>() {
      const LogitOptions<V, Used> options(args, args.class_weight);
      walk_blocks<V>(args, rows, true, [&](auto walk, const Block& block) {
        summarize_indices<T, Mode>(call, options, walk, block, summaries);
      });
    };
    const bool is_smoothed = args.smoothing != 0;
    if (is_smoothed && args.skip_masked) {
      run.template operator()<Smoothing::SkippingMasked, Uses::Any>();
    } else if (args.softcap != 0 || (is_smoothed && args.class_weight)) {
      run.template operator()<Smoothing::On, Uses::Any>();
    } else if (is_smoothed) {
      run.template operator()<Smoothing::On, Uses::None>();
    } else {
      run.template operator()<Smoothing::Off, Uses::None>();
    }
  };
  reduce_rows<RowSummary, Scalar>(args, summarize, [&](RowRange tile, const auto& summaries) {
    return finish_tile<T>(call, tile, summaries);
  });
}

template <class T, class Q>
void forward_probabilities(const CrossEntropyForward& args) {
  using Scalar = Accumulator<T>;
  using V = Vec<Scalar>;
  const Call<Scalar> call(args);
  const LogitOptions<V> options(args, args.class_weight);
  const auto summarize = [&](RowRange rows, const auto& summaries) {
    const bool is_adjacent = args.probability_strides.classes == 1;
    dispatch_bool(args.smoothing != 0 && args.skip_masked, [&](auto skips) {
      constexpr Smoothing kMode =
          decltype(skips)::value ? Smoothing::SkippingMasked : Smoothing::On;
      walk_blocks<V>(args, rows, is_adjacent, [&](auto walk, const Block& block) {
        summarize_probabilities<T, Q, kMode>(call, options, walk, block, summaries);
      });
    });
  };
  reduce_rows<ProbabilitySummary, Scalar>(args, summarize, [&](RowRange tile, const auto& rows) {
    return finish_tile(call, tile, rows);
  });
}

}  // namespace

void cross_entropy_forward(const CrossEntropyForward& args, int /*device*/) {
  if (args.probabilities) {
    dispatch_probabilities(args,
                           [&]<class T, class Q>(T, Q) { forward_probabilities<T, Q>(args); });
  } else {
    check_targets(args, args.rows);
    dispatch_floating(args.dtype, [&]<class T>(T) { forward_indices<T>(args); });
  }
}

}  // namespace pyutils::cpu::PYUTILS_ISA
