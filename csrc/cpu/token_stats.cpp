#include <vector>

#include "cpu/row_summaries.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

template <class V>
struct SegmentSummary {
  EntropySummary<V> entropy;
  V best_logit;
  V best_place;  // within the segment, since a float cannot hold every class's index
};

bool counts(const TokenStatsInput& args, int64_t row) {
  const int64_t* targets = args.target + row * args.targets_per_row;
  return std::any_of(targets, targets + args.targets_per_row,
                     [&](int64_t target) { return target != args.ignore_index; });
}

template <class T, class Walk, class Scalar>
void summarize(const TokenStatsForward& args, const LogitOptions<Vec<Scalar>> options,
               const Walk walk, const Block& block,
               const Summaries<SegmentSummary, Scalar>& summaries) {
  using V = Vec<Scalar>;
  using Place = typename Walk::Place;
  if (skips_row(walk, block, summaries, [&](int64_t row) { return counts(args, row); })) return;
  const auto logits = walk.operand(static_cast<const T*>(args.logits), args.strides);
  const V inverse_temperature(args.inverse_temperature);

  const auto best = walk.max([&](Place at) { return logits.read(at); });
  typename Walk::template ByGroup<V> max;
  walk.for_each_group(
      [&](auto group) { max[group.index] = options.summary_max(best[group.index]); });
  const auto sums = walk.template sum<2>([&](Place at) {
    logits.prefetch_next_block(at);
    const V logit = options.capped(logits.read(at)).value;
    const V distance = scaled_distance(logit, max[at.group], inverse_temperature);
    const V power = exp(distance);
    return std::array{power, power * distance};
  });
  // The first place of the best logit is the largest of the negated ones.
  const V last_place(block.classes - 1);
  const auto negated_place = walk.max([&](Place at) {
    return -where(logits.read(at) == best[at.group], at.classes(), last_place);
  });
  walk.for_each_group([&](auto group) {
    const int i = group.index;
    const EntropySummary<V> entropy{max[i], sums[i][0], sums[i][1], inverse_temperature};
    summaries.set(block.segment, group, {entropy, best[i], -negated_place[i]});
  });
}

template <class T, class Scalar>
__attribute__((flatten)) void finish_tile(const TokenStatsForward& args, RowRange tile,
                                          const Summaries<SegmentSummary, Scalar>& summaries) {
  using V = Vec<Scalar>;
  const LogitOptions<V> options(args);
  const int64_t per_row = args.targets_per_row;
  int64_t offsets[kTileRows];
  find_row_offsets(args, args.strides, tile, offsets);

  for (int64_t i = 0; i < tile.count; i += V::kLanes) {
    const int64_t first = tile.first + i;
    const int count = std::min<int64_t>(V::kLanes, tile.count - i);
    Prediction<Scalar> predictions[V::kLanes];
    std::fill_n(predictions, count, Prediction<Scalar>{-kInfinity<Scalar>, 0});
    EntropySummary<V> summary{V(kLowest<Scalar>), V(0), V(0), V(args.inverse_temperature)};
    for (int64_t segment = 0; segment < summaries.segments.count; ++segment) {
      const SegmentSummary<V> part = summaries.get(segment, first, count);
      summary.merge(part.entropy);
      for (int lane = 0; lane < count; ++lane) {
        const auto place = static_cast<int64_t>(part.best_place.lanes[lane]);
        predictions[lane].merge(
            {part.best_logit.lanes[lane], segment * summaries.segments.length + place});
      }
    }
    V counted(0);
    for (int lane = 0; lane < count; ++lane) {
      counted.lanes[lane] = counts(args, first + lane);
      args.prediction[first + lane] = counted.lanes[lane] != 0 ? predictions[lane].index : -1;
    }

    const RowStats<V> stats = finish_row(summary);
    const auto put = [&](void* array, int64_t field, V value) {
      Scalar* to = static_cast<Scalar*>(array) + field * args.rows + first;
      store(to, where(counted == V(0), V(0), value), count);
    };
    put(args.entropy, 0, stats.entropy);
    put(args.saved, 0, stats.saved.max);
    put(args.saved, 1, stats.saved.inverse_total);
    put(args.saved, 2, stats.saved.mean);
    for (int64_t k = 0; k < per_row; ++k) {
      const int64_t* targets = args.target + first * per_row + k;
      T stored[V::kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        const int64_t target = targets[lane * per_row];
        if (target == args.ignore_index) continue;
        stored[lane] =
            static_cast<const T*>(args.logits)[offsets[i + lane] + target * args.strides.classes];
      }
      const V logit = load<V>(stored, V::kLanes);
      put(args.saved, kSavedRowFields + k, logit);
      const V log_prob = log_probability(options.capped(logit).value, summary.max,
                                         summary.inverse_temperature, stats.log_total);
      Scalar* out = static_cast<Scalar*>(args.log_prob) + first * per_row + k;
      for (int lane = 0; lane < count; ++lane) {
        out[lane * per_row] =
            targets[lane * per_row] == args.ignore_index ? 0 : log_prob.lanes[lane];
      }
    }
  }
}

template <class V, class Group>
StatsCoefficients<V> read_coefficients(const TokenStatsBackward& args, Group group) {
  using Scalar = typename V::Scalar;
  const auto* saved = static_cast<const Scalar*>(args.saved);
  const auto* grad_log_prob = static_cast<const Scalar*>(args.grad_log_prob);
  const auto* grad_entropy = static_cast<const Scalar*>(args.grad_entropy);
  const auto sum_over_targets = [&](int64_t row) {
    double sum = 0;
    for (int64_t i = row * args.targets_per_row; i < (row + 1) * args.targets_per_row; ++i) {
      if (args.target[i] != args.ignore_index) sum += grad_log_prob[i];
    }
    return static_cast<Scalar>(sum);
  };
  const SavedRow<V> row{group.read(saved), group.read(saved + args.rows),
                        group.read(saved + 2 * args.rows)};
  return stats_coefficients(row, V(args.inverse_temperature),
                            grad_log_prob ? group.generate(sum_over_targets) : V(0),
                            grad_entropy ? group.read(grad_entropy) : V(0));
}

