// How a group's xla tensors get from rank to rank. There are three ways, and the plugin decides.
#pragma once

#include "distributed/arrays.h"
#include "distributed/group.h"
#include "ir/primitive.h"

namespace torch_pjrt::distributed {

// A call as nodes. The first has the call's operands and the last its results; each other one
// takes the one array that the node before it gives. Just one has the effect, and the scalars.
using Nodes = std::vector<ir::Primitive>;

class Route {
 public:
  virtual ~Route() = default;

  virtual Nodes collective(const transport::Collective& collective, const Arrays& arrays) = 0;
  // Its scalar is the tag.
  virtual Nodes send(int64_t peer, DType dtype, const Arrays& arrays) = 0;
  // Its scalars are the tag and the message's number.
  virtual Nodes receive(int64_t peer, DType dtype, const Arrays& arrays) = 0;
};

// Inside the program, as calls through the FFI into the transport. For the first device only. Each
// node has the group's id as a last scalar.
std::unique_ptr<Route> ffi_route(const Group& group);
// Between stages: to the host, through the transport, and back. Any plugin can do that.
std::unique_ptr<Route> route_through_host(const Group& group);
// Between stages, as the plugin's own collectives. Messages go through the host.
std::unique_ptr<Route> native_route(const Group& group);

}  // namespace torch_pjrt::distributed
