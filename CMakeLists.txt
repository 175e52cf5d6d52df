cmake_minimum_required(VERSION 3.25)
project(torch_pjrt LANGUAGES CXX)

option(TORCH_PJRT_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# Finds a package without importing it: torch would load an installed copy of this extension.
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${name}; see build-system.requires")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(TORCH_DIR torch)
find_python_package(PLUGIN_DIR xla_plugins.xla_cpu_pjrt)

file(STRINGS "${TORCH_DIR}/version.py" torch_version REGEX "^__version__ = ")
string(REGEX REPLACE "^.*= ['\"]([^'\"+]+).*$" "\\1" torch_version "${torch_version}")
file(CONFIGURE OUTPUT _built_with.py CONTENT "TORCH_VERSION = \"${torch_version}\"\n")

# Designated initializers leave members out on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${TORCH_PJRT_WERROR}>:-Werror>)
include_directories(csrc)

function(sources_in variable)
  list(TRANSFORM ARGN REPLACE "(.+)" "csrc/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB files CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

# These layers cannot see PyTorch's headers.
sources_in(core_sources base pjrt hlo graph debug ops transport)
add_library(core OBJECT ${core_sources})
target_include_directories(core SYSTEM PRIVATE "${PLUGIN_DIR}/include")
target_precompile_headers(core PRIVATE <algorithm> <chrono> <cmath> <deque> <functional> <map>
                          <memory> <mutex> <optional> <span> <sstream> <unordered_map> <variant>)
set_source_files_properties(csrc/transport/reduction.cpp PROPERTIES COMPILE_OPTIONS -O3)

sources_in(torch_sources kernels device distributed python)
Python_add_library(_C MODULE WITH_SOABI ${torch_sources})
target_include_directories(_C SYSTEM PRIVATE "${TORCH_DIR}/include"
                           "${TORCH_DIR}/include/torch/csrc/api/include")
target_precompile_headers(_C PRIVATE <ATen/ATen.h> <torch/library.h>)
file(GLOB own_kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)
list(FILTER own_kernels EXCLUDE REGEX "/(aten|grouped_convolution|reduction)\\.cpp$")
set_source_files_properties(
  ${own_kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
  "-O3;-ffp-contract=fast;-fno-math-errno;-fno-trapping-math;-fopenmp-simd")
# No run path: importing torch has loaded these libraries already.
target_link_directories(_C PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE core c10 torch_cpu torch_python Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _C DESTINATION torch_pjrt)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_with.py" DESTINATION torch_pjrt)
