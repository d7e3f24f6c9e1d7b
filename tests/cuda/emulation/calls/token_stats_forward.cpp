#include "loss.h"

void emulation::call() {
  pyutils::TokenStatsForward args{};
  read_input(args);
  read(args.log_prob, args.entropy, args.prediction, args.saved);
  allocate_scratch(args);
  pyutils::cuda::token_stats_forward(args, kStream);
}
