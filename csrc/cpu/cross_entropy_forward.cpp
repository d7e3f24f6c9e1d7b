#include <memory>
#include <string>
#include <vector>

#include "cpu/cross_entropy.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

// One RowSummary for each row and segment, stored as [segment][field][row].
template <class Scalar>
class Summaries {
 public:
  using V = Vec<Scalar>;

  explicit Summaries(const CrossEntropyForward& args)
      : rows_(args.rows),
        segments_(ceil_div(args.classes, kSegmentClasses)),
        // With one segment, each row's summary waits where its coefficients will go.
        owned_(segments_ > 1 ? new Scalar[segments_ * 4 * rows_] : nullptr),
        data_(owned_ ? owned_.get() : static_cast<Scalar*>(args.coefficients)) {}

  PYUTILS_INLINE void set(int64_t segment, int64_t row, const RowSummary<Scalar>& summary) const {
    *field(segment, 0, row) = summary.max;
    *field(segment, 1, row) = summary.others;
    *field(segment, 2, row) = summary.spread;
    *field(segment, 3, row) = summary.weight;
  }

  PYUTILS_INLINE void set(int64_t segment, int64_t row, const RowSummary<V>& summary,
                          int count) const {
    store(field(segment, 0, row), summary.max, count);
    store(field(segment, 1, row), summary.others, count);
    store(field(segment, 2, row), summary.spread, count);
    store(field(segment, 3, row), summary.weight, count);
  }

  PYUTILS_INLINE RowSummary<V> merged(int64_t row, int count) const {
    const auto get = [&](int64_t segment) {
      return RowSummary<V>{
          load<V>(field(segment, 0, row), count), load<V>(field(segment, 1, row), count),
          load<V>(field(segment, 2, row), count), load<V>(field(segment, 3, row), count), V(0)};
    };
    RowSummary<V> summary = get(0);
    for (int64_t segment = 1; segment < segments_; ++segment) summary.merge(get(segment));
    return summary;
  }

 private:
  PYUTILS_INLINE Scalar* field(int64_t segment, int index, int64_t row) const {
    return data_ + (segment * 4 + index) * rows_ + row;
  }

  int64_t rows_;
  int64_t segments_;
  std::unique_ptr<Scalar[]> owned_;
  Scalar* data_;
};

template <class Scalar>
Scalar token_weight(const CrossEntropyForward& args, int64_t row) {
  if (args.target[row] == args.ignore_index) return 0;
  return args.token_weight ? static_cast<const Scalar*>(args.token_weight)[row] : 1;
}

// NaNs are passed over here. They reach the result through the sum of exponentials.
template <class V, class T>
PYUTILS_INLINE typename V::Scalar find_max(const T* logits, int size) {
  const V lowest(kLowest<typename V::Scalar>);
  // Four chains, to hide the instruction's latency.
  V max[4] = {lowest, lowest, lowest, lowest};
  int done = 0;
  for (; done + 4 * V::kLanes <= size; done += 4 * V::kLanes) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      max[k] = maximum(load<V>(logits + done + k * V::kLanes, V::kLanes), max[k]);
    }
  }
  V result = maximum(maximum(max[0], max[1]), maximum(max[2], max[3]));
  for_each_vector<V>(size - done, [&](int64_t i, int count) {
    result = maximum(load<V>(logits + done + i, count).first(count, lowest), result);
  });
  return result.max();
}

