#include "transport/local_socket.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace torch_pjrt::transport {
namespace {

Descriptor new_socket() {
  return Descriptor(
      checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
}

// Calls bind or connect.
int with_address(decltype(&::connect) call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      ("torch-pjrt/" + name).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

ucred credentials_behind(const Descriptor& socket) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  checked(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size), "getsockopt");
  return credentials;
}

struct FileMessage {
  explicit FileMessage(int64_t& label) : data{&label, sizeof(label)} {
    header = {.msg_iov = &data,
              .msg_iovlen = 1,
              .msg_control = control.data(),
              .msg_controllen = control.size()};
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor listen_locally(const std::string& name) {
  Descriptor listener = new_socket();
  checked(with_address(&bind, listener, name), "bind");
  checked(listen(listener.get(), SOMAXCONN), "listen");
  return listener;
}

Descriptor connect_locally(const std::string& name) {
  Descriptor socket = new_socket();
  const bool reached = with_address(&::connect, socket, name) == 0;
  return reached && credentials_behind(socket).uid == geteuid() ? std::move(socket) : Descriptor();
}

Descriptor accept_locally(const Descriptor& listener) {
  while (true) {
    Descriptor socket(checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"));
    if (credentials_behind(socket).uid == geteuid()) return socket;
  }
}

pid_t process_id_behind(const Descriptor& socket) { return credentials_behind(socket).pid; }

Descriptor process_behind(const Descriptor& socket) {
  return Descriptor(static_cast<int>(syscall(SYS_pidfd_open, process_id_behind(socket), 0)));
}

void send_file(const Descriptor& socket, int64_t label, const Descriptor& file) {
  FileMessage message(label);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = file.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  checked(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL), "sendmsg");
}

Descriptor receive_file(const Descriptor& socket, int64_t& label) {
  FileMessage message(label);
  const ssize_t count = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  int number = -1;
  if (rights != nullptr) std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
  return Descriptor(number);
}

}  // namespace torch_pjrt::transport
