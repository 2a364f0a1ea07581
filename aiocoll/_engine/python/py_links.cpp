// Makes each kind of link from the sockets and files that Python has opened.
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include "links/shm_link.h"
#include "links/tcp_link.h"
#include "python/binding.h"

namespace aiocoll {

Socket take_socket(nanobind::handle socket) { return Socket(nanobind::cast<int>(socket.attr("detach")())); }

void bind_links(nanobind::module_& module) {
  nanobind::class_<TransportsHandle>(module, "Transports");

  module.def("open_tcp", [](const std::map<int, nanobind::list>& peers) {
    std::map<int, std::array<Socket, kPurposes>> sockets;
    for (const auto& [peer, own] : peers) sockets[peer] = {take_socket(own[0]), take_socket(own[1])};
    return TransportsHandle{std::make_shared<Transports>(open_tcp(std::move(sockets)))};
  });

  module.def("shared_file_size", SharedFile::size_for);
  module.def("create_shared_file", SharedFile::create);
  module.def("open_shm", [](int rank, size_t slots, const std::map<int, std::tuple<int, size_t, pid_t>>& ranks) {
    std::map<int, ShmPeer> peers;
    for (const auto& [peer, facts] : ranks) {
      const auto [file, slot, pid] = facts;
      peers[peer] = {std::make_shared<SharedFile>(file, slots), slot, pid};
    }
    const auto own = peers.extract(rank);
    return TransportsHandle{std::make_shared<Transports>(open_shm(own ? own.mapped() : ShmPeer{}, peers))};
  });
}

}  // namespace aiocoll