template <bool Smoothed, class Reader, class Scalar>
__attribute__((flatten)) void summarize_along_row(const CrossEntropyForward& args,
                                                  const Reader& reader, const Block& block,
                                                  const Summaries<Scalar>& summaries) {
  using V = Vec<Scalar>;
  const int64_t row = block.first_row;
  if (token_weight<Scalar>(args, row) == 0) {
    summaries.set(block.segment, row, {0, 0, 0, 0, 0});
    return;
  }
  const auto* logits = reader.logits + args.row_offset(row, args.strides) + block.first_class;
  const int target = block.find(args.target[row]);
  const int target_vector = target & -V::kLanes;
  const int64_t next_block = std::max<int64_t>(block.classes * sizeof(*logits), 2048);

  // The softcap only ever rises, so it leaves the largest logit the largest.
  const V max = reader.capped(V(find_max<V>(logits, block.classes))).value;
  V others(0), spread(0), weight(0);
  for_each_vector<V>(block.classes, [&](int64_t i, int count) {
    prefetch(logits + i, next_block);
    const V below = reader.capped(load<V>(logits + i, count)).value - max;
    V exponent = below.first(count, V(kLowest<Scalar>));
    if (__builtin_expect(i == target_vector, false)) {
      exponent =
          where(V::lane_numbers() == V(target - target_vector), V(kLowest<Scalar>), exponent);
    }
    others = others + exp(exponent);
    if constexpr (Smoothed) {
      const V weights = reader.weights(block.first_class + i, count);
      spread = spread - weights * below.first(count, V(0));
      weight = weight + weights;
    }
  });
  const Scalar total_weight = Reader::kWeighted ? weight.sum() : block.classes;
  summaries.set(block.segment, row, {max.lanes[0], others.sum(), spread.sum(), total_weight, 0});
}

// Across rows, one lane adds up a whole segment. Settling now and then keeps the running part
// small, and carries what each settlement rounds off into the next.
template <class V>
struct LongSum {
  V settled;
  V running;

  PYUTILS_INLINE void add(V term) { running = running + term; }
  PYUTILS_INLINE V total() const { return settled + running; }
  PYUTILS_INLINE void settle() {
    const V sum = total();
    const V rounded_off = (settled - sum) + running;
    running = where(sum - sum == V(0), rounded_off, V(0));  // an infinite sum must not turn to NaN
    settled = sum;
  }
};

template <class Reader, class Scalar>
__attribute__((flatten)) void summarize_across_rows(const CrossEntropyForward& args,
                                                    const Reader& reader, const Block& block,
                                                    const Summaries<Scalar>& summaries) {
  using V = Vec<Scalar>;
  const RowTile<V> tile(args, args.strides, block);
  const auto column = [&](int c) {
    return reader.logits + (block.first_class + c) * args.strides.classes;
  };
  struct {
    V target, max;
    LongSum<V> others, spread;
  } state[kTileRows / V::kLanes];

  for_each_vector<V>(block.rows, [&](int64_t row, int count) {
    state[row / V::kLanes] = {find_targets<V>(args, block, row, count), V(kLowest<Scalar>), {}, {}};
  });
  for (int c = 0; c < block.classes; ++c) {
    for_each_vector<V>(block.rows, [&](int64_t row, int count) {
      V& max = state[row / V::kLanes].max;
      max = maximum(tile.read(column(c), row, count), max);
    });
  }
  for (int k = 0; k * V::kLanes < block.rows; ++k) state[k].max = reader.capped(state[k].max).value;

  double total_weight = 0;
  for (int c = 0; c < block.classes; ++c) {
    const Scalar weight = reader.weight(block.first_class + c);
    total_weight += weight;
    for_each_vector<V>(block.rows, [&](int64_t row, int count) {
      auto& rows = state[row / V::kLanes];
      const V below = reader.capped(tile.read(column(c), row, count)).value - rows.max;
      rows.others.add(where(rows.target == V(c), V(0), exp(below)));
      rows.spread.add(V(-weight) * below);
    });
    for (int k = 0; c % 16 == 15 && k * V::kLanes < block.rows; ++k) {
      state[k].others.settle();
      state[k].spread.settle();
    }
  }
  for_each_vector<V>(block.rows, [&](int64_t row, int count) {
    const auto& rows = state[row / V::kLanes];
    summaries.set(block.segment, block.first_row + row,
                  {rows.max, rows.others.total(), rows.spread.total(), V(total_weight), V(0)},
                  count);
  });
}

struct Totals {
  double loss = 0;
  double weight = 0;
};

