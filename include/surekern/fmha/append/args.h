// The arguments of append_kv, their checks, and the form in which kernels get them.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "surekern/fmha/checks.h"
#include "surekern/fmha/problem.h"

namespace surekern {

/// `T` is the type of k and v, as for NormArgs. The caches, the table, the lengths and the scales are as in
/// AttentionArgs.
template <class T = void>
struct AppendKvArgs {
  View<const T> k;  ///< (batch, L, Hk, D), or with cu_seqlens (tokens, Hk, D)
  View<const T> v;  ///< The same with Dv. For a latent cache, it is left out, as is v_cache.
  AnyOutput k_cache, v_cache;
  AnyInput page_table;
  AnyInput kv_lens;     ///< (batch). They count the new tokens too, which go last. 0 is padding.
  AnyInput cu_seqlens;  ///< Optional: (batch + 1), rising from 0.
  PerRow<float> k_scale, v_scale;
};

namespace detail::fmha {

inline constexpr Function kAppendKv{"append_kv"};

template <class T, class Visit>
void for_each_field(const AppendKvArgs<T>& args, Function, Visit visit) {
  visit(input("k"), args.k);
  visit(input("v"), args.v);
  visit(updated("k_cache"), args.k_cache);
  visit(updated("v_cache"), args.v_cache);
  visit(integers("page_table"), args.page_table);
  visit(integers("kv_lens"), args.kv_lens);
  visit(integers("cu_seqlens"), args.cu_seqlens);
  visit(input("k_scale").or_none(), args.k_scale);
  visit(input("v_scale").or_none(), args.v_scale);
}

/// Packed arrays have a batch axis of size 1 here.
struct AppendProblem {
  Strided<4> news[2], caches[2];  // of keys, and of values
  Scale scales[2];
  int sizes[2];  // the second is 0 for a latent cache
  PageTable pages;
  Packing packing;
  Strided<1> kv_lens;
  int64_t batch, length, heads, capacity;

  SUREKERN_HOST_DEVICE int arrays() const { return sizes[1] > 0 ? 2 : 1; }

  /// Where a sequence's new tokens are, and where they go.
  struct Tokens {
    int64_t index, first_row;
    Interval<int64_t> keys;  ///< Empty for padding, or a length out of range.
  };

  SUREKERN_HOST_DEVICE int64_t count(int64_t number) const {
    return packing ? packing.bound(number + 1) - packing.bound(number) : length;
  }

  SUREKERN_HOST_DEVICE Tokens tokens(int64_t number) const {
    const int64_t end = kv_lens.integer(number), news = count(number);
    if (end > capacity || end < news || news <= 0) return {number, 0, {}};
    return {number, packing ? packing.bound(number) : 0, {end - news, end}};
  }

  /// Of `tile_rows` tokens of one sequence, some of which have none.
  int64_t tiles(int tile_rows) const {
    return packing ? packing.tiles(tile_rows) : batch * ceil_div<int64_t>(length, tile_rows);
  }

