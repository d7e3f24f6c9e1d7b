#include <vector>

#include "cuda/kernels.h"
#include "request.h"

void emulation::call() {
  pyutils::EmaArgs args{};
  for (double& decay : args.decays) read(decay);
  read(args.device_decays, args.pair_count);
  std::vector<pyutils::EmaPair> pairs(args.pair_count);
  for (pyutils::EmaPair& pair : pairs) {
    read(pair.average, pair.source, pair.count, pair.average_dtype, pair.source_dtype,
         pair.decay_index);
  }
  args.pairs = pairs.data();
  pyutils::cuda::ema_update(args, kStream);
}
