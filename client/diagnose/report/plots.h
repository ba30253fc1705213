#pragma once

#include <string>

#include "client/diagnose/findings.h"
#include "client/diagnose/readings.h"

namespace gradkv::diagnose {

// The page's sections on a series, which hold no text of the user's. Empty with only one sample.
std::string FormatPlots(const Readings& readings, const Diagnosis& diagnosis);

}  // namespace gradkv::diagnose
