// The values that one field has in every sample of a batch, read once and then written as one
// tensor. Only the usual cases are taken. Python converts the others, or names their fault.
#pragma once

#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "cpu/pad_strided.h"

namespace pyutils {

// These two mirror pyutils/collate/_layout.py.
enum class Join { Pad, PadAll, Stack, Concatenate, ConcatenateAll, Pack };

struct Layout {
  Join join;
  bool batch_first;
  bool pad_left;
  int64_t multiple_of;
  int64_t max_length;
  bool takes_scalars;
  int64_t dim;
  bool cut_left;
  std::optional<DLDataType> dtype;

  bool is_general() const { return join == Join::PadAll || join >= Join::ConcatenateAll; }
  bool is_end_to_end() const { return join >= Join::Concatenate; }
};

// Basic leaves out what needs a decision from Python: CUDA tensors, and gradients.
enum class Scope { Basic, Full };

class Column {
 public:
  // Call once, before read.
  static void init();
  static std::optional<Column> read(pybind11::handle samples, const Layout& layout, Scope scope);

  // The form that a Layout needs of a torch.dtype, if this class can write it.
  static std::optional<DLDataType> find_dtype(pybind11::handle dtype);

  Column(Column&&) = default;
  Column& operator=(Column&&) = default;

  pybind11::tuple shape() const;  // of the result
  pybind11::handle dtype() const;
  pybind11::object device() const;
  bool holds_scalars() const { return ndim_ == 0; }
  bool records_gradient() const { return records_gradient_; }
  std::vector<int64_t> lengths() const;

  pybind11::object allocate() const;

  // `fill` has the bytes of the padding value, or none for zero. Python code may have run since
  // the samples were read, so this throws if they are no longer where they were.
  void write(pybind11::handle out, std::string_view fill) const;

 private:
  using Fill = unsigned char[16];
  enum class Holder : uint8_t { Tensor, Array, Numbers, Cast };

  struct Sample {
    pybind11::object object;
    Holder holder = Holder::Numbers;
    const void* start = nullptr;  // of a tensor, before any cut
    int64_t span = 0;             // the bytes of a tensor's storage that it reaches
  };

  struct Sizes {
    int64_t values[cpu::kMaxPadDims + 1];
    int count;
  };

  explicit Column(const Layout& layout) : layout_(layout) {}

  bool read_numbers();
  bool read_buffers(Scope scope);
  bool read_buffer(size_t index);
  bool settle_dim();
  void cut(cpu::StridedSource& source) const;
  bool cast(size_t index, DLDataType from);
  bool take_shape(const cpu::StridedSource& source, bool first);
  bool settle_shape();

  bool on_cpu() const { return device_.device_type == kDLCPU; }
  int64_t element_size() const { return dtype_.bits / 8; }
  Sizes result_sizes() const;
  bool is_unchanged(size_t index) const;
  void write_lists(char* out, const Fill& fill, int64_t bytes) const;
  void write_buffers(char* out, const Fill& fill, int64_t bytes) const;

  Layout layout_;
  std::vector<Sample> samples_;
  std::vector<cpu::StridedSource> sources_;     // a scalar counts as one step
  std::vector<std::unique_ptr<char[]>> casts_;  // the samples that changed dtype
  DLDataType dtype_{};
  DLDevice device_{kDLCPU, 0};
  int ndim_ = 0;
  int dim_ = 0;                           // the layout's, counted from the front
  int64_t shape_[cpu::kMaxPadDims] = {};  // of a padded sample, or of all of them end to end
  bool records_gradient_ = false;
  bool flat_ = true;  // whether every sample is contiguous, with the same trailing shape
};

}  // namespace pyutils
