// The control channel to one process, which all the groups that the two share use. It tells how well that process is
// heard, dials it again when the connection breaks, and dials the groups' TCP links.
//
// Python opens it, and the two ends then share a key, by which each one's listener knows the other's later connections.
// Each end presents it in a form of its own, so that an engine never takes its own connection for the peer's.
// One end is the dialler, which makes all of those. The other only knocks, to learn whether anything still listens.
#pragma once

#include <array>
#include <functional>
#include <list>

#include "control/frame_stream.h"
#include "control/poller.h"

namespace aiocoll {

constexpr double kQuietShare = 0.6;  // of the timeout: a peer that is quiet this long is dialled again

using Key = std::array<char, 16>;

// What a connection from one engine to another starts with, inside TLS if their channel has that.
struct Opening {
  enum Kind : uint8_t { kLink, kAfterEnd, kAfterSilence };
  Kind kind;
  Key key;
  LinkId link;
  char padding[5];
  uint64_t group;     // of a link
  uint64_t position;  // from which the channel's stream resumes
};

// Safe from any thread. A group's lock is taken before this one's.
class Channel {
 public:
  // The listener's answer to a key that it does not know. Otherwise it gives its own position.
  static constexpr uint64_t kUnknown = UINT64_MAX;

  struct Setup {
    Socket socket;
    Key key;
    std::optional<Address> address;  // none for a unix socket, which ends only with its process
    bool dials;
    std::shared_ptr<const TlsKey> tls;
  };
  // What the groups must hear of.
  struct News {
    std::vector<Message> messages;
    std::optional<int> reset;  // a new connection has replaced one that ended with this errno
    bool contact_changed = false;
  };

  Channel(uint64_t id, std::shared_ptr<Poller> poller, Setup setup);
  ~Channel() { close(); }

  const std::shared_ptr<const TlsKey>& tls() const { return tls_; }

  // Sends a frame. Without `flush`, it goes out with the next one.
  void post(uint64_t group, Frame kind, std::string_view body, bool flush, std::shared_ptr<const Fd> file = {});
  // Has a TCP link dialled, which comes to both ends' groups as a kLink. Throws if this process cannot open a socket.
  void open_link(uint64_t group, LinkId link);
  // These two lower a setting, so that the shortest that any group asks for counts.
  void limit_heartbeat(Seconds interval);
  void limit_silence(Seconds timeout);
  Seconds heartbeat();
  Contact contact();
  Seconds silence();

  // These three are for the engine's thread: to read and dial, to send a heartbeat, and to take the peer's redial.
  News poll();
  News beat(Seconds late);
  News resume(const Opening& opening, Socket socket);
  // Whether poll() is due although no socket is ready. If not, it leaves a reminder.
  bool due(Seconds time);

  const uint64_t id;
  const Key peer_key;  // that the peer's connections present

 private:
  struct Dial {
    Socket socket;
    Opening opening;
    Seconds started;
    Seconds wanted = started;  // a link is dialled until it connects
    bool sent = false;
    bool connected() const { return sent || (socket.tls() && socket.tls()->has_sent()); }
    bool is_redial() const { return opening.kind != Opening::kLink; }
  };
  void advance(News& news);
  void read(News& news);
  void flush();
  void dial(Opening opening);
  bool advance_dial(Dial& dial, News& news);
  void retry_links(Seconds late, News& news);
  void redial(Seconds time);
  const Dial* redialling() const;
  void start_redial();
  void drop_redial();
  void adopt(Socket socket, Opening::Kind why, uint64_t theirs, News& news);
  void set_contact(Contact contact, News& news);
  void close();
  // A unix socket holds a few hundred writes. A frozen peer must find its verdict among them, or on waking it would
  // take those that have gone on without it for dead, and go on too.
  bool saves_room() const { return !address_ && unanswered_beats_ > 32; }

  std::mutex mutex_;
  const Key own_key_;
  const std::shared_ptr<Poller> poller_;
  const std::optional<Address> address_;
  const bool dials_;
  const std::shared_ptr<const TlsKey> tls_;
  Socket socket_;
  FrameStream stream_;
  bool stuck_ = false;         // the last flush left something behind
  bool barred_ = false;        // a link has not connected within the timeout, so being heard is not enough
  std::list<Dial> dials_out_;  // at most one is a redial
  Contact contact_ = Contact::kHeard;
  Seconds timeout_ = kNever, heartbeat_ = kNever;
  Seconds heard_ = kNever;  // silence counts only once the peer's engine has spoken
  Seconds next_redial_ = kNever, redial_pause_ = 0;
  uint64_t unanswered_beats_ = 0;
  int end_ = 0;  // once the socket has ended: its errno, or 0 if the peer closed it
};

}  // namespace aiocoll
