// A team takes a whole row. Its threads take eight neighbouring classes at a time, from each tensor
// by whatever loads suit it. Dtypes are tested at run time, which costs little beside this much
// arithmetic, and spares a kernel for each pair of them.
#include "cuda/kernels.h"
#include "cuda/quick_math.cuh"
#include "cuda/rows.cuh"

namespace pyutils::cuda {
namespace {

// Floats get the hardware's approximations, with series where those would cancel.
struct Math {
  static PYUTILS_DEVICE double exp(double x) { return std::exp(x); }
  static PYUTILS_DEVICE float exp(float x) { return quick_exp2(x * static_cast<float>(kLog2E)); }

  static PYUTILS_DEVICE ExpAndExpm1<double> exp_and_expm1(double x) {
    return {std::exp(x), std::expm1(x)};
  }
  static PYUTILS_DEVICE ExpAndExpm1<float> exp_and_expm1(float x) {
    const float power = exp(x);
    const float tail = 1 / 24.f + x * (1 / 120.f + x * (1 / 720.f));
    const float series = x + x * (x * (1 / 2.f + x * (1 / 6.f + x * tail)));
    return {power, x > -0.35f ? series : power - 1};
  }

  static PYUTILS_DEVICE double log(double x, double excess) {
    return x < 0.5 ? std::log(x) : std::log1p(excess);
  }
  // log(x) = 2 atanh(s), where s = (x - 1) / (x + 1).
  static PYUTILS_DEVICE float log(float x, float excess) {
    const float s = excess * quick_reciprocal(x + 1), square = s * s;
    const float series = s * (2 + square * (2 / 3.f + square * (2 / 5.f + square * (2 / 7.f))));
    return square < 0.03f ? series : quick_log2(x) * static_cast<float>(1 / kLog2E);
  }
};

// The classes that a thread takes at a time. Doubles take longer to compute on than to load.
template <class V>
constexpr int kWindow = sizeof(V) == 4 ? 8 : 1;

// Some neighbouring classes. At the ends of a row, only the lanes [begin, end) have one.
struct Window {
  int64_t first;
  int begin;
  int end;

  PYUTILS_DEVICE bool has(int lane) const { return lane >= begin && lane < end; }
};

// One row of a tensor, whose elements are computed on as V.
template <class V>
class Row {
  static constexpr int kLanes = kWindow<V>;

 public:
  PYUTILS_DEVICE Row(const Logits& args, const void* data, const RowStrides& strides, int64_t row)
      : dtype_(args.dtype),
        size_(dtype_ == DType::Float64 ? 8 : (dtype_ == DType::Float32 ? 4 : 2)),
        data_(const_cast<char*>(static_cast<const char*>(data)) +
              args.row_offset(row, strides) * size_),
        stride_(strides.classes) {}

  // Calls visit(window) so that the team covers the row once, with windows that are aligned in it.
  template <class Visit>
  PYUTILS_DEVICE void walk(Member member, int64_t classes, Visit visit) const {
    const int lead =
        stride_ == 1 ? reinterpret_cast<uintptr_t>(data_) % kPackBytes / size_ % kLanes : 0;
#pragma unroll 1
    for (int64_t first = member.rank * kLanes - lead; first < classes;
         first += member.team_size * kLanes) {
      const int64_t left = classes - first;
      visit(Window{first, first < 0 ? lead : 0, left < kLanes ? static_cast<int>(left) : kLanes});
    }
  }

  // Reading is in two steps, so that the loads of both tensors are in flight together.
  struct Words {
    uint4 low, high;
  };

  PYUTILS_DEVICE Words fetch(Window at) const {
    Words words{};
    if (is_packed(at)) {
      const uint4* from = reinterpret_cast<const uint4*>(data_ + at.first * size_);
      words.low = from[0];
      if (size_ == 4) words.high = from[1];
    }
    return words;
  }

  // After any softcap, which leaves -inf as it is. Lanes with no class get -inf too.
  PYUTILS_DEVICE void read(Window at, Words words, const Softcap<V>& softcap,
                           V (&values)[kLanes]) const {
    with_storage_type(dtype_, [&]<class T>(T) {
      if constexpr (sizeof(T) < 8 && kLanes > 1) {
        constexpr int kInPack = kLanesOf<T>;
        if (is_packed(at)) {
#pragma unroll
          for (int k = 0; k < kLanes; ++k) {
            const Pack<T, kInPack> pack{k < kInPack ? words.low : words.high};
            values[k] = pack.template at<V>(k % kInPack);
          }
          return;
        }
      }
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        values[k] = at.has(k) ? widen<V>(*element<T>(at.first + k)) : -kInfinity<V>;
      }
    });
    if (!softcap.is_on()) return;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      values[k] = values[k] == -kInfinity<V> ? values[k] : softcap(values[k]);
    }
  }

