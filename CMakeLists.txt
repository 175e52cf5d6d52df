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

# A layer is compiled as one unit, since most of a file's time goes on the headers that all share.
# So names in anonymous namespaces must differ within a folder.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
Python_add_library(_C MODULE WITH_SOABI "")

function(add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "FOLDERS;WITH;WITHOUT;INCLUDES")
  list(TRANSFORM layer_FOLDERS REPLACE "(.+)" "csrc/\\1/*.cpp")
  file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS ${layer_FOLDERS})
  list(REMOVE_ITEM sources ${layer_WITHOUT})
  add_library(${name} OBJECT ${sources} ${layer_WITH})
  target_include_directories(${name} SYSTEM PRIVATE ${layer_INCLUDES})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

set(torch_headers "${TORCH_DIR}/include" "${TORCH_DIR}/include/torch/csrc/api/include")
set(aten_kernels csrc/kernels/aten.cpp csrc/kernels/grouped_convolution.cpp csrc/kernels/reduction.cpp)
add_layer(device FOLDERS device WITH ${aten_kernels} INCLUDES ${torch_headers})
add_layer(python FOLDERS python INCLUDES ${torch_headers} ${Python_INCLUDE_DIRS})
add_layer(distributed FOLDERS distributed INCLUDES ${torch_headers})

# These cannot see PyTorch's headers.
add_layer(ops FOLDERS ops)
add_layer(graph FOLDERS graph debug)
add_layer(transport FOLDERS transport)
add_layer(kernels FOLDERS kernels WITHOUT ${aten_kernels})
add_layer(foundation FOLDERS base pjrt hlo INCLUDES "${PLUGIN_DIR}/include")
set_source_files_properties(csrc/transport/reduction.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_compile_options(kernels PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math
                                       -fopenmp-simd)

# No run path: importing torch has loaded these libraries already.
target_link_directories(_C PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE c10 torch_cpu torch_python Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _C DESTINATION torch_pjrt)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_with.py" DESTINATION torch_pjrt)
