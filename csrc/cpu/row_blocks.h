// How the kernels over rows of logits cut up their work, and how they read a logit.
#pragma once

#include <algorithm>
#include <string>

#include "cpu/kernels.h"
#include "cpu/runtime.h"
#include "cpu/vec_math.h"
#include "cpu/vec_memory.h"

namespace pyutils::cpu::PYUTILS_ISA {

inline constexpr int kTileRows = 256;
inline constexpr int64_t kLogitsPerThread = 16384;

// Rows are cut into segments that stay in the L1 cache between finding their maximum and
// summing, so memory is read once. The cuts depend on the shape alone, and so do the results.
struct Segments {
  // Shorter for the narrowest vectors, whose lanes would each add up too many terms to be accurate.
  static constexpr int64_t kMostClasses = kVectorBytes > 16 ? 4096 : 1024;

  explicit Segments(int64_t classes)
      : count(ceil_div(classes, kMostClasses)),
        // Equal lengths, so that threads with as many blocks have as much work.
        length(std::min(ceil_div(ceil_div(classes, count), 16) * 16, classes)) {}

  int64_t count;
  int64_t length;
};

struct RowRange {
  int64_t first;
  int64_t count;
};

// Some neighbouring rows, and one segment of their classes.
struct Block {
  int64_t first_row;
  int rows;
  int64_t segment;
  int64_t first_class;
  int classes;

  // The target's place in the segment, or the place just past its end.
  int find(int64_t target) const {
    return std::min<uint64_t>(static_cast<uint64_t>(target) - first_class, classes);
  }
};

template <class Body>
void for_each_block(const Logits& args, RowRange rows, int rows_per_block, Body body) {
  const Segments segments(args.classes);
  const int64_t blocks = ceil_div(rows.count, rows_per_block) * segments.count;
  const int64_t grain = ceil_div(kLogitsPerThread, rows_per_block * segments.length);
  // Flattened, so that a kernel and all its lambdas become one loop that calls nothing.
  parallel_for(blocks, grain, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    int64_t done = begin / segments.count * rows_per_block;
    int64_t segment = begin % segments.count;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first_class = segment * segments.length;
      body(Block{rows.first + done,
                 static_cast<int>(std::min<int64_t>(rows_per_block, rows.count - done)), segment,
                 first_class,
                 static_cast<int>(std::min(segments.length, args.classes - first_class))});
      if (++segment == segments.count) {
        segment = 0;
        done += rows_per_block;
      }
    }
  });
}

// Where each of some neighbouring rows starts, at the cost of one division for them all.
inline void find_row_offsets(const Logits& args, const RowStrides& strides, RowRange rows,
                             int64_t* offsets) {
  const int64_t step = strides.inner;
  int64_t outer = rows.first / args.inner;
  int64_t inner = rows.first % args.inner;
  for (int64_t done = 0; done < rows.count; ++outer, inner = 0) {
    const int64_t run = std::min(rows.count - done, args.inner - inner);
    const int64_t start = outer * strides.outer + inner * step;
#pragma omp simd
    for (int64_t i = 0; i < run; ++i) offsets[done + i] = start + i * step;
    done += run;
  }
}

template <class Args>
void check_targets(const Args& args, int64_t count) {
  int64_t faults = 0;
#pragma omp simd reduction(+ : faults)
  for (int64_t i = 0; i < count; ++i) faults += !is_valid_target(args, args.target[i]);
  for (int64_t i = 0; faults > 0 && i < count; ++i) {
    if (!is_valid_target(args, args.target[i])) {
      throw std::out_of_range("target " + std::to_string(args.target[i]) + " at position " +
                              std::to_string(i) + " is out of bounds for " +
                              std::to_string(args.classes) + " classes (ignore_index is " +
                              std::to_string(args.ignore_index) + ")");
    }
  }
}

// Which options a kernel is compiled for. With Any, each costs a well-predicted branch for each
// vector, which spares a kernel for each combination.
enum class Uses { None, Weights, Any };

// The options that touch every logit.
template <class V, Uses Used = Uses::Any>
class LogitOptions {
  static constexpr bool kTests = Used == Uses::Any;

 public:
  using Scalar = typename V::Scalar;

  explicit LogitOptions(const Logits& args, const void* class_weight = nullptr,
                        bool skip_masked = false)
      : class_weight_(static_cast<const Scalar*>(class_weight)),
        cap_(args.softcap),
        inverse_cap_(args.softcap != 0 ? 1 / args.softcap : 0),
        is_capped_(args.softcap != 0),
        skip_masked_(skip_masked) {}

  CappedLogit<V> capped(V logit) const {
    if (kTests && is_capped_) return apply_softcap(logit, V(cap_), V(inverse_cap_));
    return {logit, V(1)};
  }

  // What a summary's terms are relative to. The softcap only ever rises, so it leaves the largest
  // logit the largest.
  V summary_max(V largest_logit) const {
    return maximum(capped(largest_logit).value, V(kLowest<Scalar>));
  }

  template <class Walk>
  V weights(const Walk& walk, typename Walk::Place at) const {
    const bool is_weighted = kTests ? class_weight_ != nullptr : Used == Uses::Weights;
    return is_weighted ? walk.by_class(class_weight_, at) : V(1);
  }

  // The weights that smoothing uses.
  V unless_masked(V logit, V weights) const {
    return kTests && skip_masked_ ? where(is_masked(logit), V(0), weights) : weights;
  }

 private:
  const Scalar* class_weight_;
  Scalar cap_;
  Scalar inverse_cap_;
  bool is_capped_;
  bool skip_masked_;
};

}  // namespace pyutils::cpu::PYUTILS_ISA
