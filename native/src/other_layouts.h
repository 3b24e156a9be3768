// The files of whisper.cpp, llama.cpp and CrispASR hold the same weights as ours, under other names.
#pragma once

#include "model_file.h"

namespace engine {

// Each renames the encoder's tensors and adds the settings that our architecture reads.
void adopt_whisper_cpp(ModelFile& file);
void adopt_gguf(ModelFile& file);  // one in our own layout is left as it is

}  // namespace engine
