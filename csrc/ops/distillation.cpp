#include <tuple>

#include "ops/logits.h"
#include "ops/registration.h"

namespace pyutils {
namespace {

void read_teacher(const LogitOperands& operands, const Tensor& logits, const Tensor& teacher,
                  double beta, double temperature, double teacher_temperature,
                  double teacher_softcap, DistillationInput& args) {
  require(teacher.sizes().equals(logits.sizes()),
          "distillation: teacher must have the shape of the logits");
  require(beta >= 0 && beta <= 1, "distillation: beta must be in [0, 1], got ", beta);
  require(temperature > 0 && teacher_temperature > 0,
          "distillation: the temperatures must be positive");
  operands.require_readable(teacher, "teacher");
  args.teacher = describe_logits(
      teacher.const_data_ptr(), operands.floating_dtype(teacher, "teacher"), teacher.sizes().data(),
      teacher.strides().data(), teacher.dim(), teacher_softcap);
  args.beta = beta;
  args.inverse_temperature = 1 / temperature;
  args.teacher_inverse_temperature = 1 / teacher_temperature;
}

std::tuple<Tensor, Tensor> distillation(Tensor logits, Tensor teacher, std::optional<Tensor> weight,
                                        double beta, double temperature, double teacher_temperature,
                                        double softcap, double teacher_softcap) {
  DistillationForward args{};
  LogitOperands operands("distillation", logits, softcap, args);
  read_teacher(operands, logits, teacher, beta, temperature, teacher_temperature, teacher_softcap,
               args);
  args.weight = operands.array(weight, "weight", args.rows);

  std::vector<int64_t> sizes(logits.sizes().begin(), logits.sizes().end() - 1);
  const Tensor losses = allocate(logits, operands.accumulator, sizes);
  sizes.push_back(kDistillationFields);
  const Tensor saved = allocate(logits, operands.accumulator, sizes);
  args.losses = losses.mutable_data_ptr();
  args.saved = saved.mutable_data_ptr();
  kernels_for(logits).distillation_forward(args, logits.get_device_index());
  return {losses, saved};
}

void distillation_backward_(Tensor grad_logits, std::optional<Tensor> logits, Tensor teacher,
                            Tensor grad_losses, Tensor saved, double beta, double temperature,
                            double teacher_temperature, double softcap, double teacher_softcap) {
  DistillationBackward args{};
  auto operands = LogitOperands::with_gradient("distillation", grad_logits, logits, softcap, args);
  read_teacher(operands, grad_logits, teacher, beta, temperature, teacher_temperature,
               teacher_softcap, args);
  args.saved = operands.array(saved, "saved", kDistillationFields * args.rows);
  args.grad_losses = operands.array(grad_losses, "grad_losses", args.rows);
  kernels_for(grad_logits).distillation_backward(args, grad_logits.get_device_index());
}

}  // namespace

void register_distillation(Library& library) {
  library.impl("distillation", TORCH_BOX(&distillation));
  library.impl("distillation_backward_", TORCH_BOX(&distillation_backward_));
}

}  // namespace pyutils
