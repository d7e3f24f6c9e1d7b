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

  static constexpr int64_t size(int64_t rows, int64_t segments) {
    return segments * kFields * (rows + kPadding);
  }

  // `data` has room for size() numbers.
  Summaries(RowRange rows, Segments of_rows, Scalar* data)
      : segments(of_rows), capacity_(rows.count + kPadding), first_row_(rows.first), data_(data) {}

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
  // Or the fields of a row could all fall in one set of the cache.
  static constexpr int kPadding = 16;

  Scalar* field(int64_t segment, size_t index) const {
    return data_ + (segment * kFields + index) * capacity_;
  }

  int64_t capacity_;
  int64_t first_row_;
  Scalar* data_;
};

// Calls summarize(rows, summaries) and then finish(tile, summaries) for each tile of those rows.
template <template <class> class Summary, class Scalar, class Summarize, class Finish>
void summarize_and_finish(const Logits& args, Summarize summarize, Finish finish) {
  using Table = Summaries<Summary, Scalar>;
  const Segments segments(args.classes);
  const int64_t tiles = ceil_div(args.rows, kTileRows);
  const auto for_each_tile = [&](auto body) {
    parallel_for(tiles, 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * kTileRows; row < end * kTileRows; row += kTileRows) {
        body(RowRange{row, std::min<int64_t>(kTileRows, args.rows - row)});
      }
    });
  };
  if (segments.count == 1 && tiles > 256) {
    // Enough to share out whole tiles: the threads fork once, and the summaries stay in the cache.
    for_each_tile([&](RowRange tile) {
      Scalar data[Table::size(kTileRows, 1)];
      const Table summaries(tile, segments, data);
      summarize(tile, summaries);
      finish(tile, summaries);
    });
    return;
  }
  const std::unique_ptr<Scalar[]> data(new Scalar[Table::size(args.rows, segments.count)]);
  const Table summaries({0, args.rows}, segments, data.get());
  summarize(RowRange{0, args.rows}, summaries);
  for_each_tile([&](RowRange tile) { finish(tile, summaries); });
}

// Leaves an empty summary for a block that is one row that does not count, and says if it did.
template <class Walk, class Summaries, class Counts>
bool skips_row(const Walk& walk, const Block& block, const Summaries& summaries, Counts counts) {
  if (Walk::kRows > 1 || counts(block.first_row)) return false;
  walk.for_each_group([&](auto group) { summaries.set(block.segment, group, {}); });
  return true;
}

}  // namespace pyutils::cpu::PYUTILS_ISA
