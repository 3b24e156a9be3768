cmake_minimum_required(VERSION 3.21)
project(whisper_encoder C CXX)

find_package(ggml REQUIRED)

add_executable(whisper_encoder whisper_encoder.c)
target_include_directories(whisper_encoder PRIVATE ../../dumps/include)
target_link_libraries(whisper_encoder PRIVATE ggml::ggml ggml::ggml-base m)
target_compile_options(whisper_encoder PRIVATE -Wall -Wextra -Werror)
