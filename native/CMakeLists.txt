cmake_minimum_required(VERSION 3.21)
project(ggml_parity_engine C CXX)

option(ENGINE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(warnings -Wall -Wextra $<$<BOOL:${ENGINE_WERROR}>:-Werror>)

# A CMAKE_PREFIX_PATH in CMAKE_ARGS, as for Vulkan's SDK, takes the place of the one that leads to Python's packages.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -P -c "import sys; print(*sys.path, sep=';', end='')" OUTPUT_VARIABLE packages)
list(APPEND CMAKE_PREFIX_PATH ${packages})

# By default this finds the ggml-python package. For a build of your own, pass -Dggml_DIR=PREFIX/lib/cmake/ggml.
find_package(ggml REQUIRED)

add_subdirectory(src/tuned)
add_subdirectory(src/record)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_subdirectory(src/capture)
endif()

add_library(engine STATIC
    src/architecture.cpp
    src/attention.cpp
    src/device.cpp
    src/encoder.cpp
    src/executor.cpp
    src/fft.cpp
    src/frontend.cpp
    src/kernels.cpp
    src/layers.cpp
    src/log.cpp
    src/model_file.cpp
    src/other_layouts.cpp
    src/rounding.cpp
    src/tuned/tuned_kernels.cpp
    src/weights.cpp)
file(GLOB architectures CONFIGURE_DEPENDS src/arch/*.cpp)
target_sources(engine PRIVATE ${architectures})
target_include_directories(engine PUBLIC src)
target_include_directories(engine SYSTEM PUBLIC ${GGML_INCLUDE_DIR})
target_compile_options(engine PRIVATE ${warnings} -fopenmp-simd)
target_link_libraries(engine PUBLIC routines ${CMAKE_DL_LIBS})
file(STRINGS ${GGML_INCLUDE_DIR}/ggml.h has_prec_set_acc REGEX "bool ggml_prec_set_acc")
if(has_prec_set_acc)
    target_compile_definitions(engine PRIVATE GGML_HAS_PREC_SET_ACC)
endif()
# Most of the library only builds graphs. Compiling it as one unit reads the standard headers once.
set_target_properties(engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# By name, not through the ggml::ggml target. ggml-python's libraries have no SONAME, so a path would record pip's
# temporary folder; and that target takes the first libggml on the search path, whatever ggml_DIR says.
target_link_directories(engine PUBLIC ${GGML_LIB_DIR})
target_link_libraries(engine PUBLIC ggml ggml-base)
if(GGML_PYTHON_INSTALL_DIR)
    set(run_path $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../ggml/lib)
else()
    set(run_path ${GGML_LIB_DIR})
endif()

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_engine NB_STATIC NB_SUPPRESS_WARNINGS src/binding.cpp)
target_compile_options(_engine PRIVATE ${warnings})
target_link_libraries(_engine PRIVATE engine)
set_target_properties(_engine PROPERTIES INSTALL_RPATH "${run_path}" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS _engine LIBRARY DESTINATION native)
