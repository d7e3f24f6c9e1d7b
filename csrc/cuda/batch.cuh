// The main loop of the loss and EMA kernels. A thread takes a batch of elements at a time, which
// keeps several loads in flight and spreads the cost of testing options and rescaling sums. Batches
// are always whole and indices have 32 bits, so the loop has no predicates.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/walk.cuh"

namespace pyutils::cuda {

inline constexpr int kNone = -1;

enum class Access {
  Packed,      // all the arrays are contiguous, and their packs line up
  Misaligned,  // the same, but the input is aligned unlike the output
  Scalar,      // any strides, an element at a time
};

// The indices of a batch: those of `Packs` packs, with `Lanes` neighbouring elements in each.
template <int Packs, int Lanes>
struct Indices {
  static constexpr int kPacks = Packs;
  static constexpr int kLanes = Lanes;
  static constexpr int kCount = Packs * Lanes;
  int starts[Packs];

  template <class T>
  PYUTILS_DEVICE T pick(const T* array, int k) const {
    return (array + starts[k / Lanes])[k % Lanes];
  }

  // walk_batches() keeps the target out of packs, so their code need not look for it.
  PYUTILS_DEVICE bool is_target(int k, int target) const {
    return Lanes == 1 && starts[k] == target;
  }

  template <int Count>
  PYUTILS_DEVICE Indices<Count, Lanes> slice(int first) const {
    Indices<Count, Lanes> result;
#pragma unroll
    for (int k = 0; k < Count; ++k) result.starts[k] = starts[first + k];
    return result;
  }
};

// What was loaded from some Indices. It stays packed until it is used, which saves registers.
template <class T, int Packs, int Lanes>
struct Batch {
  using V = Accumulator<T>;
  Pack<T, Lanes> packs[Packs];

  PYUTILS_DEVICE V operator[](int k) const { return packs[k / Lanes].template at<V>(k % Lanes); }

  PYUTILS_DEVICE V max() const { return max_of<V, Packs>(packs); }

  template <int Count>
  PYUTILS_DEVICE Batch<T, Count, Lanes> slice(int first) const {
    Batch<T, Count, Lanes> result;
#pragma unroll
    for (int k = 0; k < Count; ++k) result.packs[k] = packs[first + k];
    return result;
  }
};

// Calls use(indices, batches...) on up to eight elements at a time. A whole batch, unpacked, would
// not fit in the registers.
template <int Packs, int Lanes, class Use, class... Batches>
PYUTILS_DEVICE void in_slices(Use use, const Indices<Packs, Lanes>& indices,
                              const Batches&... batches) {
  constexpr int kStep = Packs < 8 / Lanes ? Packs : 8 / Lanes;
#pragma unroll
  for (int first = 0; first < Packs; first += kStep) {
    use(indices.template slice<kStep>(first), batches.template slice<kStep>(first)...);
  }
}

// Evenly spaced elements, such as some classes of a row.
template <class T, Access A>
struct ArrayView {
  T* data;
  int64_t stride = 1;

  PYUTILS_DEVICE T* at(int i) const { return data + (A == Access::Scalar ? i * stride : i); }

  template <int Packs, int Lanes>
  PYUTILS_DEVICE auto read(const Indices<Packs, Lanes>& indices) const {
    Batch<std::remove_const_t<T>, Packs, Lanes> batch;
#pragma unroll
    for (int k = 0; k < Packs; ++k) {
      if constexpr (A == Access::Misaligned && Lanes > 1) {
        batch.packs[k] = load_unaligned<Lanes>(at(indices.starts[k]));
      } else {
        batch.packs[k] = load<Lanes>(at(indices.starts[k]));
      }
    }
    return batch;
  }

  template <int Packs, int Lanes>
  PYUTILS_DEVICE void write(const Indices<Packs, Lanes>& indices,
                            const Batch<T, Packs, Lanes>& batch) const {
#pragma unroll
    for (int k = 0; k < Packs; ++k) store(at(indices.starts[k]), batch.packs[k]);
  }

  template <int Packs, int Lanes, class V>
  PYUTILS_DEVICE void write(const Indices<Packs, Lanes>& indices,
                            const V (&values)[Packs * Lanes]) const {
#pragma unroll
    for (int k = 0; k < Packs; ++k) {
      V lanes[Lanes];
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) lanes[lane] = values[k * Lanes + lane];
      store(at(indices.starts[k]), lanes);
    }
  }
};

// Visits the packs at next, next + step and so on below `end`, in whole batches and then in smaller
// ones. The pack at `end` stands in for the one at `gap`.
template <int Packs, int Lanes, class Visit>
PYUTILS_DEVICE void visit_packs(int next, int step, int end, int gap, Visit visit) {
#pragma unroll 1
  for (; next < end - (Packs - 1) * step; next += Packs * step) {
    Indices<Packs, Lanes> indices;
#pragma unroll
    for (int k = 0; k < Packs; ++k) {
      const int start = next + k * step;
      indices.starts[k] = Lanes > 1 && start == gap ? end : start;
    }
    visit(indices);
  }
  if constexpr (Packs > 1) visit_packs<(Packs + 3) / 4, Lanes>(next, step, end, gap, visit);
}

inline constexpr int kPacksInBatch = 4;
template <class T>
inline constexpr int kScalarsInBatch = sizeof(T) < 8 ? 8 : 4;

// Calls visit(indices) so that the team covers [0, count) once, up to `Packs` packs at a time.
// Packs start where those of `aligned` do. Elements come singly in the head, in the tail, and in
// the pack that holds `target`, unless that is kNone.
template <Access A, int Lanes, int Packs = kPacksInBatch, class T, class Visit>
PYUTILS_DEVICE void walk_batches(Member member, int count, const T* aligned, int target,
                                 Visit visit) {
  if constexpr (A == Access::Scalar) {
    visit_packs<kScalarsInBatch<T>, 1>(member.rank, member.team_size, count, kNone, visit);
  } else {
    // A misaligned load is two loads, which reach up to a pack before and after its own elements.
    constexpr int kMargin = A == Access::Misaligned ? Lanes : 0;
    const int first_pack = head_length<Lanes>(aligned) + kMargin;
    const int head = first_pack < count ? first_pack : count;
    const int room = count - head - kMargin;
    const int tail = head + (room > 0 ? room / Lanes * Lanes : 0);
    const bool breaks_pack = target >= head && target < tail;
    const int gap = breaks_pack ? target - (target - head) % Lanes : kNone;
    const int unpacked = breaks_pack ? Lanes : 0;

    const int edges = head + (count - tail);
#pragma unroll 1
    for (int k = member.rank; k < edges + unpacked; k += member.team_size) {
      visit(Indices<1, 1>{k < head ? k : k < edges ? tail + (k - head) : gap + (k - edges)});
    }
    visit_packs<A == Access::Misaligned ? Packs / 2 : Packs, Lanes>(
        head + member.rank * Lanes, member.team_size * Lanes, tail - unpacked, gap, visit);
  }
}

// Adds up the summaries of(First) to of(First + Count - 1), which have one maximum. Adding in pairs
// costs no more than adding in a row, and rounds less.
template <int Count, int First = 0, class Summarize>
PYUTILS_DEVICE auto add_in_pairs(const Summarize& of) {
  if constexpr (Count == 1) {
    return of(First);
  } else {
    auto sum = add_in_pairs<Count / 2, First>(of);
    sum.add(add_in_pairs<Count - Count / 2, First + Count / 2>(of));
    return sum;
  }
}

}  // namespace pyutils::cuda
