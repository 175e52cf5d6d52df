// TCP sockets that never block.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>

#include "transport/descriptor.h"

namespace torch_pjrt::transport {

// Where a rank listens. It is passed around as bytes.
struct Address {
  // Or a sockaddr_in.
  sockaddr_in6 endpoint;
  // A caller must know it, since another process may have the port by now.
  uint64_t secret;
};

struct Listener {
  Descriptor socket;
  Address address;
};

// No name stands for the one that has the host's name, or else the loopback.
Listener listen_on_interface(const std::string& name);
// On the interface through which that address is reached.
Listener listen_facing(const Address& other);
bool is_loopback(const Address& address);
// None if no connection is waiting.
Descriptor accept_from(const Listener& listener);
// Sets `error` if it fails at once. Else the first read or write reports a failure.
Descriptor connect_to(const Address& address, int& error);
// Closes it for forked children too, which have copies.
void shut_down(Descriptor& socket);

}  // namespace torch_pjrt::transport
