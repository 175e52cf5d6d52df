#pragma once

#include "distributed/route.h"

namespace torch_pjrt::distributed {

class HostRoute : public Route {
 public:
  explicit HostRoute(Group group) : group_(std::move(group)) {}

  Nodes collective(const transport::Collective& collective, const Arrays& arrays) override;
  Nodes send(int64_t peer, DType dtype, const Arrays& arrays) override;
  Nodes receive(int64_t peer, DType dtype, const Arrays& arrays) override;

 protected:
  using Pack = std::function<hlo::Op(hlo::Builder&, const hlo::Ops&)>;
  using Unpack = std::function<hlo::Ops(hlo::Op, const Parts&)>;

  // `middle` is standalone, from one array to one array, and may lack either.
  Nodes around(ir::Primitive middle, const Arrays& arrays, Pack pack, Unpack unpack) const;
  const Group& group() const { return group_; }

 private:
  Group group_;
};

}  // namespace torch_pjrt::distributed
