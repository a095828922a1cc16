// Where keys and values lie: ranges of them, pages, and the address of a row.
#pragma once

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

namespace surekern::detail {

/// Rows [begin, end) of k and v. Empty if `end` is not above `begin`.
template <class Int>
struct KeyRange {
  Int begin, end;

  SUREKERN_HOST_DEVICE bool empty() const { return end <= begin; }
  SUREKERN_HOST_DEVICE bool holds(Int key) const { return key >= begin && key < end; }
  SUREKERN_HOST_DEVICE bool covers(KeyRange other) const { return begin <= other.begin && end >= other.end; }
  SUREKERN_HOST_DEVICE KeyRange shifted(Int by) const { return {begin + by, end + by}; }
  SUREKERN_HOST_DEVICE KeyRange within(KeyRange other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

/// Each sequence's pages in a cache of (pages, page size, heads, head size). False for a dense array.
struct PageTable {
  Strided<2> entries;
  int64_t pages = 0, page_size = 0;

  PageTable() = default;
  PageTable(const Array& table, const Array& cache)
      : entries(table), pages(cache.shape[0]), page_size(cache.shape[1]) {}

  SUREKERN_HOST_DEVICE explicit operator bool() const { return page_size > 0; }
  SUREKERN_HOST_DEVICE bool is_page(int64_t entry) const { return uint64_t(entry) < uint64_t(pages); }

  /// Of an entry that is a page under 2^31. Its low word serves for either type, with no branch to wait at.
  SUREKERN_HOST_DEVICE int checked_page(int64_t index, int64_t place) const {
    return entries
        .at<const int32_t>()[entries.offset(index, place) * (entries.dtype == DType::int64 ? 2 : 1)];
  }

  /// The place in a sequence's row of an entry that holds one of `keys` and is no page, or -1. Each of
  /// `threads` threads looks at its share.
  SUREKERN_HOST_DEVICE int64_t find_bad_entry(int64_t index, KeyRange<int64_t> keys, int thread = 0,
                                              int threads = 1) const {
    if (keys.empty()) return -1;
    int64_t bad = -1;
    const int64_t first = divide(keys.begin, page_size).quotient;
    for (int64_t place = divide(keys.end - 1, page_size).quotient - thread; place >= first;
         place -= threads) {
      if (!is_page(entries.integer(index, place))) bad = place;
    }
    return bad;
  }
};

/// One head of one sequence in an array whose rows lie at one stride.
template <class T>
class DenseRows {
 public:
  SUREKERN_HOST_DEVICE DenseRows(const Strided<4>& array, int64_t index, int64_t head)
      : first_(array.at<const T>(index, 0, head)), array_(array) {}

  SUREKERN_HOST_DEVICE const T* row(int64_t number) const { return first_ + number * row_stride(); }
  SUREKERN_HOST_DEVICE int64_t row_stride() const { return array_.strides[1]; }
  SUREKERN_HOST_DEVICE int64_t column_stride() const { return array_.strides[3]; }

 private:
  const T* first_;
  const Strided<4>& array_;
};

/// The same in any cache, paged or dense. Only rows whose pages have been checked may be asked for.
template <class Stored>
struct CacheRows {
  const Strided<4>& array;
  const PageTable& table;
  int64_t index, head;

  SUREKERN_HOST_DEVICE Stored* row(int64_t key) const {
    if (!table) return array.at<Stored>(index, key, head);
    const Division place = divide(key, table.page_size);
    return array.at<Stored>(table.entries.integer(index, place.quotient), place.remainder, head);
  }
  SUREKERN_HOST_DEVICE int64_t column_stride() const { return array.strides[3]; }
};

/// Calls `body(Type<Stored>{})` with the type of a cache's elements.
SUREKERN_EITHER_SIDE
template <class T, class Body>
SUREKERN_HOST_DEVICE auto dispatch_stored(DType dtype, Body body) {
  return dtype == DType::float8_e4m3fn ? body(Type<Float8>{}) : body(Type<T>{});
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

/// `values` is the array whose type a cache has unless it is float8.
inline Status check_shapes(const PagedCache& cache, const char* values_name, const Array& values,
                           int64_t sequences) {
  for (const Array* each : {&cache.k, &cache.v}) {
    const char* name = each == &cache.k ? "k_cache" : "v_cache";
    const Array& array = *each;
    SUREKERN_TRY(check_given(name, array));
    if (array.dtype != values.dtype && array.dtype != DType::float8_e4m3fn) {
      return wrong_type(name, " is ", array.dtype, ", but must be float8_e4m3fn or ", values_name,
                        "'s type, ", values.dtype);
    }
    SUREKERN_TRY(check_axes(name, array, array.rank() == 4 && array.shape[1] >= 1,
                            "(pages, page size, heads, head size), with pages of at least 1"));
  }
  if (cache.v.dtype != cache.k.dtype)
    return wrong_type("v_cache is ", cache.v.dtype, ", but k_cache is ", cache.k.dtype);
  if (without_last(cache.v.shape) != without_last(cache.k.shape)) {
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
  if (double(table.shape[1]) * double(cache.k.shape[1]) > 0x1p56) {
    return wrong_value("page_table has shape ", table.shape, ", but no memory can hold so many pages of ",
                       cache.k.shape[1]);
  }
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
inline Status check_pages(const PageTable& table, int64_t index, KeyRange<int64_t> keys) {
  const int64_t place = table.find_bad_entry(index, keys);
  if (place < 0) return {};
  return wrong_value("page_table[", index, ", ", place, "] is ", table.entries.integer(index, place),
                     ", but must be at least 0 and under the cache's number of pages, ", table.pages);
}

}  // namespace surekern::detail
