// ggml's log. It is shown only with GGML_PARITY_LOG set, but its errors are kept: a failure's cause is often
// nowhere else.
#pragma once

#include <string>

namespace engine {

// From here on, an abort in ggml ends with one line that holds its message and the latest errors.
void capture_ggml_log();

// " (ggml said: ...)" or nothing. Each error is given once.
std::string ggml_errors();

void log_line(const std::string& line);

}  // namespace engine
