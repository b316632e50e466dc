// Integer, bit and predicate instructions, and moves.
#include <limits>

#include "lanewise.h"

namespace {

template <class T>
Action compare(const Instruction& i, Relation r) {
  return lanewise(i, [r](T a, T b) { return r(a, b); });
}

// Instructions that ignore the sign. `U` has 32 bits for narrower types too: readers drop the upper ones.
template <class U>
Action signless(const Instruction& i) {
  const std::string& n = i.name;
  if (!i.only("lo")) return {};
  if (n == "mov") return lanewise(i, [](U a) { return a; });
  if (n == "add") return lanewise(i, [](U a, U b) { return a + b; });
  if (n == "sub") return lanewise(i, [](U a, U b) { return a - b; });
  if (n == "mul") return lanewise(i, [](U a, U b) { return a * b; });
  if (n == "mad") return lanewise(i, [](U a, U b, U c) { return a * b + c; });
  if (n == "neg") return lanewise(i, [](U a) { return -a; });
  if (n == "and") return lanewise(i, [](U a, U b) { return a & b; });
  if (n == "or") return lanewise(i, [](U a, U b) { return a | b; });
  if (n == "xor") return lanewise(i, [](U a, U b) { return a ^ b; });
  if (n == "not") return lanewise(i, [](U a) { return ~a; });
  if (n == "shl") return lanewise(i, [](U a, u32 by) { return by < 8 * sizeof(U) ? a << by : 0; });
  if (n == "selp") return lanewise(i, [](U a, U b, u32 c) { return c & 1 ? a : b; });
  return {};
}

// `W` is twice as wide as `T`.
template <class T, class W>
Action signed_or_not(const Instruction& i) {
  constexpr u32 BITS = 8 * sizeof(T);
  const std::string& n = i.name;
  if (n == "setp" || n == "set") return comparison(i, compare<T>);
  if (!i.only("wide hi relu")) return {};
  T floor = i.has("relu") ? 0 : std::numeric_limits<T>::min();
  if (n == "min") return lanewise(i, [floor](T a, T b) { return std::max(std::min(a, b), floor); });
  if (n == "max") return lanewise(i, [floor](T a, T b) { return std::max(std::max(a, b), floor); });
  if (n == "shr") return lanewise(i, [](T a, u32 by) -> T { return by < BITS ? a >> by : -T(a < 0); });
  if constexpr (BITS < 64) {
    if (n == "mul" && i.has("wide")) return lanewise(i, [](T a, T b) -> W { return W(a) * b; });
    if (n == "mad" && i.has("wide")) return lanewise(i, [](T a, T b, W c) -> W { return W(a) * b + c; });
  }
  if ((n == "mul" || n == "mad") && i.has("hi"))
    return scalar(i, [](u64 a, u64 b, u64 c, u64) { return u64(W(T(a)) * T(b) >> BITS) + c; });
  // A GPU does not trap on a divisor of zero, and PTX leaves the result open.
  if (n == "div") return scalar(i, [](T a, T b, u64, u64) { return b ? u64(W(a) / b) : ~u64(); });
  if (n == "rem") return scalar(i, [](T a, T b, u64, u64) { return b ? u64(W(a) % b) : ~u64(); });
  return {};
}

u64 low_bits(u64 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(); }

Action bit_fields(const Instruction& i) {
  const std::string& n = i.name;
  Type type = i.types[0];
  u64 bits = type.bits, all = low_bits(bits);
  if (!i.only("l r wrap clamp shiftamt sat")) return {};
  if (n == "abs") return scalar(i, [=](u64 a, u64, u64, u64) { return extend(a, type) < 0 ? -a : a; });
  if (n == "cnot") return scalar(i, [=](u64 a, u64, u64, u64) { return !(a & all); });
  if (n == "popc") return scalar(i, [=](u64 a, u64, u64, u64) { return std::popcount(a & all); });
  if (n == "clz") return scalar(i, [=](u64 a, u64, u64, u64) { return bits - std::bit_width(a & all); });
  if ((n == "add" || n == "sub") && i.has("sat"))
    return scalar(i, [sign = n == "add" ? 1 : -1](s32 a, s32 b, u64, u64) {
      return std::clamp<s64>(a + s64(b) * sign, INT32_MIN, INT32_MAX);
    });
  if (n == "brev")
    return scalar(i, [=](u64 a, u64, u64, u64) {
      u64 reversed = 0;
      for (u64 k = 0; k < bits; ++k) reversed = reversed << 1 | (a >> k & 1);
      return reversed;
    });
  if (n == "bfind")
    return scalar(i, [=, as_shift = i.has("shiftamt")](u64 a, u64, u64, u64) -> u64 {
      u64 width = std::bit_width((type.kind == 's' && extend(a, type) < 0 ? ~a : a) & all);
      return !width ? ALL : as_shift ? bits - width : width - 1;
    });
  if (n == "bfe")
    return scalar(i, [=](u64 a, u8 at, u8 length, u64) -> u64 {
      if (!length) return 0;
      u64 kept = at < bits ? low_bits(std::min<u64>(length, bits - at)) : 0;
      bool negative = type.kind == 's' && a >> std::min<u64>(at + length - 1, bits - 1) & 1;
      return (a >> (at & 63) & kept) | (negative ? ~kept : 0);
    });
  if (n == "bfi")
    return scalar(i, [=](u64 a, u64 b, u8 at, u8 length) {
      u64 field = at < bits ? low_bits(length) << at : 0;
      return (b & ~field) | (a << (at & 63) & field);
    });
  auto amount = [clamps = i.has("clamp")](u32 x) { return clamps ? std::min(x, 32u) : x & 31; };
  if (n == "bmsk")
    return scalar(i, [=](u32 at, u32 length, u64, u64) { return low_bits(amount(length)) << amount(at); });
  if (n == "szext")
    return scalar(i, [=](u32 a, u32 width, u64, u64) {
      return amount(width) ? extend(a, {type.kind, int(amount(width))}) : 0;
    });
  if (n == "shf")
    return lanewise(i, [=, left = i.has("l")](u32 low, u32 high, u32 by) -> u32 {
      return (u64(high) << 32 | low) >> (left ? 32 - amount(by) : amount(by));
    });
  if (n == "prmt")
    return lanewise(i, [](u32 low, u32 high, u32 choices) {
      u32 word = 0;
      for (int k = 0; k < 4; ++k, choices >>= 4) {
        u32 byte = (choices & 4 ? high : low) >> 8 * (choices & 3) & 255;
        word |= (choices & 8 ? (byte >> 7) * 255 : byte) << 8 * k;
      }
      return word;
    });
  if (n == "lop3")
    return lanewise(i, [](u32 a, u32 b, u32 c, u32 table) {
      u32 word = 0;
      for (int k = 0; k < 8; ++k)
        word |= -(table >> k & 1) & (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
      return word;
    });
  return {};
}

// A move between a register and a vector of its parts.
Action regroup(const Instruction& i) {
  u32 parts = i.operands.size() - 1, bits = i.types[0].bits / parts;
  if (i.results == 1 && parts == 2 && bits == 16)
    return lanewise(i, [](u16 a, u16 b) { return a | u32(b) << 16; });
  if (i.results == 1 && bits == 32) return lanewise(i, [](u32 a, u32 b) { return a | u64(b) << 32; });
  if (i.results == 1)
    return scalar(i, [bits, part = low_bits(bits)](u64 a, u64 b, u64 c, u64 d) {
      return (a & part) | ((b & part) | ((c & part) | (d & part) << bits) << bits) << bits;
    });
  return [parts, bits, o = i.operands](Warp& w, Mask mask) {
    for (u32 k = 0; k < parts; ++k) {
      Row part, &whole = w.rows[o.back().row + k * bits / 32];
      EACH_LANE(l) part[l] = whole[l] >> k * bits % 32;
      w.put(o[k].row, part, mask);
    }
  };
}

// The `min` or `max` of each half of two words.
Action extreme_halves(const Instruction& i) {
  if (!i.only("") || (i.name != "min" && i.name != "max")) return {};
  return lanewise(i, [least = i.name == "min"](u32 a, u32 b) {
    auto choose = [=](u16 x, u16 y) -> u32 { return least ? std::min(x, y) : std::max(x, y); };
    return choose(a, b) | choose(a >> 16, b >> 16) << 16;
  });
}

}  // namespace

Action decode_integer(Instruction& i) {
  if (i.types.empty()) return {};
  Type type = i.types.back();
  bool only_moves = i.name == "mov" || i.name == "selp", is_signed = type.kind == 's';
  if (i.name == "mov" && i.operands.size() > 2) return regroup(i);
  if (type.kind == 'u' && type.bits == 16 && type.count == 2) return extreme_halves(i);
  if (!only_moves && (type.kind == 'f' || type.count > 1)) return {};
  if (Action action = type.bits == 64 ? signless<u64>(i) : signless<u32>(i)) return action;
  Action action = type.bits == 16 ? (is_signed ? signed_or_not<s16, s32> : signed_or_not<u16, u32>)(i)
                  : type.bits == 32
                      ? (is_signed ? signed_or_not<s32, s64> : signed_or_not<u32, u64>)(i)
                      : (is_signed ? signed_or_not<s64, __int128> : signed_or_not<u64, unsigned __int128>)(i);
  return action ? action : bit_fields(i);
}
