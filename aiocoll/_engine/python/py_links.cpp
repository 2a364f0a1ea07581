// Makes each kind of link, TLS, and control channels from the sockets that Python has opened.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/memory_file.h"
#include "links/shm_link.h"
#include "links/tcp_link.h"
#include "python/binding.h"

namespace nb = nanobind;

namespace aiocoll {

namespace {

struct TlsHandle {
  std::unique_ptr<Tls> tls;
  Tls* operator->() const {
    if (!tls) throw std::system_error(EBADF, std::generic_category());
    return tls.get();
  }
};

size_t or_raise(ssize_t result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

size_t send(TlsHandle& self, nb::handle data) {
  Memory memory;
  append_arrays(memory, data, false);
  const char* bytes = memory.direct(0, memory.size());
  if (!bytes) throw std::invalid_argument("the bytes must lie side by side");
  return or_raise(self->send({bytes, memory.size()}, {}));
}

nb::bytes receive(TlsHandle& self, size_t most) {
  char record[16 << 10];
  return nb::bytes(record, or_raise(self->receive({record, std::min(most, sizeof record)}, {})));
}

}  // namespace

Socket take_socket(nb::handle socket) {
  const nb::object tls = socket.attr("tls");
  Fd descriptor(nb::cast<int>(socket.attr("detach")()));
  return Socket(std::move(descriptor), tls.is_none() ? nullptr : std::move(nb::cast<TlsHandle&>(tls).tls));
}

static std::shared_ptr<const TlsKey> read_key(nb::handle key) {
  return key.is_none() ? nullptr : nb::cast<TlsKeyHandle&>(key).key;
}

Channel::Setup read_channel(nb::handle new_channel) {
  using Where = std::optional<std::tuple<std::string, int>>;
  const auto [socket, key, where, dials, tls] =
      nb::cast<std::tuple<nb::handle, nb::bytes, Where, bool, nb::handle>>(new_channel);
  Channel::Setup setup{Socket(), {}, {}, dials, read_key(tls)};
  if (key.size() != setup.key.size()) throw std::invalid_argument("a channel's key has the wrong size");
  std::copy_n(key.c_str(), key.size(), setup.key.begin());
  if (where) setup.address = std::make_from_tuple<Address>(*where);
  setup.socket = take_socket(socket);
  return setup;
}

void bind_links(nb::module_& module) {
  module.attr("OPENING_SIZE") = sizeof(Opening);
  module.attr("HAS_TLS") = TlsKey::kAvailable;
  nb::class_<TlsHandle>(module, "Tls")
      .def("shake_hands", [](TlsHandle& self) { return or_raise(self->shake_hands()) > 0; })
      .def("send", send)
      .def("recv", receive);
  nb::class_<TlsKeyHandle>(module, "TlsKey")
      .def("__init__", [](TlsKeyHandle* self,
                          nb::bytes secret) { new (self) TlsKeyHandle{TlsKey::make({secret.c_str(), secret.size()})}; })
      .def("start",
           [](TlsKeyHandle& self, int socket, bool dials) { return TlsHandle{self.key->start(socket, dials)}; });
  nb::class_<TransportsHandle>(module, "Transports");
  module.def("tcp_links", [](const std::map<int, std::tuple<size_t, std::string, int>>& peers) {
    std::map<int, TcpSettings> settings;
    for (const auto& [peer, each] : peers)
      settings[peer] = std::apply([](auto... values) { return TcpSettings{values...}; }, each);
    return TransportsHandle{std::make_shared<Transports>(tcp_links(settings))};
  });
  module.def("shm_links", [](int rank, const std::vector<int>& peers) {
    return TransportsHandle{std::make_shared<Transports>(shm_links(rank, peers))};
  });
  module.def("memory_file", [](const char* label) { return nameless_file(label).release(); });
  module.def("check_shared_memory", [] { SharedFile(SharedFile::create(kCollectives, 1), kCollectives, 1); });
}

}  // namespace aiocoll
