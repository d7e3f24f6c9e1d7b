// The two ways to walk a block of logits. They have one interface, so a kernel is written once.
//
// AlongRow puts neighbouring classes in a vector, and needs them to be adjacent. AcrossRows puts
// neighbouring rows in a vector: it suits (batch, classes, height, width) and very narrow rows,
// and by gathering takes any strides.
//
// A Group is the rows that share a vector. A kernel sees a value of each row as one V for each
// group, so along a row all its lanes are equal. A Place is one vector of a group's logits.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "cpu/row_blocks.h"

namespace pyutils::cpu::PYUTILS_ISA {

// Calls body(0) to body(N - 1). With a real loop, even an unrolled one, the arrays that it indexes
// would not stay in registers.
template <size_t N, class Body>
void for_each_index(Body body) {
  [&]<size_t... K>(std::index_sequence<K...>) { (body(K), ...); }(std::make_index_sequence<N>{});
}

template <class Vector>
class AlongRow {
 public:
  using V = Vector;
  using Scalar = typename V::Scalar;
  static constexpr int kRows = 1;
  template <class T>
  using ByGroup = std::array<T, 1>;

  struct Group {
    static constexpr int index = 0;
    int64_t row;

    V read(const Scalar* by_row) const { return V(by_row[row]); }
    void write(Scalar* by_row, V value) const { by_row[row] = value.lanes[0]; }
    template <class ValueOfRow>
    V generate(ValueOfRow value_of) const {
      return V(value_of(row));
    }
  };

  struct Place {
    static constexpr int group = 0;
    int64_t first_class;  // within the segment
    int count;

    V classes() const { return V::lane_numbers() + V(static_cast<int>(first_class)); }
    V where_target(int target, V yes, V no) const {
      if (__builtin_expect(first_class != (target & -V::kLanes), true)) return no;
      return where(V::lane_numbers() == V(target % V::kLanes), yes, no);
    }
  };

  // The block's part of a tensor that is shaped like the logits.
  template <class T>
  struct Operand {
    T* data;
    int64_t segment_bytes;

    V read(Place at) const { return load<V>(data + at.first_class, at.count); }
    void prefetch_soon(Place at) const { prefetch(data + at.first_class, 2048); }
    void prefetch_next_block(Place at) const {
      prefetch(data + at.first_class, std::max<int64_t>(segment_bytes, 2048));
    }
  };

  AlongRow(const Logits& args, const Block& block) : args_(args), block_(block) {}

  template <class T>
  Operand<T> operand(T* data, const RowStrides& strides) const {
    return {data + args_.row_offset(block_.first_row, strides) + block_.first_class,
            block_.classes * static_cast<int64_t>(sizeof(T))};
  }

  V by_class(const Scalar* values, Place at) const {
    return load<V>(values + block_.first_class + at.first_class, at.count);
  }

  ByGroup<int> find_targets(const int64_t* target) const {
    return {block_.find(target[block_.first_row])};
  }

  template <class Body>
  void for_each_group(Body body) const {
    body(Group{block_.first_row});
  }

