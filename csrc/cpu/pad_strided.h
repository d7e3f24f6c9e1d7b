// Padding for what PadArgs cannot describe: any strides, several ragged dimensions, or no padding
// at all. Memory bounds it, so it is compiled once.
#pragma once

#include <cstdint>

namespace pyutils::cpu {

inline constexpr int kMaxPadDims = 6;

struct StridedSource {
  const char* data;
  int64_t shape[kMaxPadDims];
  int64_t strides[kMaxPadDims];  // in bytes, of either sign
};

enum class Arrangement { BatchFirst, StepsFirst, EndToEnd };

struct StridedPadArgs {
  const StridedSource* sources;
  int64_t source_count;
  int ndim;  // of each source; at least 1
  const int64_t*
      shape;  // of a padded source, or for EndToEnd of the whole output, padded at its end
  char* out;  // contiguous
  Arrangement arrangement;
  int left_dim;  // the dimension that is padded at its start, or -1
  const unsigned char (&fill)[16];
  int64_t element_size;
};

void pad_strided(const StridedPadArgs& args);

}  // namespace pyutils::cpu
