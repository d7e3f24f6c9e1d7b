#include <tuple>

#include "ops/logits.h"
#include "ops/registration.h"

namespace pyutils {
namespace {

void read_target(LogitOperands& operands, const Tensor& logits, const Tensor& target,
                 int64_t ignore_index, double temperature, TokenStatsInput& args) {
  const size_t row_dims = logits.dim() - 1;
  require(target.dim() == logits.dim() && target.sizes().back() > 0 &&
              target.sizes().slice(0, row_dims).equals(logits.sizes().slice(0, row_dims)),
          "token_stats: target must have the rows of the logits, and some ids for each");
  require(temperature > 0, "token_stats: temperature must be positive, got ", temperature);
  args.targets_per_row = target.sizes().back();
  args.target = operands.indices(target, target.numel());
  args.ignore_index = ignore_index;
  args.inverse_temperature = 1 / temperature;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> token_stats(Tensor logits, Tensor target,
                                                       int64_t ignore_index, double temperature,
                                                       double softcap) {
  TokenStatsForward args{};
  LogitOperands operands("token_stats", logits, softcap, args);
  read_target(operands, logits, target, ignore_index, temperature, args);

  const ScalarType dtype = operands.accumulator;
  const Sizes rows = logits.sizes().slice(0, logits.dim() - 1);
  const Tensor log_prob = allocate(logits, dtype, target.sizes());
  const Tensor entropy = allocate(logits, dtype, rows);
  const Tensor prediction = allocate(logits, ScalarType::Long, rows);
  const Tensor saved = allocate(logits, dtype, {kSavedRowFields + args.targets_per_row, args.rows});
  args.scratch = operands.scratch(args);
  args.log_prob = log_prob.mutable_data_ptr();
  args.entropy = entropy.mutable_data_ptr();
  args.prediction = static_cast<int64_t*>(prediction.mutable_data_ptr());
  args.saved = saved.mutable_data_ptr();
  kernels_for(logits).token_stats_forward(args, logits.get_device_index());
  return {log_prob, entropy, prediction, saved};
}

void token_stats_backward_(Tensor grad_logits, std::optional<Tensor> logits,
                           std::optional<Tensor> grad_log_prob, std::optional<Tensor> grad_entropy,
                           Tensor target, Tensor saved, int64_t ignore_index, double temperature,
                           double softcap) {
  TokenStatsBackward args{};
  auto operands = LogitOperands::with_gradient("token_stats", grad_logits, logits, softcap, args);
  read_target(operands, grad_logits, target, ignore_index, temperature, args);
  args.saved = operands.array(saved, "saved", (kSavedRowFields + args.targets_per_row) * args.rows);
  args.grad_log_prob = operands.array(grad_log_prob, "grad_log_prob", target.numel());
  args.grad_entropy = operands.array(grad_entropy, "grad_entropy", args.rows);
  kernels_for(grad_logits).token_stats_backward(args, grad_logits.get_device_index());
}

}  // namespace

void register_token_stats(Library& library) {
  library.impl("token_stats", TORCH_BOX(&token_stats));
  library.impl("token_stats_backward_", TORCH_BOX(&token_stats_backward_));
}

}  // namespace pyutils