  // Each row's largest value. NaNs are passed over.
  template <class ValueAt>
  ByGroup<V> max(ValueAt value_at) const {
    const V lowest(-kInfinity<Scalar>);
    // Four chains, to hide the instruction's latency.
    V max[4] = {lowest, lowest, lowest, lowest};
    int64_t done = 0;
    for (; done + 4 * V::kLanes <= block_.classes; done += 4 * V::kLanes) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        max[k] = maximum(value_at(Place{done + k * V::kLanes, V::kLanes}), max[k]);
      }
    }
    V result = maximum(maximum(max[0], max[1]), maximum(max[2], max[3]));
    for_each_vector<V>(block_.classes - done, [&](int64_t i, int count) {
      result = maximum(value_at(Place{done + i, count}).first(count, lowest), result);
    });
    return {V(result.max())};
  }

  // Each row's sums of the N terms that `terms_at` gives.
  template <size_t N, class TermsAt>
  ByGroup<std::array<V, N>> sum(TermsAt terms_at) const {
    std::array<V, N> sums;
    for_each_index<N>([&](size_t k) { sums[k] = V(0); });
    for_each_vector<V>(block_.classes, [&](int64_t i, int count) {
      const std::array<V, N> terms = terms_at(Place{i, count});
      for_each_index<N>([&](size_t k) { sums[k] = sums[k] + terms[k].first(count, V(0)); });
    });
    for_each_index<N>([&](size_t k) { sums[k] = V(sums[k].sum()); });
    return {sums};
  }

  // Writes `value_at` everywhere, but zeros in the rows that `is_zero` marks.
  template <class T, class ValueAt>
  void fill(const Operand<T>& out, const ByGroup<typename V::Mask>& is_zero,
            ValueAt value_at) const {
    if (is_zero[0][0]) {
      std::memset(out.data, 0, out.segment_bytes);
      return;
    }
    for_each_vector<V>(block_.classes, [&](int64_t i, int count) {
      out.prefetch_soon({i, count});
      store(out.data + i, value_at(Place{i, count}), count);
    });
  }

 private:
  const Logits& args_;
  Block block_;
};

// Across rows, one lane adds up a whole segment. Settling now and then keeps the running part
// small, and carries what each settlement rounds off into the next.
template <class V>
struct LongSum {
  V settled;
  V running;

  void add(V term) { running = running + term; }
  V total() const { return settled + running; }
  void settle() {
    const V sum = total();
    const V rounded_off = (settled - sum) + running;
    running = where(sum - sum == V(0), rounded_off, V(0));  // an infinite sum must not turn to NaN
    settled = sum;
  }
};

// Where a block's rows start, and which of its groups can be read without gathering.
template <class V>
struct RowTile {
  __attribute__((noinline)) RowTile(const Logits& args, const RowStrides& strides, RowRange rows) {
    find_row_offsets(args, strides, rows, offsets);
    int64_t inner = rows.first % args.inner;
    for_each_vector<V>(rows.count, [&](int64_t row, int count) {
      adjacent[row / V::kLanes] = strides.inner == 1 && inner + count <= args.inner;
      inner += count;
      if (inner >= args.inner) inner %= args.inner;
    });
    // Spare lanes of the last vector gather a row that exists.
    for (int64_t row = rows.count; row % V::kLanes != 0; ++row) offsets[row] = offsets[0];
  }

  int64_t offsets[kTileRows];
  bool adjacent[kTileRows / V::kLanes];
};

template <class Vector>
class AcrossRows {
 public:
  using V = Vector;
  using Scalar = typename V::Scalar;
  static constexpr int kRows = kTileRows;
  template <class T>
  using ByGroup = std::array<T, kRows / V::kLanes>;

  struct Group {
    int index;
    int64_t row;
    int count;

    V read(const Scalar* by_row) const { return load<V>(by_row + row, count); }
    void write(Scalar* by_row, V value) const { store(by_row + row, value, count); }
    template <class ValueOfRow>
    V generate(ValueOfRow value_of) const {
      Scalar values[V::kLanes] = {};
      for (int lane = 0; lane < count; ++lane) values[lane] = value_of(row + lane);
      return load<V>(values, V::kLanes);
    }
  };

  struct Place {
    int64_t group;
    int of_class;  // within the segment
    int count;

    V classes() const { return V(of_class); }
    V where_target(V target, V yes, V no) const { return where(target == classes(), yes, no); }
  };

  template <class T>
  struct Operand {
    T* data;
    int64_t class_stride;
    RowTile<V> tile;

    V read(Place at) const {
      const T* column = data + at.of_class * class_stride;
      const int64_t* offsets = tile.offsets + at.group * V::kLanes;
      return tile.adjacent[at.group] ? load<V>(column + *offsets, at.count)
                                     : gather<V>(column, offsets);
    }
    void prefetch_soon(Place) const {}
    void prefetch_next_block(Place) const {}
  };

  AcrossRows(const Logits& args, const Block& block) : args_(args), block_(block) {}

