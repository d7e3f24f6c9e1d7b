// The arguments of one call, as tests/cuda/emulator.py packs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace emulation {

// Reads the arguments and calls a launcher. Each file of calls/ defines this, for the file of
// csrc/cuda that has its name.
void call();

void read_bytes(void* to, size_t size);
char* buffer(int64_t index);

// Integers and enums come as an int64, and pointers as a buffer's index (-1 for null) and an
// offset.
template <class T>
T next() {
  if constexpr (std::is_pointer_v<T>) {
    const auto index = next<int64_t>();
    const auto offset = next<int64_t>();
    return index < 0 ? nullptr : reinterpret_cast<T>(buffer(index) + offset);
  } else {
    std::conditional_t<std::is_floating_point_v<T>, double, int64_t> value;
    read_bytes(&value, sizeof(value));
    return static_cast<T>(value);
  }
}

template <class... Fields>
void read(Fields&... fields) {
  ((fields = next<Fields>()), ...);
}

}  // namespace emulation
