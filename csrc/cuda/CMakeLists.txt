# tools/find_cuda.py supplies CMAKE_CUDA_COMPILER, PYUTILS_GENCODE and PYUTILS_CUDA_ARCHITECTURES.
# Older versions of CMake know neither the newer architectures' names nor nvcc's flag for C++20.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

find_library(TORCH_CUDA_LIBRARY torch_cuda PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)
# The runtime that torch has loaded, so that the two agree on the current device. NVIDIA's wheels
# have it only under its versioned name.
string(REGEX MATCH "^[0-9]+" CUDA_MAJOR "${CMAKE_CUDA_COMPILER_VERSION}")
find_library(CUDART_LIBRARY NAMES cudart libcudart.so.${CUDA_MAJOR} NAMES_PER_DIR
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib" REQUIRED)

file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS *.cu *.cpp)
add_library(pyutils_cuda MODULE ${CUDA_SOURCES})
set_target_properties(pyutils_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY None
  CUDA_VISIBILITY_PRESET hidden)
target_include_directories(pyutils_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(pyutils_cuda PRIVATE
  ${STABLE_ABI} USE_CUDA "PYUTILS_CUDA_ARCHITECTURES=\"${PYUTILS_CUDA_ARCHITECTURES}\"")
set_property(SOURCE library.cpp PROPERTY COMPILE_DEFINITIONS ${INTERFACE_DEFINITION})
target_compile_options(pyutils_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${PYUTILS_GENCODE};-Xcompiler=-Wall,-Wextra>")
target_link_libraries(pyutils_cuda PRIVATE "${TORCH_CUDA_LIBRARY}" "${CUDART_LIBRARY}")
target_link_options(pyutils_cuda PRIVATE LINKER:--no-undefined LINKER:--allow-shlib-undefined)
install(TARGETS pyutils_cuda DESTINATION .)
