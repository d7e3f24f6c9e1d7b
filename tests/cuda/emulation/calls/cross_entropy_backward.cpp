#include "loss.h"

void emulation::call() {
  pyutils::CrossEntropyBackward args{};
  read_input(args);
  read(args.coefficients, args.denominator, args.grad_loss, args.grad_loss_stride,
       args.grad_logits);
  read_strides(args.grad_strides);
  pyutils::cuda::cross_entropy_backward(args, kStream);
}