template <class T, class Walk, class V>
void write_block(const TokenStatsBackward& args, const LogitOptions<V> options, const Walk walk) {
  const auto logits = walk.operand(static_cast<const T*>(args.logits), args.strides);
  const auto grad = walk.operand(static_cast<T*>(args.grad_logits), args.grad_strides);
  typename Walk::template ByGroup<StatsCoefficients<V>> coefficients;
  typename Walk::template ByGroup<typename V::Mask> is_zero;
  walk.for_each_group([&](auto group) {
    coefficients[group.index] = read_coefficients<V>(args, group);
    is_zero[group.index] = coefficients[group.index].is_zero();
  });
  walk.fill(grad, is_zero, [&](typename Walk::Place at) {
    logits.prefetch_soon(at);
    const auto [logit, slope] = options.capped(logits.read(at));
    return stats_gradient(coefficients[at.group], logit) * slope;
  });
}

// Writes the classes that one row's targets name again, with their own terms. `own` has a zero for
// each class on entry and on return. It adds up the terms of a class that is named twice.
template <class T, class Scalar>
__attribute__((flatten)) void write_targets(const TokenStatsBackward& args, int64_t row,
                                            Scalar* own) {
  using V = Vec<Scalar>;
  const int64_t per_row = args.targets_per_row;
  const int64_t* targets = args.target + row * per_row;
  const auto* upstream = static_cast<const Scalar*>(args.grad_log_prob) + row * per_row;
  const auto* saved = static_cast<const Scalar*>(args.saved) + kSavedRowFields * args.rows + row;
  T* grad = static_cast<T*>(args.grad_logits) + args.row_offset(row, args.grad_strides);
  const auto for_each_target = [&](int64_t first, int64_t count, auto body) {
    for (int64_t i = 0; i < count; ++i) {
      // As unsigned, since the op can be handed targets that no forward pass has checked.
      const uint64_t target = targets[first + i];
      const bool is_class = target < static_cast<uint64_t>(args.classes);
      if (is_class && targets[first + i] != args.ignore_index) body(i, target);
    }
  };

  const LogitOptions<V> options(args);
  const auto coefficients = read_coefficients<V>(args, typename AlongRow<V>::Group{row});
  for_each_target(0, per_row, [&](int64_t k, int64_t target) { own[target] += upstream[k]; });
  for (int64_t first = 0; first < per_row; first += V::kLanes) {
    const int64_t count = std::min<int64_t>(V::kLanes, per_row - first);
    V stored(0), own_terms(0);
    for_each_target(first, count, [&](int64_t lane, int64_t target) {
      stored.lanes[lane] = saved[(first + lane) * args.rows];
      own_terms.lanes[lane] = own[target];
    });
    const auto [logit, slope] = options.capped(stored);
    const V value =
        stats_gradient(coefficients, logit) + own_terms * coefficients.inverse_temperature;
    T values[V::kLanes];
    store(values, value * slope, V::kLanes);
    for_each_target(first, count, [&](int64_t lane, int64_t target) {
      grad[target * args.grad_strides.classes] = values[lane];
    });
  }
  for_each_target(0, per_row, [&](int64_t, int64_t target) { own[target] = 0; });
}

}  // namespace

void token_stats_forward(const TokenStatsForward& args, int /*device*/) {
  check_targets(args, args.rows * args.targets_per_row);
  dispatch_floating(args.dtype, [&]<class T>(T) {
    using Scalar = Accumulator<T>;
    const LogitOptions<Vec<Scalar>> options(args);
    summarize_and_finish<SegmentSummary, Scalar>(
        args,
        [&](RowRange rows, const auto& summaries) {
          walk_blocks<Vec<Scalar>>(args, rows, true, [&](auto walk, const Block& block) {
            summarize<T>(args, options, walk, block, summaries);
          });
        },
        [&](RowRange tile, const auto& summaries) { finish_tile<T>(args, tile, summaries); });
  });
}

void token_stats_backward(const TokenStatsBackward& args, int /*device*/) {
  if (args.grad_logits != args.logits) {
    prefer_huge_pages(args.grad_logits, args.rows * args.classes * element_size(args.dtype));
  }
  dispatch_floating(args.dtype, [&]<class T>(T) {
    using Scalar = Accumulator<T>;
    const LogitOptions<Vec<Scalar>> options(args);
    walk_blocks<Vec<Scalar>>(args, {0, args.rows}, args.grad_strides.classes == 1,
                             [&](auto walk, const Block&) { write_block<T>(args, options, walk); });
    if (!args.grad_log_prob || args.rows == 0) return;

    // A few shares of the rows, each with its own sums, since a thread must not allocate.
    const int64_t shares = std::min<int64_t>(ceil_div(args.rows * args.targets_per_row, 4096),
                                             std::min<int64_t>(args.rows, 16));
    std::vector<Scalar> own(shares * args.classes);
    parallel_for(shares, 1, [&](int64_t share, int64_t end) {
      for (int64_t row = share * args.rows / shares; row < end * args.rows / shares; ++row) {
        write_targets<T>(args, row, own.data() + share * args.classes);
      }
    });
  });
}

}  // namespace pyutils::cpu::PYUTILS_ISA
