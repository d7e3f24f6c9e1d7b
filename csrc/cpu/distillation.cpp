// The arithmetic here outweighs the reading, so the loops are compiled for floats and doubles
// alone. Other dtypes, strides and the softcap are dealt with a segment at a time, in a buffer.
#include <array>

#include "cpu/row_blocks.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace {

struct Math {
  template <class V>
  static PYUTILS_INLINE V exp(V x) {
    return PYUTILS_ISA::exp(x);
  }
  template <class V>
  static PYUTILS_INLINE ExpAndExpm1<V> exp_and_expm1(V x) {
    return PYUTILS_ISA::exp_and_expm1(x);
  }
  template <class V>
  static PYUTILS_INLINE V log(V x, V excess) {
    return PYUTILS_ISA::log(x, excess);
  }
};

constexpr int kSegmentVectors = 128;

// The logits that are worked on together, as a sequence of vectors. Either each vector has
// neighbouring classes of one row, or it has one class of neighbouring rows.
template <class V>
struct Strip {
  using Scalar = typename V::Scalar;

  RowRange rows;
  int64_t classes;
  bool is_across_rows;

  int64_t vectors() const { return is_across_rows ? classes : ceil_div(classes, V::kLanes); }
  int lanes_in(int64_t vector) const {
    return is_across_rows ? rows.count : std::min<int64_t>(V::kLanes, classes - vector * V::kLanes);
  }

  // Calls body(first, count) for each run of vectors that fits a buffer.
  template <class Body>
  void for_each_segment(Body body) const {
    for (int64_t first = 0; first < vectors(); first += kSegmentVectors) {
      body(first, static_cast<int>(std::min<int64_t>(kSegmentVectors, vectors() - first)));
    }
  }

  // These give each lane the value for its whole row.
  V row_max(V by_lane) const { return is_across_rows ? by_lane : V(by_lane.max()); }
  V row_sum(V by_lane) const { return is_across_rows ? by_lane : V(by_lane.sum()); }
  V read(const Scalar* by_row, int stride = 1) const {
    by_row += rows.first * stride;
    if (!is_across_rows) return V(*by_row);
    return V::generate([&](int lane) { return lane < rows.count ? by_row[lane * stride] : 0; });
  }

  void write(Scalar* by_row, V value, int stride = 1) const {
    for (int i = 0; i < rows.count; ++i) by_row[(rows.first + i) * stride] = value.lanes[i];
  }
};

// Where a strip lies in one tensor: lane i of vector k is at offsets[i] + k * step.
template <class V>
struct Layout {
  Layout(const Logits& args, const RowStrides& strides, const Strip<V>& strip)
      : step(strides.classes * (strip.is_across_rows ? 1 : V::kLanes)) {
    if (strip.is_across_rows) {
      find_row_offsets(args, strides, strip.rows, offsets);
      is_dense =
          strides.inner == 1 && strip.rows.first % args.inner + strip.rows.count <= args.inner;
    } else {
      const int64_t start = args.row_offset(strip.rows.first, strides);
      for (int lane = 0; lane < V::kLanes; ++lane) offsets[lane] = start + lane * strides.classes;
      is_dense = strides.classes == 1;
    }
  }

  int64_t offsets[V::kLanes];
  int64_t step;
  bool is_dense;  // a vector's lanes are adjacent
};

// Gives one tensor's segments of a strip, after any softcap, which leaves -inf as it is. Spare
// lanes hold -inf, which adds nothing to any sum.
template <class V>
class Reader {
 public:
  using Scalar = typename V::Scalar;

  Reader(const Logits& args, const Strip<V>& strip)
      : args_(args), strip_(strip), layout_(args, args.strides, strip) {}

  const Scalar* segment(int64_t first, int count) {
    if (element_size(args_.dtype) == sizeof(Scalar) && args_.softcap == 0 && layout_.is_dense &&
        !strip_.is_across_rows && strip_.lanes_in(first + count - 1) == V::kLanes) {
      return static_cast<const Scalar*>(args_.logits) + layout_.offsets[0] + first * V::kLanes;
    }
    if (first != buffered_) {
      dispatch_floating(args_.dtype, [&]<class T>(T) { this->template fill<T>(first, count); });
      buffered_ = first;
    }
    return buffer_;
  }

