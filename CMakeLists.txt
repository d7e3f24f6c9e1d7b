# setup.py runs this, and supplies TORCH_DIR, pybind11_DIR, Python_EXECUTABLE and PYUTILS_CUDA.
cmake_minimum_required(VERSION 3.24)
project(pyutils LANGUAGES CXX)

option(PYUTILS_CUDA "Build the CUDA library" OFF)
option(PYUTILS_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PYUTILS_WERROR})
# `import torch` has loaded its libraries before ours are opened, and the torch that we build
# against may be a temporary one.
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# Not find_package(Torch), which fails for a CUDA torch on a machine with no toolkit.
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)

include_directories(csrc)
include_directories(SYSTEM "${TORCH_DIR}/include")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
# The oldest torch that the binaries run on. Defining it also bars every unstable header.
set(STABLE_ABI TORCH_TARGET_VERSION=0x020b000000000000)

# The CPU library refuses a CUDA library that was built from other shared headers.
file(GLOB COMMON_HEADERS CONFIGURE_DEPENDS csrc/common/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${COMMON_HEADERS})
foreach(header ${COMMON_HEADERS})
  file(SHA1 ${header} digest)
  string(SHA1 interface "${interface}${digest}")
endforeach()
set(INTERFACE_DEFINITION "PYUTILS_INTERFACE=\"${interface}\"")
set_property(SOURCE csrc/ops/backend.cpp PROPERTY COMPILE_DEFINITIONS ${INTERFACE_DEFINITION})

# These two are built once. The rest of csrc/cpu is built for each instruction set.
set(PORTABLE_CPU_SOURCES ${PROJECT_SOURCE_DIR}/csrc/cpu/pad_strided.cpp ${PROJECT_SOURCE_DIR}/csrc/cpu/runtime.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
list(REMOVE_ITEM KERNEL_SOURCES ${PORTABLE_CPU_SOURCES})
file(GLOB OP_SOURCES CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS csrc/python/*.cpp)

add_library(ops OBJECT ${PORTABLE_CPU_SOURCES} ${OP_SOURCES})
target_compile_definitions(ops PRIVATE ${STABLE_ABI})

pybind11_add_module(_C NO_EXTRAS ${BINDING_SOURCES})
target_link_libraries(_C PRIVATE ops "${TORCH_CPU_LIBRARY}" ${CMAKE_DL_LIBS})
install(TARGETS _C DESTINATION .)

function(add_cpu_kernels isa)
  add_library(kernels_${isa} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(kernels_${isa} PRIVATE PYUTILS_ISA=${isa})
  # -fopenmp-simd honours `omp simd` and nothing else: it brings in no OpenMP runtime.
  target_compile_options(kernels_${isa} PRIVATE -O2 -ffp-contract=fast -fopenmp-simd $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed> ${ARGN})
  target_link_libraries(_C PRIVATE kernels_${isa})
endfunction()

# Lowest first: of several copies of a standard-library function, the linker keeps the first.
add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 ${AVX2_FLAGS})
  add_cpu_kernels(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(PYUTILS_CUDA)
  add_subdirectory(csrc/cuda)
endif()
