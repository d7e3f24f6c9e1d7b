// The shape of every forward pass: summarize each block, then finish each tile of rows.
#pragma once

#include <memory>

#include "cpu/row_walks.h"

namespace pyutils::cpu::PYUTILS_ISA {

// Holds a Summary, which is a struct of numbers, for each segment of a range of rows.
template <template <class> class Summary, class Scalar>
class Summaries {
 public:
  using V = Vec<Scalar>;
  static constexpr size_t kFields = sizeof(Summary<Scalar>) / sizeof(Scalar);

  Summaries(int64_t most_rows, int64_t classes)
      : segments(classes),
        // Padded, or the fields of a row could all fall in one set of the cache.
        capacity_(most_rows + 16),
        data_(new Scalar[segments.count * kFields * capacity_]) {}

  void start_at(int64_t first_row) { first_row_ = first_row; }

  template <class Group>
  void set(int64_t segment, Group group, const Summary<V>& summary) const {
    group.row -= first_row_;
    // Field by field, since a copy of the whole would pass through memory.
    for_each_index<kFields>([&](size_t k) {
      Register<Scalar> value;
      std::memcpy(&value, reinterpret_cast<const char*>(&summary) + k * sizeof(V), sizeof(V));
      group.write(field(segment, k), value);
    });
  }

  Summary<V> get(int64_t segment, int64_t row, int count) const {
    Summary<V> summary;
    for_each_index<kFields>([&](size_t k) {
      const V value = load<V>(field(segment, k) + (row - first_row_), count);
      std::memcpy(reinterpret_cast<char*>(&summary) + k * sizeof(V), &value.lanes, sizeof(V));
    });
    return summary;
  }

  // The whole rows, a vector of them at a time.
  Summary<V> merged(int64_t row, int count) const {
    Summary<V> summary = get(0, row, count);
    for (int64_t segment = 1; segment < segments.count; ++segment) {
      summary.merge(get(segment, row, count));
    }
    return summary;
  }

  const Segments segments;

 private:
  Scalar* field(int64_t segment, size_t index) const {
    return data_.get() + (segment * kFields + index) * capacity_;
  }

  int64_t capacity_;
  int64_t first_row_ = 0;
  std::unique_ptr<Scalar[]> data_;
};

// Calls summarize(rows, summaries) and then finish(tile, summaries) for each tile of those rows.
// It takes a batch of rows at a time, so that the summaries of narrow rows stay in the cache.
template <template <class> class Summary, class Scalar, class Summarize, class Finish>
void summarize_and_finish(const Logits& args, Summarize summarize, Finish finish) {
  constexpr int64_t kBatchRows = 256 * kTileRows;
  Summaries<Summary, Scalar> summaries(std::min(args.rows, kBatchRows), args.classes);
  for (int64_t first = 0; first < args.rows; first += kBatchRows) {
    const int64_t end = std::min(first + kBatchRows, args.rows);
    summaries.start_at(first);
    summarize(RowRange{first, end - first}, summaries);
    parallel_for(ceil_div(end - first, kTileRows), 4, [&](int64_t tile, int64_t last_tile) {
      for (; tile < last_tile; ++tile) {
        const int64_t row = first + tile * kTileRows;
        finish(RowRange{row, std::min<int64_t>(kTileRows, end - row)}, summaries);
      }
    });
  }
}

// Leaves an empty summary for a block that is one row that does not count, and says if it did.
template <class Walk, class Summaries, class Counts>
bool skips_row(const Walk& walk, const Block& block, const Summaries& summaries, Counts counts) {
  if (Walk::kRows > 1 || counts(block.first_row)) return false;
  walk.for_each_group([&](auto group) { summaries.set(block.segment, group, {}); });
  return true;
}

}  // namespace pyutils::cpu::PYUTILS_ISA
