// Standard input holds some buffers and then the arguments of one call. Standard output gets the
// buffers back.
#include <cstdio>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <vector>

#include "request.h"

namespace {

std::vector<std::span<char>> buffers;

// Aligned as CUDA's are, and not a byte longer than asked, so that any overrun is seen.
void read_buffers() {
  buffers.resize(emulation::next<int64_t>());
  for (std::span<char>& buffer : buffers) {
    const auto size = emulation::next<size_t>();
    void* data = nullptr;
    if (posix_memalign(&data, 256, size) != 0) throw std::bad_alloc();
    emulation::read_bytes(data, size);
    buffer = {static_cast<char*>(data), size};
  }
}

}  // namespace

void emulation::read_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) throw std::runtime_error("the input ends early");
}

char* emulation::buffer(int64_t index) {
  return buffers.at(index).data();
}

int main() {
  read_buffers();
  emulation::call();
  if (std::getchar() != EOF) throw std::runtime_error("some arguments were not read");
  for (const std::span<char> buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
}
