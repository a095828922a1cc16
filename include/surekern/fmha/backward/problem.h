// What the gradients of attention are, for every kernel.
//
//   S  = the scores of Q K^T (score.h)      P  = exp(S - lse)
//   dP = dO V^T                             dS = P * (dP - delta), with delta = rowsum(dO * O) - d(lse)
//   dV = P^T dO          dQ = (dS * ds/dx) K          dK = (dS * ds/dx)^T Q
//
// One pass owns tiles of queries and finds dQ. Another owns tiles of keys and finds dK and dV. Each computes
// S and dP again. That takes seven products instead of five, but every sum has one owner, and so one order.
//
// The passes mirror each other, so they are written once, over two pairs of arrays: (Q, dO) and (K, V). A
// pass owns a tile of one pair, and steps through the other's. The product of the pairs' members 0 is Q K^T,
// and that of their members 1 is dP. In the pass that owns keys, all of S, P, dP and dS are transposed.
#pragma once

#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

/// Whose gradients a pass finds. Keys and values are apart where both do not fit in the registers.
///
/// Without tensor cores, a first pass over the queries finds their `terms` from the very weights and products
/// that the others will compute. float32 has no digits to spare for how the forward pass rounded.
enum class Pass { queries, keys_and_values, keys, values, terms };

SUREKERN_HOST_DEVICE constexpr bool owns_keys(Pass pass) {
  return pass != Pass::queries && pass != Pass::terms;
}

/// What the passes need of a query and a head.
struct alignas(16) RowTerms {
  /// +inf for a row without weights, which makes each of them 0.
  float lse = kInfinity;
  /// dO . out, less the gradient of the lse.
  float delta = 0;
  /// Makes the weights sum to 1 after all, where rounding has taken from the lse: a mask of the lowest finite
  /// float leaves nothing of the logarithm. The first pass finds it.
  float share = 1;
  /// What rounding took from delta, without tensor cores. Where one key has nearly all the weight, its
  /// product cancels the rest, and would leave the gradient of the lse with few digits.
  float delta_rest = 0;

  SUREKERN_HOST_DEVICE float weight_of_sink(float sink) const { return sink == lse ? 1 : expf(sink - lse); }

  /// Returns the sum with the sink's weight.
  template <class Number>
  SUREKERN_HOST_DEVICE Number take_sum(Number weights, float sink) {
    const Number sum = weights + weight_of_sink(sink);
    share = sum == 0 ? 0 : float(1 / sum);
    return sum;
  }

  SUREKERN_HOST_DEVICE void add_to_delta(double product) {
    const double exact = delta + product;
    delta = float(exact);
    delta_rest = float(exact - delta);
  }
};

/// A tile of rows that a pass owns, and the rows of the other pair that it meets: a band across S.
template <class Int>
struct Band {
  /// It meets `heads` query heads, from `head` on.
  Int number, index, head, heads, kv_head;
  /// `rows` get a gradient, from `first_row` to the sequence's end.
  Int first_row, rows;
  /// Counted from `first_row`. The rest meet nothing, may hold NaN, and get 0.
  Interval<Int> live;
  /// The same of the other pair, and those of them that this tile meets.
  Interval<Int> others, met;
  /// The first row's window. Each later row's is one further on.
  Interval<Int> reach;
  /// For these others the mask need not be read.
  Interval<Int> clear;
  /// Row r is `position + r - other` from another row, give or take the sign.
  int64_t position;
  /// False if a length is out of range. The gradients are then NaN.
  bool valid;

  SUREKERN_HOST_DEVICE Interval<Int> visible(Int row) const { return met.within(reach.shifted(row)); }

  SUREKERN_HOST_DEVICE Interval<Int> visible_to_all(Int row, Int count) const {
    return met.within({reach.begin + row + count - 1, reach.end + row});
  }

  SUREKERN_HOST_DEVICE float blank() const { return valid ? 0 : kNaN; }
};

struct GradientProblem : AttentionProblem {
  Strided<4> grad_out, grad_q, grad_k, grad_v;
  Strided<3> grad_lse;
  Strided<1> grad_sinks;
  Packing key_packing;
  /// (batch, H, Lq), in scratch memory.
  RowTerms* terms;
  /// The weights then sum to less than 1, and only `out` can tell delta.
  bool has_other_keys;

  /// Member 0 is q or k, and member 1 is dO or v.
  SUREKERN_HOST_DEVICE const Strided<4>& pair(bool of_keys, int member) const {
    return of_keys ? (member == 0 ? k : v) : (member == 0 ? q : grad_out);
  }
  SUREKERN_HOST_DEVICE const Strided<4>& gradient(bool of_keys, int member) const {
    return of_keys ? (member == 0 ? grad_k : grad_v) : grad_q;
  }
  SUREKERN_HOST_DEVICE int size(int member) const { return member == 0 ? head_size : value_size; }
  SUREKERN_HOST_DEVICE int64_t length(bool of_keys) const { return of_keys ? k_length : q_length; }
  SUREKERN_HOST_DEVICE int64_t head_count(bool of_keys) const { return of_keys ? kv_heads : heads; }

