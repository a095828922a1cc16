// The checks that attention and append_kv share: of heads, and of a paged cache.
#pragma once

#include "surekern/core/call.h"
#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

struct Function {
  const char* name;
  bool packed = false, paged = false;
};

inline Status check_head_size(const char* name, const Array& array) {
  if (array.shape.back() >= 1 && array.shape.back() <= kMaxHeadSize) return {};
  return wrong_value(name, " has shape ", array.shape, ", but its head size must be from 1 to ",
                     kMaxHeadSize);
}

inline Status check_heads(const char* name, const Array& array, const char* model_name, const Array& model,
                          bool packed) {
  SUREKERN_TRY(check_given(name, array));
  SUREKERN_TRY(check_float(name, array));
  SUREKERN_TRY(check_same_type(name, array, model_name, model));
  SUREKERN_TRY(check_axes(name, array, array.rank() == (packed ? 3 : 4),
                          packed ? "(tokens, heads, head size)" : "(batch, length, heads, head size)"));
  return check_head_size(name, array);
}

inline Status check_leading_axes(const Array& k, const Array& v) {
  if (without_last(v.shape) == without_last(k.shape)) return {};
  return wrong_value("v has shape ", v.shape, ", but k's leading axes are ", without_last(k.shape));
}

/// The arguments that paged_attention and append_kv share.
struct PagedCache {
  const Array &k, &v, &page_table, &kv_lens;
  const PerRow<float>&k_scale, &v_scale;

  int64_t capacity() const { return page_table.shape[1] * k.shape[1]; }
};

inline Status check_cache_scale(const char* name, const PerRow<float>& scale, const Array& cache) {
  if (!scale.given) return {};
  if (cache.dtype != DType::float8_e4m3fn)
    return wrong_value(name, " is given, but the cache is ", cache.dtype, ", not float8");
  const Array& array = scale.array;
  SUREKERN_TRY(check_type(name, array, array.dtype == DType::float32, "float32"));
  if (!array || (array.rank() <= 1 && count_of(array.shape) == 1) || array.shape == Dims{cache.shape[2]})
    return {};
  return wrong_value(name, " has shape ", array.shape, ", but the cache has ", cache.shape[2], " heads");
}

inline Status check_capacity(const Array& table, const Array& cache) {
  if (double(table.shape[1]) * double(cache.shape[1]) <= 0x1p56) return {};
  return wrong_value("page_table has shape ", table.shape, ", but no memory can hold so many pages of ",
                     cache.shape[1]);
}

/// `values` is the array whose type a cache has unless it is float8. `cache.v` may be left out.
inline Status check_shapes(const PagedCache& cache, const char* values_name, const Array& values,
                           int64_t sequences) {
  for (const Array* each : {&cache.k, &cache.v}) {
    const char* name = each == &cache.k ? "k_cache" : "v_cache";
    const Array& array = *each;
    if (each == &cache.v && !array) continue;
    SUREKERN_TRY(check_given(name, array));
    if (array.dtype != values.dtype && array.dtype != DType::float8_e4m3fn) {
      return wrong_type(name, " is ", array.dtype, ", but must be float8_e4m3fn or ", values_name,
                        "'s type, ", values.dtype);
    }
    SUREKERN_TRY(check_axes(name, array, array.rank() == 4 && array.shape[1] >= 1,
                            "(pages, page size, heads, head size), with pages of at least 1"));
  }
  if (cache.v && cache.v.dtype != cache.k.dtype)
    return wrong_type("v_cache is ", cache.v.dtype, ", but k_cache is ", cache.k.dtype);
  if (cache.v && without_last(cache.v.shape) != without_last(cache.k.shape)) {
    return wrong_value("v_cache has shape ", cache.v.shape, ", but k_cache's leading axes are ",
                       without_last(cache.k.shape));
  }
  const Array& table = cache.page_table;
  SUREKERN_TRY(check_given("page_table", table));
  SUREKERN_TRY(check_integer("page_table", table));
  if (table.rank() != 2 || table.shape[0] != sequences) {
    return wrong_value("page_table has shape ", table.shape, ", but must be (", sequences,
                       ", max pages): a row for each sequence");
  }
  SUREKERN_TRY(check_capacity(table, cache.k));
  SUREKERN_TRY(check_given("kv_lens", cache.kv_lens));
  SUREKERN_TRY(check_integer_a_sequence("kv_lens", cache.kv_lens, sequences));
  SUREKERN_TRY(check_cache_scale("k_scale", cache.k_scale, cache.k));
  return check_cache_scale("v_scale", cache.v_scale, cache.v);
}

/// What can be checked without knowing which keys are used.
template <class OnHost>
Status check_values(const PagedCache& cache, OnHost on_host) {
  const auto accepts = [&](int64_t length) { return length >= 0 && length <= cache.capacity(); };
  SUREKERN_TRY(check_each<int64_t>("kv_lens", on_host(cache.kv_lens), accepts,
                                   "from 0 to what a row of page_table holds, ", cache.capacity()));
  SUREKERN_TRY(check_scale("k_scale", cache.k_scale, on_host(cache.k_scale.array)));
  return check_scale("v_scale", cache.v_scale, on_host(cache.v_scale.array));
}

/// For a table in host memory.
inline Status check_pages(const PageTable& table, int64_t index, Interval<int64_t> keys) {
  const int64_t place = table.find_bad_entry(index, keys);
  if (place < 0) return {};
  return wrong_value("page_table[", index, ", ", place, "] is ", table.entries.integer(index, place),
                     ", but must be at least 0 and under the cache's number of pages, ", table.pages);
}

}  // namespace surekern::detail::fmha
