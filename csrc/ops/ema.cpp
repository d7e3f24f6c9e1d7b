#include <optional>
#include <utility>
#include <vector>

#include "ops/ema_pairs.h"
#include "ops/registration.h"
#include "ops/tensor.h"

namespace pyutils {
namespace {

std::pair<DType, int64_t> split_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Double:
      return {DType::Float64, 1};
    case ScalarType::Float:
      return {DType::Float32, 1};
    case ScalarType::BFloat16:
      return {DType::BFloat16, 1};
    case ScalarType::Half:
      return {DType::Float16, 1};
    case ScalarType::ComplexDouble:
      return {DType::Float64, 2};
    case ScalarType::ComplexFloat:
      return {DType::Float32, 2};
    case ScalarType::ComplexHalf:
      return {DType::Float16, 2};
    case ScalarType::Bool:
    case ScalarType::Byte:
    case ScalarType::Char:
    case ScalarType::Short:
    case ScalarType::Int:
    case ScalarType::Long:
      return {DType::Byte, tensor.element_size()};
    default:
      throw std::invalid_argument(std::string("ema_update_: the op does not take ") +
                                  torch::headeronly::toString(tensor.scalar_type()));
  }
}

EmaOperand describe(const Tensor& tensor) {
  const auto [dtype, parts] = split_dtype(tensor);
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  return {tensor.data_ptr(),
          {sizes.data(), sizes.size()},
          {strides.data(), strides.size()},
          dtype,
          parts};
}

void check_pair(const Tensor& average, const Tensor& source, const Tensor& first, size_t index) {
  require(on_same_device(average, first) && on_same_device(source, first), "ema_update_: pair ",
          index, " is not on the device of averages[0]");
  require(average.sizes().equals(source.sizes()), "ema_update_: pair ", index, " differs in shape");
  require_storage(average, "an average");
  require_storage(source, "a tensor");
  const auto [average_dtype, average_parts] = split_dtype(average);
  const auto [source_dtype, source_parts] = split_dtype(source);
  const bool both_float = average_dtype != DType::Byte && source_dtype != DType::Byte;
  require(
      both_float ? average_parts == source_parts : average.scalar_type() == source.scalar_type(),
      "ema_update_: pair ", index, " mixes ", average.scalar_type(), " and ", source.scalar_type());
  for (int64_t d = 0; d < average.dim() && average.numel() > 0; ++d) {
    require(average.size(d) == 1 || average.stride(d) != 0, "ema_update_: averages[", index,
            "] is expanded, so its elements share memory");
  }
}

Tensor copy_with_strides(const Tensor& tensor, Sizes strides) {
  Tensor copy = allocate(tensor, tensor.scalar_type(), tensor.sizes(), strides);
  return torch::stable::copy_(copy, tensor);
}

void ema_update_(std::vector<Tensor> averages, std::vector<Tensor> sources, double decay,
                 std::optional<Tensor> device_decay) {
  require(averages.size() == sources.size(), "ema_update_: got ", averages.size(), " averages for ",
          sources.size(), " tensors");
  if (averages.empty()) return;
  const Tensor& first = averages[0];
  if (device_decay) {
    require(device_decay->scalar_type() == ScalarType::Double && device_decay->numel() == 1 &&
                on_same_device(*device_decay, first),
            "ema_update_: device_decay must be one float64 on the device of the averages");
    require_storage(*device_decay, "device_decay");
  }

  // The kernel sees flat memory, so a non-contiguous pair, or one of two layouts, is copied.
  std::vector<EmaPair> pairs;
  std::vector<std::pair<Tensor, Tensor>> write_backs;
  for (size_t i = 0; i < averages.size(); ++i) {
    check_pair(averages[i], sources[i], first, i);
    Tensor average = averages[i];
    if (!is_dense(describe(average))) {
      average = copy_with_strides(average, {});
      write_backs.emplace_back(averages[i], average);
    }
    std::optional<EmaPair> pair = pair_up(describe(average), describe(sources[i]));
    if (!pair) {
      sources[i] = copy_with_strides(sources[i], average.strides());
      pair = pair_up(describe(average), describe(sources[i]));
    }
    pairs.push_back(pair.value());
  }
  require(!has_overlap(pairs), "ema_update_: an average shares memory with another tensor");

  const auto* decay_data = device_decay ? device_decay->const_data_ptr() : nullptr;
  kernels_for(first).ema_update({pairs.data(),
                                 static_cast<int64_t>(pairs.size()),
                                 {decay},
                                 static_cast<const double*>(decay_data)},
                                first.get_device_index());
  for (auto& [average, updated] : write_backs) torch::stable::copy_(average, updated);
}

}  // namespace

void register_ema(Library& library) {
  library.impl("ema_update_", TORCH_BOX(&ema_update_));
}

}  // namespace pyutils
