#pragma once

#include <string>

#include "mattekd.h"

namespace mattekd {

// Thrown inside the library, and turned into a code and a message at its edge.
struct Failure {
  mattekd_status status;
  std::string message;
};

}  // namespace mattekd
