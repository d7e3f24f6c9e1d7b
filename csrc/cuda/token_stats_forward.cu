// One online softmax gives the entropy and the prediction too, so a row is read once.
//
// A bad target must stop the program in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/kernels.h"
#include "cuda/logits.cuh"

namespace pyutils::cuda {
namespace {

// Until the row is finished, the prediction's index is only that of the pack which holds it.
template <class V>
struct StatsSummary {
  EntropySummary<V> row;
  Prediction<V> prediction;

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

PYUTILS_DEVICE bool has_target(const TokenStatsForward& args, int64_t row) {
#pragma unroll 1
  for (int64_t k = 0; k < args.targets_per_row; ++k) {
    if (args.target[row * args.targets_per_row + k] != args.ignore_index) return true;
  }
  return false;
}

template <class T, Access A>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    stats_forward_kernel(const TokenStatsForward __grid_constant__ args, const Plan plan,
                         const Softcap<T> softcap) {
  using V = Accumulator<T>;
  const Member member = plan.teams.member();
  const int64_t row = plan.teams.index();
  const V inverse_temperature = args.inverse_temperature;
  // Threads past the last row stay on, since the merge needs the whole block.
  const bool counts = row < args.rows && has_target(args, row);

  auto summary = StatsSummary<V>::empty(inverse_temperature);
  const bool is_whole = summarize_row<A>(args, plan, counts, summary, [&](const Span& span) {
    const auto run = span.of<A, const T>(args, args.logits, args.strides);
    auto part = StatsSummary<V>::empty(inverse_temperature);
    EntropySummary<V>& sums = part.row;
    const auto add_slice = [&](auto places, auto stored) {
      constexpr int n = decltype(places)::kCount;
      const Capped<T, n> logits(stored, softcap, softcap.is_on());
      sums.add(add_in_pairs<n>([&](int k) {
        const V distance = scaled_distance(logits.values[k], sums.max, inverse_temperature);
        const V power = softmax_term<T>(distance);
        return EntropySummary<V>{sums.max, power, power * distance, inverse_temperature};
      }));
    };
    walk_batches<A, kLanesOf<T>>(member, span.count, run.data, kNone, [&](auto places) {
      const auto stored = run.read(places);
#pragma unroll
      for (int k = 0; k < decltype(places)::kPacks; ++k) {
        part.prediction.merge({max_of<V, 1>(&stored.packs[k]), places.starts[k]});
      }
      sums.raise_max(raised(sums.max, part.prediction.logit, softcap, softcap.is_on()));
      in_slices(add_slice, places, stored);
    });
    part.prediction.index += span.first;
    return part;
  });
  if (!is_whole) return;

  const T* logits = static_cast<const T*>(args.logits) + args.row_offset(row, args.strides);
  const auto stored_logit = [&](int64_t i) { return widen<V>(logits[i * args.strides.classes]); };
  const RowStats<V> stats = counts ? finish_row(summary.row) : RowStats<V>{};
  V* saved = static_cast<V*>(args.saved) + row;
#pragma unroll 1
  for (int64_t k = member.rank; k < args.targets_per_row; k += member.team_size) {
    const int64_t target = args.target[row * args.targets_per_row + k];
    assert(is_valid_target(args, target) && "token_stats: a target is out of bounds");
    V stored = 0, log_prob = 0;
    if (target != args.ignore_index) {
      stored = stored_logit(target);
      log_prob = log_probability(softcap.is_on() ? softcap(stored) : stored, stats.saved.max,
                                 inverse_temperature, stats.log_total);
    }
    static_cast<V*>(args.log_prob)[row * args.targets_per_row + k] = log_prob;
    saved[(kSavedRowFields + k) * args.rows] = stored;
  }
  if (member.rank != 0) return;

  auto [largest, index] = summary.prediction;
  if (largest > -kInfinity<V>) {
    while (index + 1 < args.classes && stored_logit(index) != largest) ++index;
  }
  args.prediction[row] = counts ? index : -1;
  static_cast<V*>(args.entropy)[row] = stats.entropy;
  saved[0] = stats.saved.max;
  saved[args.rows] = stats.saved.inverse_total;
  saved[2 * args.rows] = stats.saved.mean;
}

}  // namespace

void token_stats_forward(const TokenStatsForward& args, cudaStream_t stream) {
  if (args.rows == 0) return;
  const Access wanted = args.strides.classes == 1 ? Access::Packed : Access::Single;
  dispatch_floating(args.dtype, [&](auto logit) {
    using T = decltype(logit);
    dispatch_access<T, Access::Packed>(wanted, [&](auto access) {
      launch_forward(stats_forward_kernel<T, decltype(access)::value>, stream, args,
                     Softcap<T>(args.softcap));
    });
  });
}

}  // namespace pyutils::cuda
