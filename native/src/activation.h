#pragma once

namespace engine {

enum class Activation { none, relu, gelu };  // GELU in its erf form

}  // namespace engine
