#include <algorithm>
#include <optional>
#include <tuple>

#include "ops/registration.h"
#include "ops/tensor.h"

namespace pyutils {
namespace {

DType logits_dtype(const Tensor& logits) {
  switch (logits.scalar_type()) {
    case ScalarType::Double:
      return DType::Float64;
    case ScalarType::Float:
      return DType::Float32;
    case ScalarType::BFloat16:
      return DType::BFloat16;
    case ScalarType::Half:
      return DType::Float16;
    default:
      throw std::invalid_argument(std::string("cross_entropy: logits cannot be ") +
                                  torch::headeronly::toString(logits.scalar_type()));
  }
}

RowStrides row_strides(const Tensor& tensor) {
  const Sizes strides = tensor.strides();
  return strides.size() == 2 ? RowStrides{0, strides[0], strides[1]}
                             : RowStrides{strides[0], strides[1], strides[2]};
}

// Checks the tensors of one call against its logits, and keeps contiguous copies alive.
class Operands {
 public:
  Operands(const Tensor& logits, const Tensor& target, const std::optional<Tensor>& class_weight,
           double softcap)
      : logits_(logits) {
    const Sizes sizes = logits.sizes();
    require(sizes.size() == 2 || sizes.size() == 3,
            "cross_entropy: the op takes 2-D or 3-D logits, got ", sizes.size(), "-D");
    require(sizes.back() > 0, "cross_entropy: the logits have no classes");
    require_storage(logits, "the logits");
    input.logits = logits.const_data_ptr();
    input.dtype = logits_dtype(logits);
    input.classes = sizes.back();
    input.rows = logits.numel() / input.classes;
    input.inner = std::max<int64_t>(sizes[sizes.size() - 2], 1);
    input.strides = row_strides(logits);
    input.softcap = softcap;
    accumulator = input.dtype == DType::Float64 ? ScalarType::Double : ScalarType::Float;
    input.target =
        static_cast<const int64_t*>(array(target, "target", input.rows, ScalarType::Long));
    input.class_weight = array(class_weight, "weight", input.classes, accumulator);
  }

  const void* array(const std::optional<Tensor>& tensor, const char* name, int64_t count,
                    ScalarType dtype) {
    if (!tensor) return nullptr;
    require(tensor->scalar_type() == dtype, "cross_entropy: ", name, " must be ", dtype, ", got ",
            tensor->scalar_type());
    require(tensor->numel() == count, "cross_entropy: ", name, " must have ", count,
            " elements, got ", tensor->numel());
    require(on_same_device(*tensor, logits_), "cross_entropy: ", name,
            " is not on the device of the logits");
    require_storage(*tensor, name);
    return kept_.emplace_back(as_contiguous(*tensor)).const_data_ptr();
  }

  CrossEntropyInput input{};
  ScalarType accumulator;

 private:
  const Tensor& logits_;
  std::vector<Tensor> kept_;
};

std::tuple<Tensor, Tensor, Tensor> cross_entropy(Tensor logits, Tensor target,
                                                 std::optional<Tensor> class_weight,
                                                 std::optional<Tensor> token_weight,
                                                 std::optional<Tensor> normalizer,
                                                 int64_t ignore_index, int64_t reduction,
                                                 double smoothing, double z_loss, double softcap) {
  require(reduction >= 0 && reduction <= 2, "cross_entropy: unknown reduction ", reduction);
  Operands operands(logits, target, class_weight, softcap);
  const ScalarType dtype = operands.accumulator;
  CrossEntropyForward args{};
  static_cast<CrossEntropyInput&>(args) = operands.input;
  args.token_weight = operands.array(token_weight, "token_weight", args.rows, dtype);
  args.normalizer = operands.array(normalizer, "normalizer", 1, dtype);
  args.ignore_index = ignore_index;
  args.reduction = static_cast<Reduction>(reduction);
  args.smoothing = smoothing;
  args.smoothing_per_class = smoothing / static_cast<double>(args.classes);
  args.z_loss = z_loss;

  const bool reduces = args.reduction != Reduction::None;
  const Tensor row_loss = allocate(logits, dtype, logits.sizes().slice(0, logits.dim() - 1));
  const Tensor loss = reduces ? allocate(logits, dtype, {}) : row_loss;
  const Tensor coefficients = allocate(logits, dtype, {4, args.rows});
  const Tensor denominator = allocate(logits, dtype, {});
  std::optional<Tensor> scratch;
  if (const int64_t size = logits.is_cuda() ? scratch_size(args.rows, args.classes) : 0) {
    args.scratch = scratch.emplace(allocate(logits, dtype, {size})).mutable_data_ptr();
  }
  args.row_loss = row_loss.mutable_data_ptr();
  args.loss = reduces ? loss.mutable_data_ptr() : nullptr;
  args.coefficients = coefficients.mutable_data_ptr();
  args.denominator = denominator.mutable_data_ptr();
  kernels_for(logits).cross_entropy_forward(args, logits.get_device_index());
  return {loss, coefficients, denominator};
}

// With no logits given, `grad_logits` holds them on entry.
void cross_entropy_backward_(Tensor grad_logits, std::optional<Tensor> logits, Tensor grad_loss,
                             Tensor target, std::optional<Tensor> class_weight, Tensor coefficients,
                             Tensor denominator, double softcap) {
  require_storage(grad_logits, "grad_logits");
  // Asking for a mutable pointer can move copy-on-write data, so it comes before the others.
  void* grad_data = grad_logits.mutable_data_ptr();
  const Tensor& source = logits ? *logits : grad_logits;
  require(grad_logits.sizes().equals(source.sizes()) && on_same_device(grad_logits, source) &&
              grad_logits.scalar_type() == source.scalar_type(),
          "cross_entropy: grad_logits must have the shape, dtype and device of the logits");
  Operands operands(source, target, class_weight, softcap);
  const ScalarType dtype = operands.accumulator;
  CrossEntropyBackward args{};
  static_cast<CrossEntropyInput&>(args) = operands.input;
  args.coefficients = operands.array(coefficients, "coefficients", 4 * args.rows, dtype);
  args.denominator = operands.array(denominator, "denominator", 1, dtype);
  args.grad_loss_stride = grad_loss.dim() > 0;
  args.grad_loss =
      operands.array(grad_loss, "grad_loss", args.grad_loss_stride ? args.rows : 1, dtype);
  args.grad_logits = grad_data;
  args.grad_strides = row_strides(grad_logits);
  kernels_for(source).cross_entropy_backward(args, source.get_device_index());
}

}  // namespace

void register_cross_entropy(Library& library) {
  library.impl("cross_entropy", TORCH_BOX(&cross_entropy));
  library.impl("cross_entropy_backward_", TORCH_BOX(&cross_entropy_backward_));
}

}  // namespace pyutils
