#pragma once

#include <cstddef>
#include <vector>

#include "client/backends/device/device_key.h"
#include "gradkv/v1/peers.pb.h"

namespace gradkv {

inline Rows ToRows(const v1::PeerMessage::Rows& rows) {
  return {
      rows.first(), rows.width(), {rows.ids().data(), static_cast<std::size_t>(rows.ids_size())}};
}

// The rows of a call that one rank has a part of, which is all that travels to it or from it.
struct RowSelection {
  // A lone row may be a whole array, so it is cut to the range.
  RowSelection(KeyId key, const Rows& all, DeviceKey::Range range) {
    rows.set_key(static_cast<std::uint32_t>(key));
    rows.set_first(all.first);
    rows.set_width(all.width);
    ForEachRun(all, range.first, range.second, [&](const Run& run) {
      if (all.ids.size() > 1) {
        rows.add_ids(all.ids[run.position / all.width]);
        return positions.push_back(run.position / all.width * all.width);
      }
      rows.set_first(range.first + run.begin);
      rows.set_width(run.size);
      rows.add_ids(0);
      positions.push_back(run.position);
    });
  }

  v1::PeerMessage::Rows rows;
  std::vector<std::size_t> positions;  // Where each begins, among the elements of all the rows.
};

}  // namespace gradkv
