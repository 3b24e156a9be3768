# Property tests of the tuned routines. scripts/sanitize builds and runs them, and scripts/check-arm does for Arm.
cmake_minimum_required(VERSION 3.21)
project(routine_properties CXX)

set(CMAKE_CXX_STANDARD 17)
set(warnings -Wall -Wextra -Werror)
if(CMAKE_CROSSCOMPILING)
    add_compile_options(-O1)
    add_link_options(-static)
else()
    add_compile_options(-O1 -g1 -fsanitize=address)
    add_link_options(-fsanitize=address)
endif()
# With its one instruction emulated, the BF16 path runs on any processor with VNNI.
add_compile_definitions(ROUTINES_EMULATE_BF16)

add_subdirectory(../../../native/src/tuned tuned)
add_executable(properties properties.cpp)
target_compile_options(properties PRIVATE ${warnings})
target_link_libraries(properties routines)
