cmake_minimum_required(VERSION 3.18)
project(lrsfn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# A top-level module, so that a source folder on the path cannot shadow it.
# Link-time optimisation (one of pybind11's extras) would mix code across instruction sets.
pybind11_add_module(_lrsfn_cpp NO_EXTRAS csrc/module.cpp)
target_link_libraries(_lrsfn_cpp PRIVATE ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/isa/kernels.cpp)
  target_compile_definitions(${name} PRIVATE LRSFN_TABLE=${name}_kernels)
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_lrsfn_cpp PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
endif()

install(TARGETS _lrsfn_cpp DESTINATION .)
