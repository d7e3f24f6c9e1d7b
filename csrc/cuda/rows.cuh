// How threads are given rows of logits. blockIdx.x chooses some rows, with a team for each, and
// blockIdx.y chooses a part of their classes.
#pragma once

#include <algorithm>

#include "common/logits.h"
#include "cuda/batch.cuh"
#include "cuda/teams.cuh"

namespace pyutils::cuda {

// Enough for a row's set-up and merge to cost little beside its reading.
inline constexpr int64_t kLoadsPerThread = 32;
// About what a large GPU holds at once. A constant, so that results do not depend on the device.
inline constexpr int64_t kThreadsToFillDevice = 128 * 1024;
inline constexpr int64_t kMaxParts = 65535;  // the limit of gridDim.y

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
inline constexpr int kMaxResidentBlocks = 4;
#else
inline constexpr int kMaxResidentBlocks = 6;
#endif

// For __launch_bounds__: how many blocks must share a multiprocessor's 64K registers for a thread
// to get no more than `Registers`. Doubles always get 128.
template <class T, int Registers = 64>
inline constexpr int kResidentBlocks =
    std::min(65536 / kBlockThreads / (sizeof(T) == 8 ? 128 : Registers), int{kMaxResidentBlocks});

// An optimisation barrier for a pointer to global memory. The compiler would keep its base and
// offset apart, and add them again at every access.
template <class T>
PYUTILS_DEVICE T* opaque_pointer(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// Some neighbouring classes of one row.
struct Span {
  int64_t row;
  int64_t first;
  int count;

  template <Access A, class T, class Void>
  PYUTILS_DEVICE ArrayView<T, A> of(const Logits& args, Void* data,
                                    const RowStrides& strides) const {
    const int64_t offset = args.row_offset(row, strides) + first * strides.classes;
    return {opaque_pointer(static_cast<T*>(data) + offset), strides.classes};
  }

  // Where a class of the row lies in this span, or kNone.
  PYUTILS_DEVICE int find(int64_t of_class) const {
    return of_class >= first && of_class < first + count ? of_class - first : kNone;
  }
};

struct LaunchPlan {
  Teams teams;
  int parts;
  int part_classes;     // in each part but the last
  bool merges = false;  // the second launch of a forward pass in parts

  dim3 blocks(const Logits& args) const {
    return dim3(ceil_div(args.rows, teams.per_block()), merges ? 1 : parts);
  }

  // This team's. Its row can lie past the last.
  PYUTILS_DEVICE Span span(const Logits& args) const {
    const int64_t first = static_cast<int64_t>(blockIdx.y) * part_classes;
    const int64_t left = args.classes - first;
    return {teams.index(), first, left < part_classes ? static_cast<int>(left) : part_classes};
  }
};

// A row's length in packs. Scalars come in batches twice as long, so two count as one.
inline int64_t loads_per_row(const Logits& args, const RowStrides& strides) {
  return ceil_div(args.classes, strides.classes == 1 ? kPackBytes / element_size(args.dtype) : 2);
}

// Neighbouring threads take whatever neighbours in memory: classes as a rule, but rows in
// (batch, classes, height, width).
inline Teams plan_teams(const Logits& args, const RowStrides& strides, int64_t parts) {
  const int64_t row_stride = args.inner > 1 ? strides.inner : strides.outer;
  const bool along_rows = strides.classes == 1 || strides.classes < row_stride;
  const int64_t adjacent_rows = along_rows ? 1 : std::min<int64_t>(args.rows, kWarpSize);
  const int64_t loads = ceil_div(loads_per_row(args, strides), parts);

  Teams teams{0, !along_rows};
  for (; teams.per_block() >= 2 * adjacent_rows && 2 * teams.size() <= loads; ++teams.size_bits) {
    const bool fills_device = args.rows * parts * teams.size() >= kThreadsToFillDevice;
    const bool reads_part_of_a_line = along_rows && teams.size() * kPackBytes < 128;
    if (loads <= teams.size() * kLoadsPerThread && fills_device && !reads_part_of_a_line) break;
  }
  return teams;
}

// Parts are equal, bar the last, and start on cache lines if the row does.
inline LaunchPlan plan_parts(const Logits& args, const Teams& teams, int64_t most_parts) {
  const int64_t part_classes = ceil_div(ceil_div(args.classes, most_parts), 64) * 64;
  return {teams, static_cast<int>(ceil_div(args.classes, part_classes)),
          static_cast<int>(part_classes)};
}

// A forward kernel gets its rows' summaries from summarize_row().
template <class Kernel, class Args, class... More>
void launch_forward(Kernel kernel, cudaStream_t stream, const Args& args, const More&... more) {
  const int64_t parts = row_parts(args.rows, args.classes);
  LaunchPlan plan = plan_parts(args, plan_teams(args, args.strides, parts), parts);
  launch(kernel, plan.blocks(args), kBlockThreads, stream, args, plan, more...);
  if (plan.parts == 1) return;
  plan.teams = {5, false};  // a warp for each row
  plan.merges = true;
  launch(kernel, plan.blocks(args), kBlockThreads, stream, args, plan, more...);
}

// No element of a gradient depends on another, so cutting rows into parts is free. Where the
// layouts differ the gradient's decides, as scattered writes cost more than scattered reads.
template <class Kernel, class Args, class... More>
void launch_backward(Kernel kernel, cudaStream_t stream, const Args& args, const More&... more) {
  const Teams teams = plan_teams(args, args.grad_strides, 1);
  const bool fills_device = args.rows * teams.size() >= kThreadsToFillDevice;
  const int64_t loads_per_part = teams.size() * (fills_device ? kLoadsPerThread : 4);
  const int64_t parts = ceil_div(loads_per_row(args, args.grad_strides), loads_per_part);
  const LaunchPlan plan = plan_parts(args, teams, std::min(parts, kMaxParts));
  launch(kernel, plan.blocks(args), kBlockThreads, stream, args, plan, more...);
}

// Whether the packs of two contiguous arrays start at the same classes in every row.
template <int Lanes, class A, class B>
bool packs_line_up(const Logits& args, const void* a, const RowStrides& a_strides, const void* b,
                   const RowStrides& b_strides) {
  const auto index = [](const void* data, size_t size) {
    return reinterpret_cast<uintptr_t>(data) / size;
  };
  return index(a, sizeof(A)) % Lanes == index(b, sizeof(B)) % Lanes &&
         (args.inner == 1 || (a_strides.inner - b_strides.inner) % Lanes == 0) &&
         (args.rows <= args.inner || (a_strides.outer - b_strides.outer) % Lanes == 0);
}

// How a backward pass reads the logits and writes their gradient.
template <class T, class Args>
Access gradient_access(const Args& args) {
  if (args.strides.classes != 1 || args.grad_strides.classes != 1) return Access::Scalar;
  const bool alike = packs_line_up<kLanesOf<T>, T, T>(args, args.logits, args.strides,
                                                      args.grad_logits, args.grad_strides);
  return alike ? Access::Packed : Access::Misaligned;
}

// Calls `body` with `access` as a constant if it is one of `Built`, and otherwise with Scalar.
// Doubles always get that: their arithmetic takes longer than their loads.
template <class T, Access... Built, class Body>
void dispatch_access(Access access, Body body) {
  if constexpr (!std::is_same_v<T, double>) {
    if (((access == Built && (body(std::integral_constant<Access, Built>{}), true)) || ...)) return;
  }
  body(std::integral_constant<Access, Access::Scalar>{});
}

// Rounding errors grow with the number of terms in a running sum. A thread that takes single
// elements can have thousands, so it starts a new summary after this many.
inline constexpr int kScalarsInSummary = 256;

// The maximum that a summary is relative to, which is its own or that of the `row` that it extends.
template <class Summary>
PYUTILS_DEVICE auto max_in(const Summary& summary) {
  if constexpr (requires { summary.max; }) {
    return summary.max;
  } else {
    return summary.row.max;
  }
}

// Takes an empty `summary`, and merges into it those that summarize(span) gives the team's members,
// if the row `counts`. Returns whether that is the whole row's, which every member then has. If
// the row is in parts, the first launch leaves their summaries in the scratch space for the second.
template <Access A, class Summary, class Summarize>
PYUTILS_DEVICE bool summarize_row(const Logits& args, const LaunchPlan& plan, bool counts,
                                  Summary& summary, Summarize summarize) {
  using V = decltype(max_in(summary));
  static_assert(sizeof(Summary) <= kPartValues * sizeof(V));
  const Member member = plan.teams.member();
  const Span span = plan.span(args);
  const auto part = [&](int index) -> Summary& {
    return static_cast<Summary*>(args.scratch)[span.row * plan.parts + index];
  };

  if (counts && plan.merges) {
#pragma unroll 1
    for (int k = member.rank; k < plan.parts; k += member.team_size) summary.merge(part(k));
  } else if (counts && A != Access::Scalar) {
    summary = summarize(span);
  } else if (counts) {
    const int chunk_classes = member.team_size * kScalarsInSummary;
#pragma unroll 1
    for (int done = 0; done < span.count; done += chunk_classes) {
      const int left = span.count - done;
      Summary next =
          summarize(Span{span.row, span.first + done, left < chunk_classes ? left : chunk_classes});
      if (done > 0) next.merge(summary);
      summary = next;
    }
  }

  // With the maximum agreed on first, each thread rescales its sums once.
  const auto keep_larger = [](V& max, V other) { max = std::fmax(max, other); };
  summary.raise_max(reduce_team(plan.teams, max_in(summary), keep_larger));
  summary = reduce_team(plan.teams, summary, [](Summary& sum, Summary other) { sum.add(other); });
  if (gridDim.y == 1) return span.row < args.rows;
  if (counts && member.rank == 0) part(blockIdx.y) = summary;
  return false;
}

// The gradient of a row that does not count, whose logits may be NaN and are not read.
template <class T, Access A>
PYUTILS_DEVICE void write_zeros(Member member, int count, const ArrayView<T, A>& grad) {
  constexpr Access kAccess = A == Access::Scalar ? A : Access::Packed;
  walk_batches<kAccess, kLanesOf<T>, 1>(member, count, grad.data, kNone, [&](auto indices) {
    grad.write(indices, decltype(grad.read(indices)){});
  });
}

}  // namespace pyutils::cuda
