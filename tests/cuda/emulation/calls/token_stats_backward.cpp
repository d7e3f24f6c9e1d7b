#include "loss.h"

void emulation::call() {
  pyutils::TokenStatsBackward args{};
  read_input(args);
  read(args.saved, args.grad_log_prob, args.grad_entropy, args.grad_logits);
  read_strides(args.grad_strides);
  pyutils::cuda::token_stats_backward(args, kStream);
}
