// Observes, and leaves judging to Python's membership rules. It reports to the whole group which peers this rank does
// not hear or counts as gone, hands Python what the others report, and carries out its verdicts.
//
// Two things need no verdict. A peer that is certainly dead breaks the group at once, and one that said goodbye breaks
// it when a call still needs it.
#pragma once

#include "group/faults.h"

namespace aiocoll {

class FailureDetector {
 public:
  FailureDetector(Peers& peers, Scheduler& scheduler, Faults& faults, const EventSink& events, Seconds peer_timeout,
                  std::function<bool()> advance_calls);
  // Notes how well a peer's channel is heard.
  void on_contact(int peer, Contact contact);
  // Counts a peer as dead, and breaks the group.
  void on_death(int peer);
  // Carries out Python's verdicts: reports them, hangs up on those ranks, and breaks the group.
  void expel(std::vector<Sighting> verdicts);
  // These five each take the frame of that name.
  void on_report(int from, std::string_view body);
  void on_fault(Fault fault);
  void on_link_down(int peer, int error);
  void on_goodbye(int from, Goodbye goodbye);
  void on_greeting(int peer);
  // Hangs up on leavers whose messages have all been read, and breaks the group if a call still needs one.
  void check_leavers();
  // Acts on the links that stalled calls wait for, if they have failed or their peer has left.
  void check_stalls(Seconds time);
  // Has deaths that are still unreported go out with this heartbeat.
  void beat() { report_due_ |= unreported_; }
  bool report_due() const { return report_due_; }

  // Tells all peers whom this rank does not hear, or counts as gone.
  void report();

 private:
  struct Watched {
    Contact contact = Contact::kHeard;
    bool doubted = false;  // some rank has reported that it does not hear this one
    bool parted = false;   // it has reported that it, or this rank, is out of the group
  };

  void check(int rank, Presence presence = Presence::kPresent, int other_end = -1) const;
  void lose(int rank);
  void finish_what_has_come();

  Peers& peers_;
  Scheduler& scheduler_;
  Faults& faults_;
  const EventSink& events_;
  const Seconds peer_timeout_;
  const std::function<bool()> advance_calls_;
  std::vector<Watched> watched_;
  std::vector<std::pair<int, Goodbye>> leavers_;
  std::string reported_;
  bool report_due_ = false, unreported_ = false;
};

}  // namespace aiocoll