 private:
  template <class T>
  __attribute__((noinline, flatten)) void fill(int64_t first, int count) {
    const LogitOptions<V> options(args_);
    const auto put = [&](int k, const T* from, int lanes) {
      const V logits = load<V>(from, V::kLanes), masked(-kInfinity<Scalar>);
      const V capped = where(logits == masked, masked, options.capped(logits).value);
      store(buffer_ + k * V::kLanes, capped.first(lanes, masked), V::kLanes);
    };
    const Strip<V> strip = strip_;
    const Layout<V> layout = layout_;
    const T* data = static_cast<const T*>(args_.logits) + first * layout.step;
    for (int k = 0; k < count; ++k, data += layout.step) {
      const int lanes = strip.lanes_in(first + k);
      if (layout.is_dense && lanes == V::kLanes) {
        prefetch(data + layout.offsets[0], 2048);
        put(k, data + layout.offsets[0], V::kLanes);
      } else {
        T gathered[V::kLanes] = {};
        for (int lane = 0; lane < lanes; ++lane) gathered[lane] = data[layout.offsets[lane]];
        put(k, gathered, lanes);
      }
    }
  }

  const Logits& args_;
  const Strip<V>& strip_;
  Layout<V> layout_;
  int64_t buffered_ = -1;
  alignas(V) Scalar buffer_[kSegmentVectors * V::kLanes];
};

template <class V>
V vector_at(const typename V::Scalar* segment, int k) {
  return load<V>(segment + k * V::kLanes, V::kLanes);
}

// Not inlined, so that equal logits meet the very same roundings on both sides.
template <class V>
__attribute__((noinline, flatten)) Softmax<V> find_softmax(const Strip<V>& strip, Reader<V>& reader,
                                                           V inverse_temperature) {
  Softmax<V> lanes{V(kLowest<typename V::Scalar>), V(0)};
  strip.for_each_segment([&](int64_t first, int count) {
    const auto* logits = reader.segment(first, count);
    V max = lanes.max, total(0);
    // NaNs are passed over here. They reach the result through the total.
    for (int k = 0; k < count; ++k) max = maximum(vector_at<V>(logits, k), max);
    max = strip.row_max(max);
    for (int k = 0; k < count; ++k) {
      prefetch(logits + k * V::kLanes, kSegmentVectors * sizeof(V));
      total = total + exp((vector_at<V>(logits, k) - max) * inverse_temperature);
    }
    if (first > 0) lanes.template raise_max<Math>(max, inverse_temperature);
    lanes = {max, lanes.total + total};
  });
  return {lanes.max, strip.row_sum(lanes.total)};
}

template <Divergence D, class V>
__attribute__((flatten)) void forward(const DistillationForward& args, const Strip<V>& strip) {
  using Scalar = typename V::Scalar;
  const DistillationOptions<V> options(args);
  const V weight = args.weight ? strip.read(static_cast<const Scalar*>(args.weight)) : V(1);
  const auto is_skipped = weight == V(0);
  DistilledRow<V> row{};
  V loss(0);
  if (where(is_skipped, V(0), V(1)).max() != 0) {
    Reader<V> student(args, strip), teacher(args.teacher, strip);
    row = start_row<Math>(find_softmax(strip, student, options.inverse_temperature),
                          find_softmax(strip, teacher, options.teacher_inverse_temperature));
    DivergenceSums<V> sums{};
    strip.for_each_segment([&](int64_t first, int count) {
      const Scalar *x = student.segment(first, count), *y = teacher.segment(first, count);
      DivergenceSums<V> part{};
      for (int k = 0; k < count; ++k) {
        add_class<D>(part, options,
                     compare<D, Math>(options, row, vector_at<V>(x, k), vector_at<V>(y, k)));
      }
      sums.add(part);
    });
    sums = {strip.row_sum(sums.student_kl), strip.row_sum(sums.teacher_kl),
            strip.row_sum(sums.residual)};
    loss = finish_row<D>(options, sums, row);
  }

  strip.write(static_cast<Scalar*>(args.losses), where(is_skipped, V(0), loss));
  Scalar* saved = static_cast<Scalar*>(args.saved);
  for (const V field : bit_cast<std::array<V, kDistillationFields>>(row)) {
    strip.write(saved++, where(is_skipped, V(0), field), kDistillationFields);
  }
}