  SUREKERN_HOST_DEVICE Packing::Place place(int64_t tile, int tile_rows) const {
    if (packing) return packing.place(tile, tile_rows);
    const Division split = divide(tile, ceil_div<int64_t>(length, tile_rows));
    return {split.quotient, split.remainder};
  }
};

template <class T>
PagedCache cache_of(const AppendKvArgs<T>& args) {
  return {args.k_cache, args.v_cache, args.page_table, args.kv_lens, args.k_scale, args.v_scale};
}

template <class T>
Status check_shapes(const AppendKvArgs<T>& args, Function) {
  const bool packed = bool(args.cu_seqlens);
  SUREKERN_TRY(check_heads("k", args.k, "k", args.k, packed));
  if (args.v || args.v_cache) {
    SUREKERN_TRY(check_heads("v", args.v, "k", args.k, packed));
    SUREKERN_TRY(check_leading_axes(args.k, args.v));
    SUREKERN_TRY(check_given("v_cache", args.v_cache));
  } else if (args.v_scale.given) {
    return wrong_value("v_scale is given, but v is not");
  }
  SUREKERN_TRY(check_offsets_shape("cu_seqlens", args.cu_seqlens));
  SUREKERN_TRY(
      check_shapes(cache_of(args), "k", args.k, packed ? args.cu_seqlens.shape[0] - 1 : args.k.shape[0]));
  const auto check_fit = [](const char* name, const Array& news, const Array& cache) -> Status {
    const Dims shape = padded_shape(news.shape);
    if (shape[2] == cache.shape[2] && shape[3] == cache.shape[3]) return {};
    return wrong_value(name, "_cache has shape ", cache.shape, ", but ", name, "'s heads and head size are ",
                       Dims{shape[2], shape[3]});
  };
  SUREKERN_TRY(check_fit("k", args.k, args.k_cache));
  return args.v ? check_fit("v", args.v, args.v_cache) : Status{};
}

template <class T>
AppendProblem describe_problem(const AppendKvArgs<T>& args) {
  const Dims shape = padded_shape(args.k.shape);
  return {{Strided<4>(args.k), Strided<4>(args.v)},
          {Strided<4>(args.k_cache), Strided<4>(args.v_cache)},
          {Scale(args.k_scale), Scale(args.v_scale)},
          {int(shape[3]), args.v ? int(args.v.shape.back()) : 0},
          PageTable(args.page_table, args.k_cache),
          Packing(args.cu_seqlens, shape[1]),
          Strided<1>(args.kv_lens),
          args.page_table.shape[0],
          shape[1],
          shape[2],
          cache_of(args).capacity()};
}

/// No two new tokens go to one slot. The table, the lengths and the offsets are in host memory, and in range.
inline Status check_slot_owners(const AppendProblem& problem) {
  struct Run {
    int64_t page, begin, end, number, place;
  };
  std::vector<Run> runs;
  const int64_t size = problem.pages.page_size;
  for (int64_t number = 0; number < problem.batch; ++number) {
    const Interval<int64_t> keys = problem.tokens(number).keys;
    for (int64_t place = keys.begin / size; !keys.empty() && place * size < keys.end; ++place) {
      const Interval<int64_t> slots = keys.shifted(-place * size).within({0, size});
      runs.push_back({problem.pages.entries.integer(number, place), slots.begin, slots.end, number, place});
    }
  }
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
    return std::tie(a.page, a.begin, a.number, a.place) < std::tie(b.page, b.begin, b.number, b.place);
  });
  const auto clash = std::adjacent_find(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
    return a.page == b.page && b.begin < a.end;
  });
  if (clash == runs.end()) return {};
  return wrong_value("page_table[", clash[0].number, ", ", clash[0].place, "] and page_table[",
                     clash[1].number, ", ", clash[1].place, "] both put a new token in slot ", clash[1].begin,
                     " of page ", clash[1].page, ", but a slot that is written belongs to one token");
}

template <class T, class OnHost>
Status check_values(const AppendKvArgs<T>& args, Function, OnHost on_host) {
  SUREKERN_TRY(check_values(cache_of(args), on_host));
  const Array offsets = on_host(args.cu_seqlens), lengths = on_host(args.kv_lens),
              table = on_host(args.page_table);
  SUREKERN_TRY(check_offsets("cu_seqlens", offsets, "k", args.k.shape[0]));
  if (!lengths || (args.cu_seqlens && !offsets)) return {};

  AppendProblem problem = describe_problem(args);
  problem.packing = Packing(offsets, problem.length);
  problem.kv_lens = Strided<1>(lengths);
  if (table) problem.pages = PageTable(table, args.k_cache);
  for (int64_t number = 0; number < problem.batch; ++number) {
    const int64_t length = problem.kv_lens.integer(number);
    if (length != 0 && length < problem.count(number)) {
      return wrong_value("kv_lens[", number, "] is ", length, ", but must be 0 or count the ",
                         problem.count(number), " new tokens too");
    }
    if (table) SUREKERN_TRY(check_pages(problem.pages, number, problem.tokens(number).keys));
  }
  return table ? check_slot_owners(problem) : Status{};
}

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{},
/// Type<Stored>{})`.
template <class T, class Device, class Run>
Status run_checked(const AppendKvArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kAppendKv, device, [&]() -> Status {
    if (args.k.empty()) return {};
    const AppendProblem problem = describe_problem(args);
    return dispatch_float<T>(args.k.dtype, [&](auto type) {
      return dispatch_stored<typename decltype(type)::type>(
          args.k_cache.dtype, [&](auto stored) { return run(problem, type, stored); });
    });
  });
}

}  // namespace detail::fmha
}  // namespace surekern