  SUREKERN_HOST_DEVICE int64_t term_count() const { return batch * heads * q_length; }
  SUREKERN_HOST_DEVICE RowTerms& terms_of(int64_t index, int64_t head, int64_t row) const {
    return terms[(index * heads + head) * q_length + row];
  }

  /// They lack only dO . out.
  SUREKERN_HOST_DEVICE RowTerms terms_from_lse(int64_t index, int64_t head, int64_t row) const {
    const float total = *lse.at<const float>(index, row, head);
    const float of_lse = grad_lse ? *grad_lse.at<const float>(index, row, head) : 0.0f;
    return total == -kInfinity ? RowTerms{} : RowTerms{total, -of_lse};
  }

  /// At the end of `Pass::terms`. `products` is rowsum(P * dP), and `weights` is rowsum(P).
  template <class T>
  SUREKERN_HOST_DEVICE void set_terms(const Band<int64_t>& band, int row, double weights,
                                      double products) const {
    const int64_t query = band.first_row + row;
    RowTerms found = terms_from_lse(band.index, band.head, query);
    if (!has_other_keys) {
      const double sum = found.take_sum(weights, sink(band.head));
      if (products != 0) found.add_to_delta(products / sum);
    } else if (found.lse != kInfinity) {
      double product = 0;
      for (int column = 0; column < value_size; ++column) {
        product += double(to_float(*out.at<const T>(band.index, query, band.head, column))) *
                   to_float(*grad_out.at<const T>(band.index, query, band.head, column));
      }
      found.add_to_delta(product);
    }
    terms_of(band.index, band.head, query) = found;
  }

  /// How many query heads of a band a pass works through.
  SUREKERN_HOST_DEVICE int64_t heads_to_meet(const Band<int64_t>& band, Pass pass) const {
    return pass == Pass::terms && has_other_keys ? 0 : band.heads;
  }

  /// What a head's query `number`, counted through the batch, adds to its sink's gradient.
  SUREKERN_HOST_DEVICE double sink_term(int64_t head, int64_t number) const {
    const Division place = divide(number, q_length);
    const RowTerms& row = terms_of(place.quotient, head, place.remainder);
    return -row.weight_of_sink(sink(head)) * row.share * (double(row.delta) + row.delta_rest);
  }

  /// As `query_tiles`, for either pair.
  SUREKERN_HOST_DEVICE int64_t tiles(bool of_keys, int tile_rows) const {
    if (!of_keys) return query_tiles(tile_rows);
    return is_packed() ? key_packing.tiles(tile_rows) : ceil_div<int64_t>(k_length, tile_rows);
  }

  /// `head` is of the pair that is owned. Some tiles have no rows.
  template <class Int>
  SUREKERN_HOST_DEVICE Band<Int> band(bool of_keys, int64_t index, int64_t head, int64_t tile,
                                      int tile_rows) const {
    const Packing::Place found =
        is_packed() ? (of_keys ? key_packing : packing).place(tile, tile_rows) : Packing::Place{index, tile};
    const Sequence of = sequence(found.number);
    const Interval<int64_t> queries = of.seeing().shifted(of.first_row);
    const Interval<int64_t> rows = !of_keys      ? Interval<int64_t>{of.first_row, of.first_row + of.rows}
                                   : is_packed() ? key_packing.tokens_of(found.number)
                                                 : Interval<int64_t>{0, k_length};
    const int64_t first = rows.begin + found.tile * tile_rows, shift = of.position - of.first_row;
    const Interval<int64_t> others = of_keys ? queries : of.keys;
    const Interval<int64_t> reach =
        of_keys ? Interval<int64_t>{1 - of.reach.end, 1 - of.reach.begin}.shifted(first + of.first_row)
                : of.reach.shifted(first - of.first_row);
    const Interval<int> live = in_tile(of_keys ? of.keys : queries, first, tile_rows);
    const Int group = Int(divide(heads, kv_heads).quotient);

    Band<Int> band;
    band.number = Int(of.number);
    band.index = Int(of.index);
    band.head = of_keys ? Int(head) * group : Int(head);
    band.heads = of_keys ? group : 1;
    band.kv_head = Int(of_keys ? head : divide(head, group).quotient);
    band.first_row = Int(first);
    band.rows = Int(greater<int64_t>(rows.end - first, 0));
    band.live = {live.begin, live.end};
    band.others = {Int(others.begin), Int(others.end)};
    band.reach = {Int(lesser(reach.begin, others.end)), Int(lesser(reach.end, others.end))};
    band.met = band.others.within({band.reach.begin + live.begin, band.reach.end + live.end - 1});
    if (live.empty() || band.met.empty()) band.met = {0, 0};
    band.clear = band.others;
    band.position = of_keys ? first - shift : first + shift;
    band.valid = of.valid;
    return band;
  }
};

}  // namespace surekern::detail::fmha