  PYUTILS_DEVICE void write(Window at, const V (&values)[kLanes]) const {
    with_storage_type(dtype_, [&]<class T>(T) {
      if constexpr (std::is_same_v<Accumulator<T>, V>) {
        constexpr int kInPack = kLanes > 1 ? kLanesOf<T> : 1;
        if (is_packed(at)) {
          Indices<kLanes / kInPack, kInPack> indices;
#pragma unroll
          for (int k = 0; k < indices.kPacks; ++k) indices.starts[k] = k * kInPack;
          ArrayView<T, Access::Packed>{element<T>(at.first)}.write(indices, values);
          return;
        }
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          if (at.has(k)) *element<T>(at.first + k) = narrow<T>(values[k]);
        }
      }
    });
  }

 private:
  template <class T>
  PYUTILS_DEVICE T* element(int64_t index) const {
    return reinterpret_cast<T*>(data_) + index * stride_;
  }

  PYUTILS_DEVICE bool is_packed(Window at) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(data_) + at.first * size_;
    const bool is_whole = kLanes > 1 && at.end - at.begin == kLanes;
    return is_whole && stride_ == 1 && size_ < 8 && address % kPackBytes == 0;
  }

  DType dtype_;
  int size_;
  char* data_;
  int64_t stride_;
};

// What the host works out for a launch.
template <class V>
struct Constants {
  Teams teams;
  DistillationOptions<V> options;
  Softcap<V> softcap;
  Softcap<V> teacher_softcap;
};

// A window of the student's logits and of the teacher's, after any softcap.
template <class V>
struct LogitPairs {
  PYUTILS_DEVICE LogitPairs(const Row<V>& of_student, const Row<V>& of_teacher, Window at,
                            const Constants<V>& constants) {
    const auto student_words = of_student.fetch(at), teacher_words = of_teacher.fetch(at);
    of_student.read(at, student_words, constants.softcap, student);
    of_teacher.read(at, teacher_words, constants.teacher_softcap, teacher);
  }

  V student[kWindow<V>];
  V teacher[kWindow<V>];
};

// NaNs are passed over by the maximum. They reach the result through the total.
template <class V>
PYUTILS_DEVICE void add_logits(Softmax<V>& softmax, const V (&logits)[kWindow<V>],
                               V inverse_temperature) {
  V max = softmax.max, total = 0;
#pragma unroll
  for (const V logit : logits) max = std::fmax(max, logit);
#pragma unroll
  for (const V logit : logits) total += Math::exp((logit - max) * inverse_temperature);
  softmax.template raise_max<Math>(max, inverse_temperature);
  softmax.total += total;
}

template <class V>
struct Both {
  V student;
  V teacher;
};

template <Divergence D, class V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<V, 80>)
    distillation_forward_kernel(const DistillationForward __grid_constant__ args,
                                const Constants<V> __grid_constant__ constants) {
  const Teams& teams = constants.teams;
  const DistillationOptions<V>& options = constants.options;
  const int64_t index = teams.index();
  // Threads with no row to read stay on, since the merges need the whole block.
  const bool counts =
      index < args.rows && (!args.weight || static_cast<const V*>(args.weight)[index] != 0);
  const int64_t classes = counts ? args.classes : -kWindow<V>;
  const Row<V> student(args, args.logits, args.strides, counts ? index : 0);
  const Row<V> teacher(args.teacher, args.teacher.logits, args.teacher.strides, counts ? index : 0);

  // The first pass finds each side's normaliser.
  Softmax<V> p{kLowest<V>, 0}, t = p;
  student.walk(teams.member(), classes, [&](Window at) {
    const LogitPairs<V> logits(student, teacher, at, constants);
    add_logits(p, logits.student, options.inverse_temperature);
    add_logits(t, logits.teacher, options.teacher_inverse_temperature);
  });
  const auto max = reduce_team(teams, Both<V>{p.max, t.max}, [](Both<V>& own, Both<V> other) {
    own = {std::fmax(own.student, other.student), std::fmax(own.teacher, other.teacher)};
  });
  p.template raise_max<Math>(max.student, options.inverse_temperature);
  t.template raise_max<Math>(max.teacher, options.teacher_inverse_temperature);
  const auto total = reduce_team(teams, Both<V>{p.total, t.total}, [](Both<V>& own, Both<V> other) {
    own = {own.student + other.student, own.teacher + other.teacher};
  });
  DistilledRow<V> row = start_row<Math, V>({p.max, total.student}, {t.max, total.teacher});

  // The second compares the two distributions.
  DivergenceSums<V> sums{};
  student.walk(teams.member(), classes, [&](Window at) {
    const LogitPairs<V> logits(student, teacher, at, constants);
    DivergenceSums<V> part{};
#pragma unroll
    for (int k = 0; k < kWindow<V>; ++k) {
      add_class<D>(part, options,
                   compare<D, Math>(options, row, logits.student[k], logits.teacher[k]));
    }
    sums.add(part);
  });
  sums = reduce_team(teams, sums,
                     [](DivergenceSums<V>& own, DivergenceSums<V> other) { own.add(other); });

  if (index >= args.rows || teams.member().rank != 0) return;
  const V loss = finish_row<D>(options, sums, row);
  static_cast<V*>(args.losses)[index] = counts ? loss : 0;
  static_cast<DistilledRow<V>*>(args.saved)[index] = counts ? row : DistilledRow<V>{};
}

