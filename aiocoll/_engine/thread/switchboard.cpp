#include "thread/switchboard.h"

#include <algorithm>

namespace aiocoll {

static std::shared_ptr<Channel> find(const auto& channels, const auto& key) {
  const auto found = channels.find(key);
  return found == channels.end() ? nullptr : found->second.lock();
}

void Switchboard::listen(std::shared_ptr<Listener> listener) {
  listener_ = std::move(listener);
  accept();  // the poller tells only once of a connection, and may have done so
}

void Switchboard::add(const std::shared_ptr<Group>& group) {
  groups_[group->key] = group;
  for (const std::shared_ptr<Channel>& channel : group->channels()) {
    if (!channel) continue;
    channels_.emplace(channel->id, channel);
    by_key_[channel->peer_key] = channel;
    if (listener_ && channel->tls()) listener_->offer_tls(channel->tls());
    next_beat_ = std::min(next_beat_, now() + channel->heartbeat());
  }
  group->begin();
}

void Switchboard::close() {
  groups_.clear();
  if (listener_) listener_->close();
}

void Switchboard::remove(const Group& group) {
  if (const auto found = groups_.find(group.key); found != groups_.end() && found->second.get() == &group)
    groups_.erase(found);
}

void Switchboard::read() {
  epoll_event events[64];
  const int count = epoll_wait(poller_.epoll.get(), events, std::size(events), 0);
  for (const epoll_event& event : std::span(events, std::max(count, 0))) {
    if (event.data.u64 == Listener::kKey) {
      accept();
    } else if (const auto channel = find(channels_, uint64_t{event.data.u64})) {
      deliver(*channel, channel->poll());
    } else {
      poller_.summon(event.data.u64);
    }
  }
}

void Switchboard::run_timers(Seconds time) {
  if (time >= next_beat_) beat(time);
  if (time < poller_.reminder.load()) return;
  poller_.reminder = kNever;
  accept();
  each_channel([&](Channel& channel) {
    if (channel.due(time)) deliver(channel, channel.poll());
  });
}

// What the groups have to say goes out with the heartbeat, in one write to each peer.
void Switchboard::beat(Seconds time) {
  for (auto& [key, group] : groups_) group->beat();
  std::erase_if(channels_, [](auto& entry) { return entry.second.expired(); });
  std::erase_if(by_key_, [](auto& entry) { return entry.second.expired(); });
  const Seconds late = time - std::exchange(next_beat_, kNever);
  each_channel([&](Channel& channel) {
    next_beat_ = std::min(next_beat_, time + channel.heartbeat());
    deliver(channel, channel.beat(late));
  });
}

void Switchboard::accept() {
  if (!listener_) return;
  auto [opened, shortage] = listener_->poll();
  for (Listener::Caller& caller : opened) {
    const Opening& opening = caller.opening;
    const auto channel = find(by_key_, opening.key);
    if (!channel) {
      caller.socket.send(encode(Channel::kUnknown));
    } else if (opening.kind == Opening::kLink) {
      route(*channel, {opening.group, Frame::kLink, encode(opening.link), Fd(), std::move(caller.socket)});
    } else {
      deliver(*channel, channel->resume(opening, std::move(caller.socket)));
    }
  }
  if (!shortage) return;
  for (auto& [key, group] : groups_) group->on_shortage(shortage);
}

void Switchboard::deliver(Channel& channel, Channel::News news) {
  for (Message& message : news.messages) route(channel, std::move(message));
  if (!news.contact_changed && !news.reset) return;
  for (auto& [key, group] : groups_) group->on_contact(channel, news.reset);
}

void Switchboard::route(const Channel& channel, Message message) {
  const auto found = groups_.find(message.group);
  if (found != groups_.end()) found->second->on_message(channel, std::move(message));
}

void Switchboard::each_channel(const std::function<void(Channel&)>& visit) {
  for (auto& [id, weak] : channels_) {
    if (const auto channel = weak.lock()) visit(*channel);
  }
}

}  // namespace aiocoll
