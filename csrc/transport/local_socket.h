// Unix sockets in the abstract namespace, which leaves no file, between processes of one user.
#pragma once

#include <string>

#include "transport/descriptor.h"

namespace torch_pjrt::transport {

Descriptor listen_locally(const std::string& name);
// None if nobody on this host listens under that name.
Descriptor connect_locally(const std::string& name);
// Takes a connection that is already waiting.
Descriptor accept_locally(const Descriptor& listener);
// Zero for a process that this one cannot see.
pid_t process_id_behind(const Descriptor& socket);
// A pidfd for the other end, or none where the kernel gives none.
Descriptor process_behind(const Descriptor& socket);

void send_file(const Descriptor& socket, int64_t label, const Descriptor& file);
// None if the connection closed without sending one.
Descriptor receive_file(const Descriptor& socket, int64_t& label);

}  // namespace torch_pjrt::transport
