#include "ops/ema_pairs.h"

#include <algorithm>
#include <array>
#include <vector>

namespace pyutils {
namespace {

constexpr size_t kRememberedLists = 16;

struct Extent {
  uintptr_t begin;
  uintptr_t end;

  Extent(const void* data, int64_t count, DType dtype)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + count * element_size(dtype)) {}
  auto operator<=>(const Extent&) const = default;
};

bool find_overlap(std::span<const EmaPair> pairs) {
  std::vector<Extent> averages;
  for (const EmaPair& pair : pairs) {
    if (pair.count > 0) averages.emplace_back(pair.average, pair.count, pair.average_dtype);
  }
  std::sort(averages.begin(), averages.end());
  const auto runs_into = [](const Extent& a, const Extent& b) { return a.end > b.begin; };
  if (std::adjacent_find(averages.begin(), averages.end(), runs_into) != averages.end())
    return true;

  return std::any_of(pairs.begin(), pairs.end(), [&](const EmaPair& pair) {
    const Extent source(pair.source, pair.count, pair.source_dtype);
    if (source == Extent(pair.average, pair.count, pair.average_dtype) || pair.count == 0) {
      return false;
    }
    const auto next = std::partition_point(averages.begin(), averages.end(),
                                           [&](const Extent& a) { return !runs_into(a, source); });
    return next != averages.end() && runs_into(source, *next);
  });
}

}  // namespace

bool is_dense(const EmaOperand& operand) {
  const auto& [data, sizes, strides, dtype, parts] = operand;
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  // Each dimension's stride must be the number of elements in those that lie inside it.
  for (int64_t covered = 1; covered < count;) {
    size_t d = sizes.size();
    while (d > 0 && (sizes[d - 1] == 1 || strides[d - 1] != covered)) --d;
    if (d == 0) return false;
    covered *= sizes[d - 1];
  }
  return true;
}

std::optional<EmaPair> pair_up(const EmaOperand& average, const EmaOperand& source) {
  if (average.sizes.size() != source.sizes.size()) return std::nullopt;
  int64_t count = average.parts;
  bool same_strides = true;
  for (size_t d = 0; d < average.sizes.size(); ++d) {
    if (average.sizes[d] != source.sizes[d]) return std::nullopt;
    same_strides &= average.sizes[d] == 1 || average.strides[d] == source.strides[d];
    count *= average.sizes[d];
  }
  if (count > 0 && !(same_strides && is_dense(average))) return std::nullopt;
  return EmaPair{average.data, source.data, count, average.dtype, source.dtype};
}

bool has_overlap(std::span<const EmaPair> pairs) {
  // Sorting costs as much as updating small tensors, and a training loop asks about the same few
  // lists on every step. Their addresses are only ever compared. The latest list comes first.
  thread_local std::array<std::vector<EmaPair>, kRememberedLists> found_apart;
  auto known = std::ranges::find_if(
      found_apart, [&](const auto& list) { return std::ranges::equal(list, pairs); });
  if (known == found_apart.end()) {
    if (find_overlap(pairs)) return true;
    (--known)->assign(pairs.begin(), pairs.end());
  }
  std::rotate(found_apart.begin(), known, known + 1);
  return false;
}

}  // namespace pyutils
