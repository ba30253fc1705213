// Between the store's types and the wire's. Decoding throws kInvalidArgument for what it does not
// know, so that a newer peer's meaning is never guessed.
#pragma once

#include <cstdint>
#include <string>

#include "gradkv/error.h"
#include "gradkv/experimental.h"
#include "gradkv/initializer.h"
#include "gradkv/optimizer.h"
#include "gradkv/tensor.h"
#include "gradkv/v1/store.pb.h"

namespace gradkv::wire {

v1::DType Encode(DType dtype);
DType Decode(v1::DType dtype);

v1::Optimizer Encode(const Optimizer& optimizer);
Optimizer Decode(const v1::Optimizer& message);

v1::Initializer Encode(const Initializer& initializer);
Initializer Decode(const v1::Initializer& message);

v1::Runs::Array Encode(Array array);
Array Decode(v1::Runs::Array array);

v1::Part::Stage Encode(Stage stage);  // Not kApplyAgreed, which never reaches a server.
Stage Decode(v1::Part::Stage stage);

v1::Failure Encode(const Error& error);
Error Decode(const v1::Failure& message);  // Escapes the text, which another process wrote.

// For a worker that cannot make sense of what a server sent.
Error FromServer(std::string_view address, const std::exception& problem);

// An attempt's or a server instance's, as text, JSON and metrics all show it.
std::string FormatId(std::uint64_t id);

// kInternal for a gRPC code that the store has no use for.
ErrorCode DecodeCode(std::uint32_t number);

}  // namespace gradkv::wire
