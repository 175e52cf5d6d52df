// Communication as nodes of a program: calls through the FFI into the transport.
//
// XLA orders custom calls by their data alone, so each takes a small array from the one before.
// A collective is a start call, which never blocks, and a finish call just before its first use.
#pragma once

#include "graph/template.h"
#include "transport/engine.h"

namespace torch_pjrt::distributed {

transport::Engine& engine();

// A node's operands are joined into one flat array, and its results are split from one.
struct Arrays {
  std::vector<graph::Geometry> operands;
  std::vector<graph::Geometry> results;
};

graph::TemplatePtr collective_template(transport::GroupId group, int64_t rank,
                                       const transport::Collective& collective, Arrays arrays);
// Its scalar is the tag.
graph::TemplatePtr send_template(transport::GroupId group, int64_t peer, DType dtype,
                                 Arrays arrays);
// Its scalars are the tag and the message's number.
graph::TemplatePtr receive_template(transport::GroupId group, int64_t peer, DType dtype,
                                    Arrays arrays);

}  // namespace torch_pjrt::distributed
