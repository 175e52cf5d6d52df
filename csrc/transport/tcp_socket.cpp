#include "transport/tcp_socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/random.h>

#include <array>
#include <climits>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "transport/collective.h"

namespace torch_pjrt::transport {
namespace {

using Endpoints = std::vector<sockaddr_in6>;

void add_if_internet(Endpoints& endpoints, const sockaddr* given) {
  if (given == nullptr || (given->sa_family != AF_INET && given->sa_family != AF_INET6)) return;
  std::memcpy(&endpoints.emplace_back(), given,
              given->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
}

Endpoints endpoints_of_interface(std::string_view name) {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  Endpoints found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_name == name) add_if_internet(found, each->ifa_addr);
  }
  return found;
}

Endpoints endpoints_of_host() {
  std::array<char, HOST_NAME_MAX + 1> own{};
  checked(gethostname(own.data(), own.size()), "gethostname");
  Endpoints found;
  for (const char* host : std::array<const char*, 2>{own.data(), "127.0.0.1"}) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* first = nullptr;
    if (getaddrinfo(host, nullptr, &hints, &first) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
    for (const addrinfo* each = first; each != nullptr; each = each->ai_next)
      add_if_internet(found, each->ai_addr);
  }
  return found;
}

// None if it cannot be had. What a listener accepts inherits the option.
Descriptor tcp_socket_for(const sockaddr_in6& endpoint) {
  Descriptor made(socket(endpoint.sin6_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  if (made) setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
  return made;
}

Listener listen_on_first(const Endpoints& endpoints, std::string_view place) {
  const char* cause = "it has no address";
  for (sockaddr_in6 own : endpoints) {
    Descriptor socket = tcp_socket_for(own);
    auto* const generic = reinterpret_cast<sockaddr*>(&own);
    socklen_t size = sizeof(own);
    if (!socket || bind(socket.get(), generic, size) != 0) {
      cause = std::strerror(errno);
      continue;
    }
    checked(listen(socket.get(), SOMAXCONN), "listen");
    checked(getsockname(socket.get(), generic, &size), "getsockname");
    uint64_t secret = 0;
    checked(getentropy(&secret, sizeof(secret)), "getentropy");
    return {std::move(socket), {own, secret}};
  }
  throw Error(str_cat("cannot listen for other hosts on ", place, ": ", cause,
                      ". GLOO_SOCKET_IFNAME chooses the interface"));
}

}  // namespace

Listener listen_on_interface(const std::string& name) {
  if (name.empty()) return listen_on_first(endpoints_of_host(), "this host");
  return listen_on_first(endpoints_of_interface(name), str_cat("interface '", name, "'"));
}

Listener listen_facing(const Address& other) {
  // Connecting a datagram socket sends nothing, but chooses a route.
  sockaddr_in6 own = other.endpoint;
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof(own);
  const Descriptor trial(checked(socket(own.sin6_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket"));
  checked(connect(trial.get(), generic, size), "finding a route to another host");
  checked(getsockname(trial.get(), generic, &size), "getsockname");
  own.sin6_port = 0;  // Where a sockaddr_in has it too.
  return listen_on_first({own}, "this host");
}

bool is_loopback(const Address& address) {
  if (address.endpoint.sin6_family == AF_INET6)
    return IN6_IS_ADDR_LOOPBACK(&address.endpoint.sin6_addr);
  sockaddr_in shorter{};
  std::memcpy(&shorter, &address.endpoint, sizeof(shorter));
  return ntohl(shorter.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

Descriptor accept_from(const Listener& listener) {
  const int socket = accept4(listener.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  // Other errors are those of one connection, which is then gone.
  if (socket < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM))
    checked(socket, "accept");
  return Descriptor(socket);
}

Descriptor connect_to(const Address& address, int& error) {
  Descriptor socket = tcp_socket_for(address.endpoint);
  checked(socket.get(), "socket");
  const auto* const generic = reinterpret_cast<const sockaddr*>(&address.endpoint);
  const bool has_begun =
      connect(socket.get(), generic, sizeof(address.endpoint)) == 0 || errno == EINPROGRESS;
  error = has_begun ? 0 : errno;
  return socket;
}

void shut_down(Descriptor& socket) {
  if (socket) shutdown(socket.get(), SHUT_RDWR);
  socket = Descriptor();
}

}  // namespace torch_pjrt::transport
