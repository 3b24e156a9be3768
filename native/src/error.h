#pragma once

#include <sstream>
#include <stdexcept>

namespace engine {

// Every failure that a file, an input or a device can cause. The message names the cause and the fix.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

template <class Items>
std::string listed(const Items& items) {
    std::string out;
    for (const auto& item : items) out += text(out.empty() ? "" : ", ", item);
    return out;
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
    throw Error(text(parts...));
}

}  // namespace engine
