#include <tuple>

#include "ops/logits.h"
#include "ops/registration.h"

namespace pyutils {
namespace {

// A target with as many dimensions as the logits holds probabilities.
void read_target(LogitOperands& operands, const Tensor& logits, const Tensor& target,
                 const std::optional<Tensor>& class_weight, bool skip_masked,
                 CrossEntropyInput& args) {
  if (target.scalar_type() != ScalarType::Long && target.dim() == logits.dim()) {
    args.probability_dtype = operands.floating_dtype(target, "probabilities");
    require(target.sizes().equals(logits.sizes()) &&
                suits_as_probabilities(args.probability_dtype, args),
            "cross_entropy: probabilities must have the shape of the logits, and their dtype or "
            "that of their sums");
    operands.require_readable(target, "target");
    args.probabilities = target.const_data_ptr();
    args.probability_strides = row_strides(target);
  } else {
    args.target = operands.indices(target, args.rows);
  }
  args.class_weight = operands.array(class_weight, "weight", args.classes);
  args.skip_masked = skip_masked;
}

std::tuple<Tensor, Tensor, Tensor> cross_entropy(
    Tensor logits, Tensor target, std::optional<Tensor> class_weight,
    std::optional<Tensor> token_weight, std::optional<Tensor> normalizer, int64_t ignore_index,
    int64_t reduction, double smoothing, double z_loss, double softcap, bool skip_masked) {
  require(reduction >= 0 && reduction <= 2, "cross_entropy: unknown reduction ", reduction);
  CrossEntropyForward args{};
  LogitOperands operands("cross_entropy", logits, softcap, args);
  read_target(operands, logits, target, class_weight, skip_masked, args);
  args.token_weight = operands.array(token_weight, "token_weight", args.rows);
  args.normalizer = operands.array(normalizer, "normalizer", 1);
  set_options(args, ignore_index, reduction, smoothing, z_loss);

  const ScalarType dtype = operands.accumulator;
  const bool reduces = args.reduction != Reduction::None;
  const Tensor row_loss = allocate(logits, dtype, logits.sizes().slice(0, logits.dim() - 1));
  const Tensor loss = reduces ? allocate(logits, dtype, {}) : row_loss;
  const Tensor coefficients = allocate(logits, dtype, {4, args.rows});
  const Tensor denominator = allocate(logits, dtype, {});
  args.scratch = operands.scratch(args);
  args.row_loss = row_loss.mutable_data_ptr();
  args.loss = reduces ? loss.mutable_data_ptr() : nullptr;
  args.coefficients = coefficients.mutable_data_ptr();
  args.denominator = denominator.mutable_data_ptr();
  kernels_for(logits).cross_entropy_forward(args, logits.get_device_index());
  return {loss, coefficients, denominator};
}

void cross_entropy_backward_(Tensor grad_logits, std::optional<Tensor> logits, Tensor grad_loss,
                             Tensor target, std::optional<Tensor> class_weight, Tensor coefficients,
                             Tensor denominator, double softcap, bool skip_masked) {
  CrossEntropyBackward args{};
  auto operands = LogitOperands::with_gradient("cross_entropy", grad_logits, logits, softcap, args);
  read_target(operands, grad_logits, target, class_weight, skip_masked, args);
  args.coefficients = operands.array(coefficients, "coefficients", 4 * args.rows);
  args.denominator = operands.array(denominator, "denominator", 1);
  args.grad_loss_stride = grad_loss.dim() > 0;
  args.grad_loss = operands.array(grad_loss, "grad_loss", args.grad_loss_stride ? args.rows : 1);
  kernels_for(grad_logits).cross_entropy_backward(args, grad_logits.get_device_index());
}

}  // namespace

void register_cross_entropy(Library& library) {
  library.impl("cross_entropy", TORCH_BOX(&cross_entropy));
  library.impl("cross_entropy_backward_", TORCH_BOX(&cross_entropy_backward_));
}

}  // namespace pyutils
