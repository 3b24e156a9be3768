#include "log.h"

#include <ggml.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <utility>

namespace engine {
namespace {

constexpr size_t kKeptBytes = 600;
std::mutex errors_mutex;
std::string latest_errors;

bool log_is_shown() { return std::getenv("GGML_PARITY_LOG"); }

void on_log(ggml_log_level level, const char* message, void*) {
    if (log_is_shown()) std::fputs(message, stderr);
    if (level != GGML_LOG_LEVEL_ERROR) return;
    const std::lock_guard<std::mutex> lock(errors_mutex);
    latest_errors += message;
    if (latest_errors.size() > kKeptBytes) latest_errors.erase(0, latest_errors.size() - kKeptBytes);
}

void on_abort(const char* message) { std::fprintf(stderr, "%s%s\n", message, ggml_errors().c_str()); }

}  // namespace

void capture_ggml_log() {
    ggml_log_set(on_log, nullptr);
    ggml_set_abort_callback(on_abort);
}

std::string ggml_errors() {
    const std::lock_guard<std::mutex> lock(errors_mutex);
    std::istringstream words(std::exchange(latest_errors, ""));
    std::string line;
    for (std::string word; words >> word;) line += " " + word;
    return line.empty() ? line : " (ggml said:" + line + ")";
}

void log_line(const std::string& line) {
    if (log_is_shown()) std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace engine
