// One online softmax gives the entropy and the prediction too, so a row is read once. In order:
//
//   add_batch       a thread adds a few packs of logits to its running sums
//   summarize_span  it does that for all its share of a row
//   write_targets   once the team has merged its sums, its threads share out the row's targets
//   write_row       and its first thread writes the row's own results
//
// A bad target must stop the program in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/kernels.h"
#include "cuda/logits.cuh"

namespace pyutils::cuda {
namespace {

template <class V>
struct StatsSummary {
  EntropySummary<V> row;
  Prediction<V> prediction;  // until write_row, its index is only that of the pack which holds it

  static PYUTILS_DEVICE StatsSummary empty(V inverse_temperature) {
    return {{kLowest<V>, 0, 0, inverse_temperature}, {-kInfinity<V>, 0}};
  }

  PYUTILS_DEVICE void raise_max(V new_max) { row.raise_max(new_max); }

  PYUTILS_DEVICE void add(StatsSummary part) {
    row.add(part.row);
    prediction.merge(part.prediction);
  }

  PYUTILS_DEVICE void merge(StatsSummary part) {
    row.merge(part.row);
    prediction.merge(part.prediction);
  }
};

template <class T, int Packs, int Lanes, class V>
PYUTILS_DEVICE void add_batch(StatsSummary<V>& summary, const Batch<T, Packs, Lanes>& batch,
                              const int (&starts)[Packs], const Softcap<T>& softcap) {
  EntropySummary<V>& sums = summary.row;
#pragma unroll
  for (int k = 0; k < Packs; ++k) {
    summary.prediction.merge({max_of<V, 1>(&batch.packs[k]), starts[k]});
  }
  sums.raise_max(running_max(sums.max, summary.prediction.logit, softcap, softcap.is_on()));

  // Eight logits at a time: a whole batch, unpacked, would not fit in the registers.
  constexpr int kStep = Packs * Lanes < 8 ? Packs * Lanes : 8;
#pragma unroll
  for (int first = 0; first < Packs * Lanes; first += kStep) {
    V logits[kStep];
#pragma unroll
    for (int k = 0; k < kStep; ++k) logits[k] = batch[first + k];
    if (softcap.is_on()) {
#pragma unroll
      for (V& logit : logits) logit = softcap(logit);
    }
    V total = -0.0, moment = -0.0;  // unlike 0, adding to these compiles to nothing
#pragma unroll
    for (const V logit : logits) {
      const V distance = scaled_distance(logit, sums.max, sums.inverse_temperature);
      const V power = softmax_term<T>(distance);
      total += power;
      moment += power * distance;
    }
    sums.total += total;
    sums.moment += moment;
  }
}

template <class T, Access A, class V = Accumulator<T>>
PYUTILS_DEVICE StatsSummary<V> summarize_span(const TokenStatsForward& args, const Span& span,
                                              Member member, const Softcap<T>& softcap) {
  const auto logits = span.of<A, const T>(args, args.logits, args.strides);
  auto summary = StatsSummary<V>::empty(args.inverse_temperature);
  walk_batches<A, kLanesOf<T>>(member, span.count, logits.data, kNone, [&](auto indices) {
    add_batch(summary, logits.read(indices), indices.starts, softcap);
  });
  summary.prediction.index += span.first;
  return summary;
}

template <class T>
PYUTILS_DEVICE Accumulator<T> read_logit(const Logits& args, int64_t row, int64_t of_class) {
  const T* logits = static_cast<const T*>(args.logits) + args.row_offset(row, args.strides);
  return widen<Accumulator<T>>(logits[of_class * args.strides.classes]);
}

template <class T, class V>
PYUTILS_DEVICE void write_targets(const TokenStatsForward& args, int64_t row, Member member,
                                  const RowStats<V>& stats, const Softcap<T>& softcap) {
#pragma unroll 1
  for (int64_t k = member.rank; k < args.targets_per_row; k += member.team_size) {
    const int64_t target = args.target[row * args.targets_per_row + k];
    assert(is_valid_target(args, target) && "token_stats: a target is out of bounds");
    V logit = 0, log_prob = 0;
    if (target != args.ignore_index) {
      logit = read_logit<T>(args, row, target);
      log_prob = log_probability<V>(softcap.is_on() ? softcap(logit) : logit, stats.saved.max,
                                    args.inverse_temperature, stats.log_total);
    }
    static_cast<V*>(args.log_prob)[row * args.targets_per_row + k] = log_prob;
    static_cast<V*>(args.saved)[(kSavedRowFields + k) * args.rows + row] = logit;
  }
}

template <class T, class V>
PYUTILS_DEVICE void write_row(const TokenStatsForward& args, int64_t row, const RowStats<V>& stats,
                              Prediction<V> best) {
  if (best.logit > -kInfinity<V>) {
    while (best.index + 1 < args.classes && read_logit<T>(args, row, best.index) != best.logit) {
      ++best.index;
    }
  }
  args.prediction[row] = best.index;
  static_cast<V*>(args.entropy)[row] = stats.entropy;
  V* saved = static_cast<V*>(args.saved) + row;
  saved[0] = stats.saved.max;
  saved[args.rows] = stats.saved.inverse_total;
  saved[2 * args.rows] = stats.saved.mean;
}

PYUTILS_DEVICE bool has_target(const TokenStatsForward& args, int64_t row) {
#pragma unroll 1
  for (int64_t k = 0; k < args.targets_per_row; ++k) {
    if (args.target[row * args.targets_per_row + k] != args.ignore_index) return true;
  }
  return false;
}

template <class T, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    stats_forward_kernel(const TokenStatsForward __grid_constant__ args, const LaunchPlan plan,
                         const Softcap<T> softcap) {
  using V = Accumulator<T>;
  const Member member = plan.teams.member();
  const int64_t row = plan.teams.index();
  // Threads past the last row stay on, since the merge needs the whole block.
  const bool counts = row < args.rows && has_target(args, row);

  auto summary = StatsSummary<V>::empty(args.inverse_temperature);
  const auto summarize = [&](Span span) {
    return summarize_span<T, A>(args, span, member, softcap);
  };
  if (!summarize_row<A>(args, plan, counts, summary, summarize)) return;

  const RowStats<V> stats = counts ? finish_row(summary.row) : RowStats<V>{};
  if (!counts) summary.prediction.index = -1;
  write_targets(args, row, member, stats, softcap);
  if (member.rank == 0) write_row<T>(args, row, stats, summary.prediction);
}

}  // namespace

void token_stats_forward(const TokenStatsForward& args, cudaStream_t stream) {
  if (args.rows == 0) return;
  const Access wanted = args.strides.classes == 1 ? Access::Packed : Access::Scalar;
  dispatch_floating(args.dtype, [&](auto logit) {
    using T = decltype(logit);
    dispatch_access<T, Access::Packed>(wanted, [&](auto access) {
      launch_forward(stats_forward_kernel<T, decltype(access)::value>, stream, args,
                     Softcap<T>(args.softcap));
    });
  });
}

}  // namespace pyutils::cuda
