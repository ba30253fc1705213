#include <nlohmann/json.hpp>

#include "client/cli/survey.h"
#include "common/core/error.h"
#include "common/core/text.h"
#include "proto/convert.h"

namespace gradkv::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json ToJson(const Message& message);

// `index` counts only if the field is repeated.
Json ToJson(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& from = *message.GetReflection();
  const bool list = field->is_repeated();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return list ? from.GetRepeatedBool(message, field, index) : from.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_UINT32:
      return list ? from.GetRepeatedUInt32(message, field, index) : from.GetUInt32(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      if (!list && field->type() == FieldDescriptor::TYPE_FIXED64) {  // A double would round an id.
        return wire::FormatId(from.GetUInt64(message, field));
      }
      return list ? from.GetRepeatedUInt64(message, field, index) : from.GetUInt64(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return list ? from.GetRepeatedDouble(message, field, index) : from.GetDouble(message, field);
    case FieldDescriptor::CPPTYPE_STRING:
      return Printable(list ? from.GetRepeatedString(message, field, index)
                            : from.GetString(message, field));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(list ? from.GetRepeatedMessage(message, field, index)
                         : from.GetMessage(message, field));
    default:
      throw MakeError(ErrorCode::kInternal, "{} has a type with no JSON form.", field->full_name());
  }
}

// Protobuf's own JSON would put 64-bit numbers in quotes.
Json ToJson(const Message& message) {
  const google::protobuf::Descriptor* const type = message.GetDescriptor();
  const google::protobuf::Reflection& from = *message.GetReflection();
  Json object = Json::object();
  if (type == v1::StatusReply::Memory::descriptor()) object["place"] = "host";  // As kv.memory().
  for (int i = 0; i < type->field_count(); ++i) {
    const FieldDescriptor* const field = type->field(i);
    Json& value = object[std::string(field->name())];  // Stays null for an unset `optional`.
    if (field->is_repeated()) {
      value = Json::array();
      for (int n = 0; n < from.FieldSize(message, field); ++n) {
        value.push_back(ToJson(message, field, n));
      }
    } else if (field->containing_oneof() == nullptr || from.HasField(message, field)) {
      value = ToJson(message, field, 0);
    }
  }
  return object;
}

Json ToJson(const Answer& answer) {
  Json server = {{"address", answer.address}};
  if (answer.error) {
    server["error"] = {{"code", ErrorCodeName(answer.error->code())},
                       {"message", Printable(answer.error->what())}};
  } else {
    server.update(ToJson(answer.status));
  }
  return server;
}

Json ToJson(const WholeJob& whole) {
  Json job = ToJson(whole.job);
  job.erase("keys");
  job.erase("server_index");
  job["servers"] = whole.servers;
  return job;
}

Json ToJson(const Survey& survey) {
  Json all = {{"servers", Json::array()},
              {"jobs", Json::array()},
              {"memory", ToJson(survey.memory)},
              {"memory_limit", survey.memory_limit},
              {"imbalance", nullptr}};
  for (const Answer& answer : survey.servers) all["servers"].push_back(ToJson(answer));
  for (const WholeJob& job : survey.jobs) all["jobs"].push_back(ToJson(job));
  if (survey.imbalance) {
    all["imbalance"] = {{"heaviest", survey.imbalance->heaviest},
                        {"ratio", survey.imbalance->ratio}};
  }
  return all;
}

}  // namespace

std::string FormatJson(const Survey& survey) { return ToJson(survey).dump(2) + '\n'; }

}  // namespace gradkv::cli
