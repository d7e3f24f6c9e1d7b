#include <cstring>
#include <vector>

#include "cuda/kernels.h"
#include "request.h"

void emulation::call() {
  pyutils::PadArgs args{};
  const char* fill;
  read(args.out, args.length, args.step_bytes, args.batch_first, args.pad_left, fill,
       args.element_size, args.source_count);
  std::memcpy(args.fill, fill, sizeof(args.fill));
  std::vector<pyutils::PadSource> sources(args.source_count);
  for (pyutils::PadSource& source : sources) read(source.data, source.length);
  args.sources = sources.data();
  pyutils::cuda::pad(args, kStream);
}
