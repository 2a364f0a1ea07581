// What the engine tells Python about a group, apart from the ends of its calls. events.py says what each event means.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "control/wire.h"

namespace aiocoll {
namespace events {

struct Greeted {
  std::vector<std::string> greetings;  // by rank
};
struct Opened {};
struct NoteReceived {
  int peer;
  std::string note;
};
struct ContactChanged {
  int peer;
  Contact contact;
};
struct Reported {
  int peer;
  std::vector<Sighting> sightings;
};
struct Departed {
  int peer;
  Presence presence;
};
struct Broke {};
struct Closed {};

}  // namespace events

using GroupEvent = std::variant<events::Greeted, events::Opened, events::NoteReceived, events::ContactChanged,
                                events::Reported, events::Departed, events::Broke, events::Closed>;

// The events of all an engine's groups, in order. Any thread may push, and the control loop takes them.
class GroupEventQueue {
 public:
  struct Entry {
    uint64_t group;
    GroupEvent event;
  };
  void push(uint64_t group, GroupEvent event);
  std::vector<Entry> take();
  // Readable while take() has something.
  int fd() const { return bell_.get(); }
  void close();

 private:
  std::mutex mutex_;
  std::vector<Entry> entries_;
  Fd bell_ = make_eventfd();
};

// One group's end of the queue.
struct EventSink {
  std::shared_ptr<GroupEventQueue> queue;
  uint64_t group;
  void emit(GroupEvent event) const { queue->push(group, std::move(event)); }
};

}  // namespace aiocoll