  template <class T>
  Operand<T> operand(T* data, const RowStrides& strides) const {
    return {data + block_.first_class * strides.classes, strides.classes,
            RowTile<V>(args_, strides, {block_.first_row, block_.rows})};
  }

  V by_class(const Scalar* values, Place at) const {
    return V(values[block_.first_class + at.of_class]);
  }

  ByGroup<V> find_targets(const int64_t* target) const {
    const Block block = block_;
    target += block.first_row;
    Scalar by_row[kRows];
#pragma omp simd
    for (int row = 0; row < block.rows; ++row) by_row[row] = block.find(target[row]);
    ByGroup<V> places;
    for_each_vector<V>(block.rows, [&](int64_t row, int count) {
      places[row / V::kLanes] = load<V>(by_row + row, count);
    });
    return places;
  }

  template <class Body>
  void for_each_group(Body body) const {
    for_each_vector<V>(block_.rows, [&](int done, int count) {
      body(Group{done / V::kLanes, block_.first_row + done, count});
    });
  }

  template <class ValueAt>
  ByGroup<V> max(ValueAt value_at) const {
    ByGroup<V> max;
    for_each_group([&](Group group) { max[group.index] = V(-kInfinity<Scalar>); });
    for (int c = 0; c < block_.classes; ++c) {
      for_each_place(c, [&](Place at) { max[at.group] = maximum(value_at(at), max[at.group]); });
    }
    return max;
  }

  template <size_t N, class TermsAt>
  ByGroup<std::array<V, N>> sum(TermsAt terms_at) const {
    ByGroup<std::array<LongSum<V>, N>> sums;
    const auto for_all = [&](auto body) {
      for_each_group(
          [&](Group group) { for_each_index<N>([&](size_t k) { body(group.index, k); }); });
    };
    for_all([&](int group, size_t k) { sums[group][k] = {V(0), V(0)}; });
    for (int c = 0; c < block_.classes; ++c) {
      for_each_place(c, [&](Place at) {
        const std::array<V, N> terms = terms_at(at);
        for_each_index<N>([&](size_t k) { sums[at.group][k].add(terms[k]); });
      });
      if (c % 16 == 15) for_all([&](int group, size_t k) { sums[group][k].settle(); });
    }
    ByGroup<std::array<V, N>> totals;
    for_all([&](int group, size_t k) { totals[group][k] = sums[group][k].total(); });
    return totals;
  }

  template <class T, class ValueAt>
  void fill(const Operand<T>& out, const ByGroup<typename V::Mask>& is_zero,
            ValueAt value_at) const {
    for (int c = 0; c < block_.classes; ++c) {
      T* column = out.data + c * out.class_stride;
      for_each_place(c, [&](Place at) {
        const V value = where(is_zero[at.group], V(0), value_at(at));
        const int64_t* offsets = out.tile.offsets + at.group * V::kLanes;
        if (out.tile.adjacent[at.group]) {
          store(column + *offsets, value, at.count);
        } else {
          scatter(column, offsets, value, at.count);
        }
      });
    }
  }

 private:
  template <class Body>
  void for_each_place(int of_class, Body body) const {
    for_each_vector<V>(block_.rows, [&](uint64_t row, int count) {
      body(Place{static_cast<int64_t>(row / V::kLanes), of_class, count});
    });
  }

  const Logits& args_;
  Block block_;
};

// Calls body(walk, block) for each block of `rows`, on torch's threads. `others_adjacent` says
// whether neighbouring classes are adjacent in the tensors that are walked beside the logits.
template <class V, class Body>
void walk_blocks(const Logits& args, RowRange rows, bool others_adjacent, Body body) {
  const auto run = [&]<class Walk>() {
    for_each_block(args, rows, Walk::kRows,
                   [&](const Block& block) { body(Walk(args, block), block); });
  };
  if (args.strides.classes == 1 && others_adjacent && args.classes >= 8) {
    run.template operator()<AlongRow<V>>();
  } else {
    run.template operator()<AcrossRows<V>>();
  }
}

}  // namespace pyutils::cpu::PYUTILS_ISA
