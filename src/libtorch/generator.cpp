#include "generator.h"

namespace mkldnn_bn::libtorch {
namespace {

Generator* const* (*default_generator)() = nullptr;
Engine (*get_engine)(Generator*) = nullptr;
void (*set_engine)(Generator*, Engine) = nullptr;

}  // namespace

void load_generator(const Symbols& symbols) {
  symbols.find("_ZN2at6detail22getDefaultCPUGeneratorEv", default_generator);
  symbols.find("_ZN2at16CPUGeneratorImpl6engineEv", get_engine);
  symbols.find("_ZN2at16CPUGeneratorImpl10set_engineENS_14mt19937_engineE", set_engine);
  const Generator& usual = **default_generator();
  expect(usual.device_type == 0 && usual.device_index == -1,
         "torch's generator has another layout than the one we know");
}

bool draw_from(Generator* generator, const std::function<void(random::Twister&)>& draw) {
  Generator* usual = *default_generator();
  if (!generator) generator = usual;
  if (generator->virtual_functions != usual->virtual_functions) return false;
  const std::scoped_lock lock(generator->mutex);
  Engine engine = get_engine(generator);
  random::Twister twister{engine.words, random::kStateWords + 1 - engine.left};
  // `set_state` takes positions that no drawing leads to.
  if (engine.left < 1 || (engine.left > 1 && twister.used != engine.next)) return false;
  draw(twister);
  engine.next = twister.used;
  engine.left = random::kStateWords + 1 - twister.used;
  set_engine(generator, engine);
  return true;
}

}  // namespace mkldnn_bn::libtorch
