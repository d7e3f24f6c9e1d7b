#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace pyutils {

// Shows a scope in torch's profiler, as the dispatcher would have shown the op.
class ProfiledScope {
 public:
  explicit ProfiledScope(const char* name) {
    aoti_record_function_start(name, nullptr, nullptr, 0, &record_);
  }
  ProfiledScope(const ProfiledScope&) = delete;
  ProfiledScope& operator=(const ProfiledScope&) = delete;
  ~ProfiledScope() {
    if (record_) aoti_record_function_end(record_);
  }

 private:
  AtenRecordFunctionHandle record_ = nullptr;
};

}  // namespace pyutils