// A thread writes only the classes that it has read, so this is safe in place.
template <Divergence D, class V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<V, 80>)
    distillation_backward_kernel(const DistillationBackward __grid_constant__ args,
                                 const Constants<V> __grid_constant__ constants) {
  const DistillationOptions<V>& options = constants.options;
  const int64_t index = constants.teams.index();
  if (index >= args.rows) return;
  const Row<V> student(args, args.logits, args.strides, index);
  const Row<V> teacher(args.teacher, args.teacher.logits, args.teacher.strides, index);
  const Row<V> grad(args, args.grad_logits, args.grad_strides, index);
  const DistilledRow<V> row = static_cast<const DistilledRow<V>*>(args.saved)[index];
  const V scale = gradient_scale<D>(options, row, static_cast<const V*>(args.grad_losses)[index]);

  if (scale == 0) {
    const V zeros[kWindow<V>] = {};
    grad.walk(constants.teams.member(), args.classes, [&](Window at) { grad.write(at, zeros); });
    return;
  }
  grad.walk(constants.teams.member(), args.classes, [&](Window at) {
    const LogitPairs<V> logits(student, teacher, at, constants);
    V values[kWindow<V>];
#pragma unroll
    for (int k = 0; k < kWindow<V>; ++k) {
      const auto pair = compare<D, Math>(options, row, logits.student[k], logits.teacher[k]);
      values[k] = class_gradient<D>(row, pair) * scale;
    }
    if (constants.softcap.is_on()) {
#pragma unroll
      for (int k = 0; k < kWindow<V>; ++k) {
        const V logit = logits.student[k];
        values[k] *= logit == -kInfinity<V> ? V(0) : constants.softcap.slope(logit);
      }
    }
    grad.write(at, values);
  });
}

// `kernel_for` gives the kernel for a divergence and a number type.
template <class Args, class KernelFor>
void launch_rows(const Args& args, cudaStream_t stream, KernelFor kernel_for) {
  if (args.rows == 0) return;
  // Planned as for 16-bit logits, whose packs are as long as a window.
  Logits shape = args;
  shape.dtype = DType::BFloat16;
  const Teams teams = plan_teams(shape, args.strides, 1);
  dispatch_divergence(args.beta, [&](auto divergence) {
    dispatch_bool(args.dtype == DType::Float64, [&](auto is_double) {
      using V = std::conditional_t<decltype(is_double)::value, double, float>;
      const Constants<V> constants{teams, DistillationOptions<V>(args), Softcap<V>(args.softcap),
                                   Softcap<V>(args.teacher.softcap)};
      launch(kernel_for(divergence, V{}), dim3(ceil_div(args.rows, teams.per_block())),
             kBlockThreads, stream, args, constants);
    });
  });
}

}  // namespace

void distillation_forward(const DistillationForward& args, cudaStream_t stream) {
  launch_rows(args, stream, [](auto divergence, auto number) {
    return distillation_forward_kernel<decltype(divergence)::value, decltype(number)>;
  });
}

void distillation_backward(const DistillationBackward& args, cudaStream_t stream) {
  launch_rows(args, stream, [](auto divergence, auto number) {
    return distillation_backward_kernel<decltype(divergence)::value, decltype(number)>;
  });
}

}  // namespace pyutils::cuda