template <class T, class V>
__attribute__((noinline)) void write_segment(T* grad, const Strip<V> strip, const Layout<V> layout,
                                             int64_t first, int count, const V* values) {
  grad += first * layout.step;
  for (int k = 0; k < count; ++k, grad += layout.step) {
    const int lanes = strip.lanes_in(first + k);
    if (layout.is_dense && lanes == V::kLanes) {
      store(grad + layout.offsets[0], values[k], V::kLanes);
    } else {
      scatter(grad, layout.offsets, values[k], lanes);
    }
  }
}

template <Divergence D, class V>
__attribute__((flatten)) void backward(const DistillationBackward& args, const Strip<V>& strip) {
  using Scalar = typename V::Scalar;
  const DistillationOptions<V> options(args);
  std::array<V, kDistillationFields> fields;
  const Scalar* saved = static_cast<const Scalar*>(args.saved);
  for (V& field : fields) field = strip.read(saved++, kDistillationFields);
  const auto row = bit_cast<DistilledRow<V>>(fields);
  const V scale =
      gradient_scale<D>(options, row, strip.read(static_cast<const Scalar*>(args.grad_losses)));
  const bool is_all_zero = where(scale == V(0), V(0), V(1)).max() == 0;
  const V cap(args.softcap), inverse_cap(args.softcap != 0 ? 1 / args.softcap : 0);

  Reader<V> student(args, strip), teacher(args.teacher, strip);
  const Layout<V> layout(args, args.grad_strides, strip);
  strip.for_each_segment([&](int64_t first, int count) {
    V values[kSegmentVectors];
    if (is_all_zero) {
      std::fill_n(values, count, V(0));
    } else {
      const Scalar *x = student.segment(first, count), *y = teacher.segment(first, count);
      for (int k = 0; k < count; ++k) {
        const V logit = vector_at<V>(x, k);
        const auto pair = compare<D, Math>(options, row, logit, vector_at<V>(y, k));
        V value = class_gradient<D>(row, pair) * scale;
        if (args.softcap != 0)
          value = value * softcap_slope(maximum(logit, -cap), cap, inverse_cap);
        values[k] = where(scale == V(0), V(0), value);
      }
    }
    dispatch_floating(args.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Accumulator<T>, Scalar>) {
        write_segment(static_cast<T*>(args.grad_logits), strip, layout, first, count, values);
      }
    });
  });
}

// Calls body(divergence, strip) for each strip, on torch's threads.
template <class Body>
void for_each_strip(const DistillationInput& args, Body body) {
  dispatch_bool(args.dtype == DType::Float64, [&](auto is_double) {
    using V = Vec<std::conditional_t<decltype(is_double)::value, double, float>>;
    const bool rows_are_adjacent = args.strides.classes != 1 && args.strides.inner == 1;
    const bool is_across_rows =
        args.rows > 1 && (rows_are_adjacent || args.classes < 4 * V::kLanes);
    const int64_t rows = is_across_rows ? V::kLanes : 1;
    // A pair of logits takes several times as long as one does in the other kernels.
    const int64_t grain = ceil_div(kLogitsPerThread / 4, rows * args.classes);
    dispatch_divergence(args.beta, [&](auto divergence) {
      parallel_for(ceil_div(args.rows, rows), grain, [&](int64_t begin, int64_t end) {
        for (int64_t first = begin * rows; first < end * rows; first += rows) {
          const RowRange range{first, std::min(rows, args.rows - first)};
          body(divergence, Strip<V>{range, args.classes, is_across_rows});
        }
      });
    });
  });
}

}  // namespace

void distillation_forward(const DistillationForward& args, int /*device*/) {
  for_each_strip(args, [&](auto divergence, const auto& strip) {
    forward<decltype(divergence)::value>(args, strip);
  });
}

void distillation_backward(const DistillationBackward& args, int /*device*/) {
  if (args.grad_logits != args.logits) {
    prefer_huge_pages(args.grad_logits, args.rows * args.classes * element_size(args.dtype));
  }
  for_each_strip(args, [&](auto divergence, const auto& strip) {
    backward<decltype(divergence)::value>(args, strip);
  });
}

}  // namespace pyutils::cpu::PYUTILS_ISA
