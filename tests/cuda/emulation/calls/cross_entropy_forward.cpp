#include "loss.h"

void emulation::call() {
  pyutils::CrossEntropyForward args{};
  read_input(args);
  read(args.token_weight, args.normalizer, args.ignore_index, args.reduction, args.smoothing,
       args.z_loss, args.row_loss, args.coefficients, args.loss, args.denominator);
  args.smoothing_per_class = args.smoothing / args.classes;
  allocate_scratch(args);
  pyutils::cuda::cross_entropy_forward(args, kStream);
}
