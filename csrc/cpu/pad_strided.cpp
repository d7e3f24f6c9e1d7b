#include "cpu/pad_strided.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu/pad_fill.h"
#include "cpu/runtime.h"

namespace pyutils::cpu {
namespace {

struct Axis {
  int64_t size, from, to;  // `from` and `to` are the strides of the source and the output
};

template <class Bytes>
void copy_plane(char* out, const char* in, Axis rows, Axis columns, Bytes run) {
  // For a transpose, narrow tiles keep the source's cache lines until they are used up.
  const bool transposes = rows.size > 1 && std::abs(rows.from) < std::abs(columns.from);
  const int64_t tile = transposes ? 32 : columns.size;
  for (int64_t begin = 0; begin < columns.size; begin += tile) {
    const int64_t end = std::min(begin + tile, columns.size);
    for (int64_t i = 0; i < rows.size; ++i) {
#pragma GCC unroll 8
      for (int64_t j = begin; j < end; ++j) {
        std::memcpy(out + i * rows.to + j * columns.to, in + i * rows.from + j * columns.from, run);
      }
    }
  }
}

// Copies `run` adjacent bytes for each index of the axes.
void copy_runs(char* out, const char* in, const Axis* axes, int count, int64_t run) {
  if (count == 0) {
    std::memcpy(out, in, run);
  } else if (count <= 2) {
    const Axis rows = count == 2 ? axes[0] : Axis{1, 0, 0};
    dispatch_bytes(run, [&](auto bytes) { copy_plane(out, in, rows, axes[count - 1], bytes); });
  } else {
    for (int64_t i = 0; i < axes->size; ++i) {
      copy_runs(out + i * axes->to, in + i * axes->from, axes + 1, count - 1, run);
    }
  }
}

class Writer {
 public:
  explicit Writer(const StridedPadArgs& args) : args_(args), fill_(args.fill) {
    step_bytes_ = args.element_size;
    for (int d = args.ndim - 1; d > 0; --d) {
      strides_[d] = step_bytes_;
      step_bytes_ *= args.shape[d];
    }
    strides_[0] = step_bytes_ * (steps_first() ? args.source_count : 1);
  }

  int64_t step_bytes() const { return step_bytes_; }

  // [begin, end) counts steps through one padded source after another.
  void write_in_turn(int64_t begin, int64_t end) const {
    const bool padded = args_.arrangement != Arrangement::EndToEnd;
    int64_t before = 0;
    for (int64_t i = 0; i < args_.source_count && before < end; ++i) {
      const int64_t length = padded ? args_.shape[0] : args_.sources[i].shape[0];
      const int64_t from = std::max<int64_t>(begin - before, 0);
      const int64_t to = std::min(end - before, length);
      if (from < to) write(args_.out + before * step_bytes_, args_.sources[i], length, from, to);
      before += length;
    }
    if (before < end) fill_steps(args_.out, std::max(before, begin), end);
  }

  // [begin, end) are steps of every source. Tiles keep the output in cache between sources.
  void write_interleaved(int64_t begin, int64_t end) const {
    const int64_t tile = std::max<int64_t>(64, (32 << 10) / strides_[0]);
    for (int64_t from = begin; from < end; from += tile) {
      for (int64_t i = 0; i < args_.source_count; ++i) {
        write(args_.out + i * step_bytes_, args_.sources[i], args_.shape[0], from,
              std::min(from + tile, end));
      }
    }
  }

 private:
  bool steps_first() const { return args_.arrangement == Arrangement::StepsFirst; }

  // Writes the steps [from, to) of a source that is padded to `length`.
  void write(char* out, const StridedSource& source, int64_t length, int64_t from,
             int64_t to) const {
    const bool empty = std::count(source.shape, source.shape + args_.ndim, 0) > 0;
    const int64_t start = args_.left_dim == 0 ? length - source.shape[0] : 0;
    const auto [first, last] = RealSteps(from, to, start, empty ? 0 : source.shape[0]);
    fill_steps(out, from, first);
    if (first < last) copy_steps(out + first * strides_[0], source, first - start, last - first);
    fill_steps(out, last, to);
  }

  void fill_steps(char* out, int64_t from, int64_t to) const {
    if (from == to) return;
    if (!steps_first()) return fill_(out + from * step_bytes_, (to - from) * step_bytes_);
    dispatch_bytes(step_bytes_, [&](auto bytes) {
      fill_.every(out + from * strides_[0], to - from, strides_[0], bytes);
    });
  }

  void copy_steps(char* out, const StridedSource& source, int64_t first, int64_t steps) const {
    Axis axes[kMaxPadDims];
    int count = 0;
    int last_ragged = 0;
    for (int d = 0; d < args_.ndim; ++d) {
      if (source.shape[d] != args_.shape[d]) last_ragged = d;
      const Axis axis{d == 0 ? steps : source.shape[d], source.strides[d], strides_[d]};
      if (axis.size > 1) axes[count++] = axis;
    }
    int64_t run = args_.element_size;
    while (count > 0 && axes[count - 1].from == run && axes[count - 1].to == run) {
      run *= axes[--count].size;
    }
    const int64_t lead = args_.left_dim > 0 ? leading_bytes(source, args_.left_dim) : 0;
    copy_runs(out + lead, source.data + first * source.strides[0], axes, count, run);
    for (int64_t t = 0; last_ragged > 0 && t < steps; ++t) {
      fill_margins(out + t * strides_[0], source, 1, last_ragged);
    }
  }

  int64_t leading_bytes(const StridedSource& source, int d) const {
    return d == args_.left_dim ? (args_.shape[d] - source.shape[d]) * strides_[d] : 0;
  }

  // Fills what the source leaves uncovered in the dimensions from `d` to `last`.
  void fill_margins(char* out, const StridedSource& source, int d, int last) const {
    const int64_t lead = leading_bytes(source, d);
    const int64_t covered = lead + source.shape[d] * strides_[d];
    fill_(out, lead);
    const bool goes_deeper = d < std::min(last, kMaxPadDims - 1);  // a bound that GCC can see
    for (int64_t i = 0; goes_deeper && i < source.shape[d]; ++i) {
      fill_margins(out + lead + i * strides_[d], source, d + 1, last);
    }
    fill_(out + covered, args_.shape[d] * strides_[d] - covered);
  }

  const StridedPadArgs& args_;
  Filler fill_;
  int64_t step_bytes_;
  int64_t strides_[kMaxPadDims];
};

}  // namespace

void pad_strided(const StridedPadArgs& args) {
  if (std::count(args.shape, args.shape + args.ndim, 0) > 0) return;
  const Writer writer(args);
  const int64_t steps =
      args.shape[0] * (args.arrangement == Arrangement::EndToEnd ? 1 : args.source_count);
  prefer_huge_pages(args.out, steps * writer.step_bytes());
  const int64_t grain = kPadBytesPerThread / writer.step_bytes() + 1;
  if (args.arrangement == Arrangement::StepsFirst) {
    parallel_for(args.shape[0], grain / args.source_count + 1,
                 [&](int64_t begin, int64_t end) { writer.write_interleaved(begin, end); });
  } else {
    parallel_for(steps, grain,
                 [&](int64_t begin, int64_t end) { writer.write_in_turn(begin, end); });
  }
}

}  // namespace pyutils::cpu
