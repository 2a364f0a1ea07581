// Turns the engine's group events into the classes of events.py.
#include "python/binding.h"
#include "python/calling.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct EventConverter {
  const nb::module_ classes = nb::module_::import_("aiocoll._engine.events");

  nb::object make(PyObject* name, const auto&... fields) const {
    return call_method(classes, name, nb::cast(fields)...);
  }

  nb::object operator()(const events::Greeted& event) const {
    nb::list greetings;
    for (const std::string& greeting : event.greetings) greetings.append(to_python(greeting));
    return make(NAME(Greeted), greetings);
  }

  nb::object operator()(const events::Reported& event) const {
    nb::set unheard;
    nb::dict gone;
    for (const auto& [rank, presence, other_end] : event.sightings) {
      if (presence == Presence::kPresent) {
        unheard.add(rank);
      } else {
        gone[nb::int_(rank)] = make(NAME(Loss), presence, other_end);
      }
    }
    return make(NAME(Reported), event.peer, unheard, gone);
  }

  nb::object operator()(const events::NoteReceived& event) const {
    return make(NAME(NoteReceived), event.peer, to_python(event.note));
  }

  nb::object operator()(events::ContactChanged event) const {
    return make(NAME(ContactChanged), event.peer, event.contact);
  }
  nb::object operator()(events::Departed event) const { return make(NAME(Departed), event.peer, event.presence); }
  nb::object operator()(events::Opened) const { return make(NAME(Opened)); }
  nb::object operator()(events::Broke) const { return make(NAME(Broke)); }
  nb::object operator()(events::Closed) const { return make(NAME(Closed)); }
};

}  // namespace

nb::list take_group_events(GroupEventQueue& queue) {
  const EventConverter convert;
  nb::list list;
  for (const auto& [group, event] : queue.take()) list.append(nb::make_tuple(group, std::visit(convert, event)));
  return list;
}

}  // namespace aiocoll
