// What the ops over rows of logits share: reading and checking their tensors.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "ops/loss_arguments.h"
#include "ops/tensor.h"

namespace pyutils {

inline RowStrides row_strides(const Tensor& tensor) {
  return row_strides(tensor.strides().data(), tensor.dim());
}

// Checks the tensors of one call against its logits, and keeps temporary ones alive.
class LogitOperands {
 public:
  // Describes `logits` in `args`. `op` starts each error message.
  LogitOperands(const char* op, const Tensor& logits, double softcap, Logits& args)
      : op_(op), logits_(logits) {
    const Sizes sizes = logits.sizes();
    require(sizes.size() == 2 || sizes.size() == 3, op, ": the op takes 2-D or 3-D logits, got ",
            sizes.size(), "-D");
    require(sizes.back() > 0, op, ": the logits have no classes");
    require_storage(logits, "the logits");
    args = describe_logits(logits.const_data_ptr(), floating_dtype(logits, "logits"), sizes.data(),
                           logits.strides().data(), sizes.size(), softcap);
    accumulator = args.dtype == DType::Float64 ? ScalarType::Double : ScalarType::Float;
  }

  // For a backward pass. With no logits given, `grad_logits` holds them on entry.
  template <class Args>
  static LogitOperands with_gradient(const char* op, const Tensor& grad_logits,
                                     const std::optional<Tensor>& logits, double softcap,
                                     Args& args) {
    require_storage(grad_logits, "grad_logits");
    // Asking for a mutable pointer can move copy-on-write data, so it comes before the others.
    args.grad_logits = grad_logits.mutable_data_ptr();
    const Tensor& source = logits ? *logits : grad_logits;
    require(grad_logits.sizes().equals(source.sizes()) && on_same_device(grad_logits, source) &&
                grad_logits.scalar_type() == source.scalar_type(),
            op, ": grad_logits must have the shape, dtype and device of the logits");
    LogitOperands operands(op, source, softcap, args);
    args.grad_strides = row_strides(grad_logits);
    return operands;
  }

  DType floating_dtype(const Tensor& tensor, const char* name) const {
    switch (tensor.scalar_type()) {
      case ScalarType::Double:
        return DType::Float64;
      case ScalarType::Float:
        return DType::Float32;
      case ScalarType::BFloat16:
        return DType::BFloat16;
      default:
        require(tensor.scalar_type() == ScalarType::Half, op_, ": ", name, " cannot be ",
                tensor.scalar_type());
        return DType::Float16;
    }
  }

  void require_readable(const Tensor& tensor, const char* name) const {
    require(on_same_device(tensor, logits_), op_, ": ", name,
            " is not on the device of the logits");
    require_storage(tensor, name);
  }

  // The data of a contiguous "acc" array, or null for no tensor.
  const void* array(const std::optional<Tensor>& tensor, const char* name, int64_t count) {
    return tensor ? contiguous_data(*tensor, name, count, accumulator) : nullptr;
  }

  const int64_t* indices(const Tensor& tensor, int64_t count) {
    return static_cast<const int64_t*>(contiguous_data(tensor, "target", count, ScalarType::Long));
  }

  // What Logits::scratch needs.
  void* scratch(const Logits& args) {
    const int64_t size = logits_.is_cuda() ? scratch_size(args.rows, args.classes) : 0;
    return size ? kept_.emplace_back(allocate(logits_, accumulator, {size})).mutable_data_ptr()
                : nullptr;
  }

  ScalarType accumulator;

 private:
  const void* contiguous_data(const Tensor& tensor, const char* name, int64_t count,
                              ScalarType dtype) {
    require(tensor.scalar_type() == dtype, op_, ": ", name, " must be ", dtype, ", got ",
            tensor.scalar_type());
    require(tensor.numel() == count, op_, ": ", name, " must have ", count, " elements, got ",
            tensor.numel());
    require_readable(tensor, name);
    return kept_.emplace_back(as_contiguous(tensor)).const_data_ptr();
  }

  const char* op_;
  const Tensor& logits_;
  std::vector<Tensor> kept_;
};

}  // namespace pyutils
