#include <vector>

#include "cuda/kernels.h"
#include "request.h"

void emulation::call() {
  pyutils::EmaArgs args{};
  read(args.decay, args.device_decay, args.pair_count);
  std::vector<pyutils::EmaPair> pairs(args.pair_count);
  for (pyutils::EmaPair& pair : pairs) {
    read(pair.average, pair.source, pair.count, pair.average_dtype, pair.source_dtype);
  }
  args.pairs = pairs.data();
  pyutils::cuda::ema_update(args, kStream);
}
