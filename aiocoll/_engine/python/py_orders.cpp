// The rules by which ranks agree on an order, for the simulators that test them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collectives/meetings.h"
#include "python/binding.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

using NoteTuple = std::tuple<uint32_t, std::string, uint64_t, uint64_t, uint64_t>;

nb::tuple take(Meetings& self) {
  nb::list notes, outcomes;
  for (const auto& [kind, key, back, check, value] : std::exchange(self.notes, {}))
    notes.append(NoteTuple(kind, key, back, check, value));
  for (const auto [call, kind, rank] : std::exchange(self.outcomes, {}))
    outcomes.append(nb::make_tuple(call, kind == Meetings::Outcome::kDue, rank));
  return nb::make_tuple(notes, outcomes);
}

void hear(Meetings& self, int peer, const NoteTuple& note) {
  const auto& [kind, key, back, check, value] = note;
  self.hear(peer, {static_cast<KeyNote::Kind>(kind), key, back, check, value});
}

}  // namespace

void bind_orders(nb::module_& module) {
  module.attr("MAX_KEY") = kMaxKey;
  nb::class_<LaunchOrder>(module, "LaunchOrder")
      .def(nb::init())
      .def("propose", &LaunchOrder::propose)
      .def("decide", &LaunchOrder::decide)
      .def("withdraw", &LaunchOrder::withdraw);
  nb::class_<Meetings>(module, "Meetings")
      .def(nb::init<int, int, size_t>())
      .def("come", [](Meetings& self, uint64_t call, const std::string& key) { self.come(call, key, 0); })
      .def("hear", hear)
      .def("withdraw", &Meetings::withdraw)
      .def("retire", &Meetings::retire)
      .def("take", take)
      .def_prop_ro("keys_kept", &Meetings::keys_kept);
}

}  // namespace aiocoll
