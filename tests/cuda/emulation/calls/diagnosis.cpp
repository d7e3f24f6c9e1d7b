#include <cstdio>
#include <string>

#include "cuda/kernels.h"
#include "request.h"

void emulation::call() {
  using namespace pyutils::cuda;
  read(machine.driver_version, machine.devices, machine.compute_capability, machine.load_status);
  const auto device = next<int>();
  const std::string problem = driver_problem(device);
  std::fputs((problem.empty() ? architecture_problem(device) : problem).c_str(), stderr);
}
