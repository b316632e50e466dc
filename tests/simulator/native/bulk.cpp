// TMA. The bytes move at once, and `Races` objects to any use of them by those who have not seen the end.
#include "formats.h"
#include "tensor_map.h"

namespace {

const TensorMap& tensor_map(Warp& w, int lane, u64 address, u32 rank) {
  auto& map = *reinterpret_cast<const TensorMap*>(generic_bytes(w, lane, address, 128, 64));
  if (map.mark != TENSOR_MAP_MARK || map.rank != rank)
    throw Fault{format("there is no tensor map of %u dimensions at %#lx", rank, address), lane};
  return map;
}

// One line of a box, with zeros for what lies outside the tensor.
void read_line(Warp& w, int lane, const TensorMap& map, const s64* start, u32 line, u8* to) {
  std::memset(to, 0, map.box[0] * map.strides[0]);
  s64 first = std::max<s64>(start[0], 0), end = std::min<s64>(start[0] + map.box[0], map.sizes[0]);
  u64 address = map.address + first * map.strides[0];
  for (u32 k = 1; k < map.rank; line /= map.box[k++]) {
    u64 coordinate = start[k] + line % map.box[k];
    if (coordinate >= map.sizes[k]) return;
    address += coordinate * map.strides[k];
  }
  if (s64 size = (end - first) * map.strides[0]; size > 0)
    std::memcpy(to + (first - start[0]) * map.strides[0], global_bytes(w, lane, address, size, 16), size);
}

Action load_box(const Instruction& i, u32 rank) {
  return [rank, o = i.operands](Warp& w, Mask mask) {
    EACH_BIT(l, mask) {
      const TensorMap& map = tensor_map(w, l, w.get(o[1], l), rank);
      u32 to = w.address(o[0], l), pitch = map.box[0] * map.strides[0], lines = 1;
      if (to % 128) throw Fault{format("misaligned box at %u of shared memory", to - SHARED_START), int(l)};
      if (map.span > 16 && pitch != map.span)
        throw Fault{"lines shorter than a swizzle are not simulated", int(l)};
      s64 start[5];
      for (u32 k = 0; k < rank; ++k) start[k] = w.get<s32>(o[2 + k].row, l), lines *= k ? map.box[k] : 1;

      Mbarrier& b = mbarrier_at(w, l, w.address(o[2 + rank], l));
      auto write = w.block->latest[b.agent] = Races::access(w, l, Races::BULK_WRITE, b.agent, b.phase + 1);
      for (u32 line = 0; line < lines; ++line) {
        u8 bytes[256 * 8];
        read_line(w, l, map, start, line, bytes);
        for (u32 k = 0; k < pitch; k += 16) {
          u32 at = swizzled(to + line * pitch + k, map.span);
          std::memcpy(shared_bytes(w, l, at, 16), bytes + k, 16);
          w.block->races.touch_cell(w, (at - SHARED_START) / 16, write, w.clock);
        }
      }
      advance(w, l, b, 0, -s32(lines * pitch), b.agent, b.phase + 1, w.clock);
    }
  };
}

Action load_bytes(const Instruction& i) {
  return [o = i.operands](Warp& w, Mask mask) {
    EACH_BIT(l, mask) {
      u32 to = w.address(o[0], l), size = w.get(o[2], l);
      if (!size || size % 16) throw Fault{format("a bulk copy cannot have %u bytes", size), int(l)};
      const u8* from = global_bytes(w, l, w.address(o[1], l), size, 16);
      Mbarrier& b = mbarrier_at(w, l, w.address(o[3], l));
      auto write = w.block->latest[b.agent] = Races::access(w, l, Races::BULK_WRITE, b.agent, b.phase + 1);
      for (u32 k = 0; k < size; k += 16) {
        std::memcpy(shared_bytes(w, l, to + k, 16), from + k, 16);
        w.block->races.touch_cell(w, (to + k - SHARED_START) / 16, write, w.clock);
      }
      advance(w, l, b, 0, -s32(size), b.agent, b.phase + 1, w.clock);
    }
  };
}

// Groups are counted for the warp, so every lane that sends must also commit and wait.
Action add_to_global(const Instruction& i) {
  return [o = i.operands](Warp& w, Mask mask) {
    Engine& engine = w.engine(Engine::BULK_STORES);
    EACH_BIT(l, mask) {
      u32 from = w.address(o[1], l), size = w.get(o[2], l);
      if (!size || size % 16) throw Fault{format("a bulk copy cannot have %u bytes", size), int(l)};
      auto sums = reinterpret_cast<float*>(global_bytes(w, l, w.address(o[0], l), size, 16));
      auto read = w.block->latest[engine.agent] =
          Races::access(w, l, Races::BULK_READ, engine.agent, engine.epoch);
      for (u32 at = from; at < from + size; at += 16, sums += 4) {
        auto terms = reinterpret_cast<const float*>(shared_bytes(w, l, at, 16));
        w.block->races.touch_cell(w, (at - SHARED_START) / 16, read, w.clock);
        for (u32 k = 0; k < 4; ++k) sums[k] = canonical(flush(flush(sums[k]) + flush(terms[k])));
      }
    }
  };
}

}  // namespace

Action decode_bulk(Instruction& i) {
  if (i.name != "cp" || !i.has("bulk")) return {};
  u32 rank = 1 + i.which({"1d", "2d", "3d", "4d", "5d"});
  if (i.has("prefetch") && rank)
    return [rank, map = i.operands[0]](Warp& w, Mask mask) {
      EACH_BIT(l, mask) tensor_map(w, l, w.get(map, l), rank);
    };
  if (i.has("prefetch"))
    return [o = i.operands](Warp& w, Mask mask) {
      EACH_BIT(l, mask) global_bytes(w, l, w.address(o[0], l), w.get(o[1], l), 16);
    };
  if (rank && i.has("mbarrier::complete_tx::bytes") &&
      i.only(
          "async bulk tensor 1d 2d 3d 4d 5d tile shared shared::cluster global mbarrier::complete_tx::bytes "
          "L2::cache_hint"))
    return load_box(i, rank);
  if (i.has("mbarrier::complete_tx::bytes") &&
      i.only("async bulk shared::cluster global mbarrier::complete_tx::bytes"))
    return load_bytes(i);
  if (i.has("add") && i.only("reduce async bulk global shared bulk_group add") && i.types[0].kind == 'f' &&
      i.types[0].bits == 32)
    return add_to_global(i);
  if (i.only("async bulk commit_group")) return [](Warp& w, Mask) { ++w.engine(Engine::BULK_STORES).epoch; };
  if (i.only("async bulk wait_group read"))
    return [spared = i.operands[0]](Warp& w, Mask) { w.await(Engine::BULK_STORES, w.get(spared, 0)); };
  return {};
}
