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

# Most of a file's time goes on headers, so a few neighbours are compiled as one unit, and PyTorch's
# headers are precompiled. Names in anonymous namespaces must therefore differ within a folder.
set(CMAKE_UNITY_BUILD ON)
Python_add_library(_C MODULE WITH_SOABI "")

function(add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "SEES_TORCH" "FILES_IN_UNIT" "FILES;WITHOUT")
  file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS "csrc/${name}/*.cpp")
  list(REMOVE_ITEM sources ${layer_WITHOUT})
  set(layer ${name}_layer)
  add_library(${layer} OBJECT ${sources} ${layer_FILES})
  set_target_properties(${layer} PROPERTIES UNITY_BUILD_BATCH_SIZE ${layer_FILES_IN_UNIT})
  target_link_libraries(_C PRIVATE ${layer})
  if(layer_SEES_TORCH)
    target_include_directories(${layer} SYSTEM PRIVATE "${TORCH_DIR}/include"
                               "${TORCH_DIR}/include/torch/csrc/api/include" ${Python_INCLUDE_DIRS})
    if(name STREQUAL "tensor")
      target_precompile_headers(${layer} PRIVATE <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h>
                                               <torch/library.h>)
    else()
      target_precompile_headers(${layer} REUSE_FROM tensor_layer)
    endif()
  endif()
endfunction()

set(aten_kernels csrc/cpu/aten.cpp csrc/cpu/aten_matmul.cpp csrc/cpu/grouped_convolution.cpp
                 csrc/cpu/reduction.cpp)
add_layer(tensor SEES_TORCH FILES_IN_UNIT 4)
add_layer(python SEES_TORCH FILES_IN_UNIT 2)
add_layer(distributed SEES_TORCH FILES_IN_UNIT 4)
add_layer(dispatch SEES_TORCH FILES_IN_UNIT 4)
add_layer(interpret SEES_TORCH FILES_IN_UNIT 4)
add_layer(composite SEES_TORCH FILES_IN_UNIT 3)
add_layer(capture SEES_TORCH FILES_IN_UNIT 4)
add_layer(cpu_aten SEES_TORCH FILES_IN_UNIT 4 FILES ${aten_kernels})

# These cannot see PyTorch's headers.
foreach(name IN ITEMS debug compile trace ir transport hlo pjrt base)
  add_layer(${name} FILES_IN_UNIT 0)
endforeach()
add_layer(runtime FILES_IN_UNIT 7)
add_layer(ops FILES_IN_UNIT 14)
add_layer(cpu FILES_IN_UNIT 5 WITHOUT ${aten_kernels})
target_include_directories(pjrt_layer SYSTEM PRIVATE "${PLUGIN_DIR}/include")
# The bindings are slow to optimize, and do little work.
target_compile_options(python_layer PRIVATE -O1)
set_source_files_properties(csrc/transport/reduction.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_compile_options(cpu_layer PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math
                                   -fopenmp-simd)

# No run path: importing torch has loaded these libraries already.
target_link_directories(_C PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE c10 torch_cpu torch_python Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _C DESTINATION torch_pjrt)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_with.py" DESTINATION torch_pjrt)
