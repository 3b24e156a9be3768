# Preloaded into other people's programs. It is C, so that it brings no second C++ library with it.
add_library(capture MODULE building.c capture.c loader.c notes.c)
set_target_properties(capture PROPERTIES PREFIX "" OUTPUT_NAME ggml-parity-capture SUFFIX .so
                      C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_definitions(capture PRIVATE _GNU_SOURCE)
target_compile_options(capture PRIVATE ${warnings})
target_link_libraries(capture PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS capture LIBRARY DESTINATION native)
