#include "loss.h"

void emulation::call() {
  if (const bool is_forward = next<bool>(); is_forward) {
    pyutils::DistillationForward args{};
    read_input(args);
    read(args.weight, args.losses, args.saved);
    pyutils::cuda::distillation_forward(args, kStream);
  } else {
    pyutils::DistillationBackward args{};
    read_input(args);
    read(args.saved, args.grad_losses, args.grad_logits);
    read_strides(args.grad_strides);
    pyutils::cuda::distillation_backward(args, kStream);
  }
}