// Turns the summaries of one tile of rows into their losses and coefficients.
template <class Reader, class Scalar>
__attribute__((flatten)) Totals finish_tile(const CrossEntropyForward& args, const Reader& reader,
                                            int64_t first_row, const Summaries<Scalar>& summaries) {
  using V = Vec<Scalar>;
  const int64_t rows = std::min<int64_t>(kTileRows, args.rows - first_row);
  const int64_t* targets = args.target + first_row;
  const int64_t ignore_index = args.ignore_index;
  Scalar token_weights[kTileRows];
  if (args.token_weight) {
    std::copy_n(static_cast<const Scalar*>(args.token_weight) + first_row, rows, token_weights);
  } else {
    std::fill_n(token_weights, kTileRows, 1);
  }
  int64_t offsets[kTileRows];
  find_row_offsets(args, args.strides, first_row, rows, offsets);
  Scalar target_weights[kTileRows];
#pragma omp simd
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t target = targets[i] == ignore_index ? 0 : targets[i];
    token_weights[i] = targets[i] == ignore_index ? 0 : token_weights[i];
    target_weights[i] = token_weights[i] == 0 ? 0 : reader.weight(target);
    offsets[i] += target * args.strides.classes;
  }
  typename Reader::Storage target_logits[kTileRows];
  for (int64_t i = 0; i < rows; ++i) target_logits[i] = reader.logits[offsets[i]];

  Scalar* row_loss = static_cast<Scalar*>(args.row_loss) + first_row;
  Scalar* coefficients = static_cast<Scalar*>(args.coefficients) + first_row;
  for_each_vector<V>(rows, [&](int64_t i, int count) {
    const V token_weight = load<V>(token_weights + i, count);
    const RowResult<V> result = finish_row(args, summaries.merged(first_row + i, count),
                                           reader.capped(load<V>(target_logits + i, count)).value,
                                           load<V>(target_weights + i, count), token_weight);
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
  for (int64_t i = 0; i < rows; ++i) {
    loss += row_loss[i];
    weight += static_cast<double>(token_weights[i]) * target_weights[i];
  }
  return {loss, weight};
}

template <class Reader>
void forward(const CrossEntropyForward& args, const Reader& reader) {
  using Scalar = typename Reader::Scalar;
  prefer_huge_pages(args.coefficients, 4 * args.rows * sizeof(Scalar));
  const Summaries<Scalar> summaries(args);
  if (suits_walk_along_rows(args, args.strides)) {
    dispatch_bool(args.smoothing != 0, [&](auto smoothed) {
      for_each_block(args, 1, [&](const Block& block) {
        summarize_along_row<decltype(smoothed)::value>(args, reader, block, summaries);
      });
    });
  } else {
    for_each_block(args, kTileRows, [&](const Block& block) {
      summarize_across_rows(args, reader, block, summaries);
    });
  }

  // Summed tile by tile and then in order, so that the thread count cannot change the result.
  std::vector<Totals> tiles(ceil_div(args.rows, kTileRows));
  parallel_for(tiles.size(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      tiles[tile] = finish_tile(args, reader, tile * kTileRows, summaries);
    }
  });
  Totals totals;
  for (const Totals& tile : tiles) {
    totals.loss += tile.loss;
    totals.weight += tile.weight;
  }
  write_reduction<Scalar>(args, totals.loss, totals.weight);
}

void check_targets(const CrossEntropyForward& args) {
  int64_t faults = 0;
#pragma omp simd reduction(+ : faults)
  for (int64_t row = 0; row < args.rows; ++row) faults += !is_valid_target(args, args.target[row]);
  for (int64_t row = 0; faults > 0 && row < args.rows; ++row) {
    const int64_t target = args.target[row];
    if (!is_valid_target(args, target)) {
      throw std::out_of_range("target " + std::to_string(target) + " at position " +
                              std::to_string(row) + " is out of bounds for " +
                              std::to_string(args.classes) + " classes (ignore_index is " +
                              std::to_string(args.ignore_index) + ")");
    }
  }
}

}  // namespace

void cross_entropy_forward(const CrossEntropyForward& args, int /*device*/) {
  check_targets(args);
  dispatch_reader(args, [&](const auto& reader) { forward(args, reader); });
}

}  // namespace pyutils::cpu::PYUTILS_ISA
