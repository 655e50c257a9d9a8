cmake_minimum_required(VERSION 3.24)

file(STRINGS ortops/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ortops/__init__.py)
project(ortops VERSION ${version} LANGUAGES CXX)

set(ORTOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
option(ORTOPS_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

if(ORTOPS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer;-g1;-O1>")
  add_link_options(${sanitizers})
else()
  # The libraries then run on a Linux with an older C++ runtime. libgcc stays shared, as it is for
  # ONNX Runtime: a second unwinder aborts on an exception that ORT throws through our frames.
  add_link_options(-static-libstdc++ LINKER:--as-needed LINKER:--no-undefined)
  # The unused parts of that runtime would ask for the newest glibc.
  add_link_options(LINKER:--gc-sections)
endif()
add_link_options(LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/ort/exports.map)

file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cc csrc/ort/*.cc)
list(FILTER sources EXCLUDE REGEX "/override\\.cc$")
add_library(ortops SHARED ${sources})
set_property(SOURCE csrc/ort/build_info.cc PROPERTY COMPILE_DEFINITIONS ORTOPS_VERSION="${version}")
# ORT closes a library with its last session, while its threads still hold our workspaces.
target_link_options(ortops PRIVATE LINKER:-z,nodelete)

# The vector loops, once for each instruction set that is chosen from at run time.
function(add_cpu_primitives name symbol)
  add_library(ortops_${name} OBJECT csrc/cpu/simd/instantiate.cc)
  target_compile_definitions(ortops_${name} PRIVATE
    ORTOPS_PRIMITIVES=${symbol} ORTOPS_PRIMITIVES_NAME="${name}")
  target_compile_options(ortops_${name} PRIVATE ${ARGN})
  target_link_libraries(ortops PRIVATE ortops_${name})
endfunction()
add_cpu_primitives(portable kPortablePrimitives)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_primitives(avx2 kAvx2Primitives -mavx2 -mfma -mf16c)
  add_cpu_primitives(avx512 kAvx512Primitives -mavx2 -mfma -mf16c -mavx512f)
endif()

string(TOUPPER "${ORTOPS_CUDA}" cuda_choice)
if(NOT cuda_choice MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "ORTOPS_CUDA is '${ORTOPS_CUDA}'; expected AUTO, ON or OFF")
endif()
if(NOT cuda_choice STREQUAL "OFF" AND NOT CMAKE_CUDA_COMPILER)
  if(DEFINED ENV{CUDACXX})
    set(nvcc "$ENV{CUDACXX}")
  else()
    find_program(nvcc nvcc NO_CACHE HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
      PATH_SUFFIXES bin)
  endif()
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
endif()

if(cuda_choice STREQUAL "OFF")
  message(NOTICE "ortops: building the CPU back end only, since ORTOPS_CUDA is OFF")
elseif(CMAKE_CUDA_COMPILER)
  message(NOTICE "ortops: building the CPU and CUDA back ends, with ${CMAKE_CUDA_COMPILER}")
  # Checked first, since an older nvcc would fail CMake's own trials with a less useful message.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" banner "${banner}")
  set(cuda_version "${CMAKE_MATCH_1}")
  if(cuda_version VERSION_LESS 12.5)
    message(FATAL_ERROR "ortops needs nvcc 12.5 or later, but ${CMAKE_CUDA_COMPILER} is version "
      "'${cuda_version}'. Name a newer one in CUDACXX, or set ORTOPS_CUDA=OFF for a CPU-only build.")
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # Linked statically, the runtime lets the library load on a machine with no driver.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
  target_compile_definitions(ortops PRIVATE ORTOPS_WITH_CUDA)
  target_link_libraries(ortops PRIVATE ortops_cuda)
  set_target_properties(ortops PROPERTIES CUDA_RUNTIME_LIBRARY Static LINKER_LANGUAGE CXX)
elseif(cuda_choice STREQUAL "ON")
  message(FATAL_ERROR "ORTOPS_CUDA is ON, but nvcc was not found: put it on the PATH")
else()
  message(WARNING "ortops: nvcc was not found, so this build has the CPU back end only")
endif()

add_library(ortops_override SHARED csrc/ort/override.cc)
target_link_libraries(ortops_override PRIVATE ortops)
set_target_properties(ortops_override PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS ortops ortops_override LIBRARY DESTINATION ortops/lib)
