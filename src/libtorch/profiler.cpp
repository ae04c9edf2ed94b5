#include "profiler.h"

#include <cstdint>
#include <functional>
#include <variant>

namespace mkldnn_bn::libtorch {
namespace {

struct Schema;
using Name = std::variant<std::string_view, std::reference_wrapper<const Schema>>;

constexpr std::uint8_t kFunctionScope = 0;

void (*construct)(void* record, std::uint8_t scope) = nullptr;
void (*start)(void* record, Name name, std::int64_t sequence_number) = nullptr;
void (*destroy)(void* record) = nullptr;
bool (*is_recording)() = nullptr;
void (*set_recording)(bool) = nullptr;

}  // namespace

void load_profiler(const Symbols& symbols) {
  symbols.find("_ZN2at23isRecordFunctionEnabledEv", is_recording);
  symbols.find("_ZN2at20enableRecordFunctionEb", set_recording);
  symbols.find("_ZN2at14RecordFunctionD1Ev", destroy);
  symbols.find(
      "_ZN2at14RecordFunction6beforeESt7variantIJSt17basic_string_viewIcSt11char_traitsIcEE"
      "St17reference_wrapperIKN3c1014FunctionSchemaEEEEl",
      start);
  symbols.find("_ZN2at14RecordFunctionC1ENS_11RecordScopeE", construct);
}

Event::Event(std::string_view name) {
  if (!construct) return;
  construct(record_, kFunctionScope);
  start(record_, name, -1);
  started_ = true;
}

InnerOps::InnerOps() : hidden_(hides_inner_ops && construct && is_recording()) {
  if (hidden_) set_recording(false);
}

InnerOps::~InnerOps() {
  if (hidden_) set_recording(true);
}

Event::~Event() {
  if (started_) destroy(record_);
}

}  // namespace mkldnn_bn::libtorch
