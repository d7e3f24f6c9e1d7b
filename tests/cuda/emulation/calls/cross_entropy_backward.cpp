#include "loss.h"

void emulation::call() {
  pyutils::CrossEntropyBackward args{};
  read_input(args);
  read(args.coefficients, args.denominator, args.grad_loss, args.grad_loss_stride, args.grad_logits,
       args.grad_strides.outer, args.grad_strides.inner, args.grad_strides.classes);
  pyutils::cuda::cross_entropy_backward(args, kStream);
}
