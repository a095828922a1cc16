// Products of a warpgroup's 64 rows with what the walks have kept. With `kOnHopper` they are wgmma, and
// otherwise each warp finds its own 16 rows.
#pragma once

#include "surekern/cuda/wgmma.cuh"
#include "surekern/scan/chunked/kept.cuh"

namespace surekern::detail::scan {

/// The left operand, for each slice of channels. Without `has_low` the lower parts are 0.
template <int kSlices>
struct PanelRows {
  Fine slices[kSlices];
  bool has_low;
};

template <bool kOnHopper>
struct KeptProducts {
  /// sums += left * right^T. A warp needs only the columns up to its own rows, which begin at `row`.
  template <int kSlices>
  static SUREKERN_DEVICE void add_with_values(Accumulator<64>& sums, PanelRows<kSlices>& left,
                                              const KeptStrips<64> (&right)[kSlices],
                                              [[maybe_unused]] int row) {
    if constexpr (kOnHopper) {
      multiply<true, 2>(sums, left, [&](int slice, int part) {
        return wgmma::plain_descriptor(right[slice].rows[2 * part], sizeof right[slice].rows[0], 128);
      });
    } else {
#pragma unroll
      for (int column = 0; column < 64; column += 16) {
        if (column <= row)
          add_block(sums.values + column / 2, left,
                    [&](int slice) { return right[slice].template load<true>(column); });
      }
    }
  }

  /// left * right, for `kCount` entries from `first` on.
  template <int kCount, class Slice, int kSlices>
  static SUREKERN_DEVICE Accumulator<kCount> with_state(PanelRows<kSlices>& left, const Slice* right,
                                                        int first) {
    Accumulator<kCount> sums;
    sums.clear();
    if constexpr (kOnHopper) {
      multiply<false, Slice::kTerms>(sums, left, [&](int slice, int part) {
        return wgmma::plain_descriptor(right[slice].words[part][first / 16], 128, 256);
      });
    } else {
#pragma unroll
      for (int entry = 0; entry < kCount; entry += 16)
        add_block(sums.values + entry / 2, left,
                  [&](int slice) { return right[slice].load_transposed(first + entry); });
    }
    return sums;
  }

  /// sums += left * right, on Hopper only.
  template <int kSlices, int kColumns>
  static SUREKERN_DEVICE void add_with_tile(Accumulator<kColumns>& sums, PanelRows<kSlices>& left,
                                            const SwizzledTile<16 * kSlices, kColumns>& right) {
    multiply<false, 1>(sums, left, [&](int slice, int) { return wgmma::rows_of(right, 16 * slice); });
  }

 private:
  template <bool kFlips, int kRightParts, int kColumns, int kSlices, class Describe>
  static SUREKERN_DEVICE void multiply(Accumulator<kColumns>& sums, PanelRows<kSlices>& left,
                                       Describe describe) {
    const auto add = [&](Coarse& operand, int slice, int part) {
      wgmma::multiply<BFloat16, kFlips>(sums.values, operand.elements.words, describe(slice, part), true);
    };
    const auto run = [&](auto has_low) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        pin(left.slices[slice].high.elements);
        if constexpr (decltype(has_low)::value) pin(left.slices[slice].low.elements);
      }
      pin(sums);
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int part = 0; part < kRightParts; ++part) add(left.slices[slice].high, slice, part);
        if constexpr (decltype(has_low)::value) add(left.slices[slice].low, slice, 0);
      }
      wgmma::commit();
      wait_for_products<0>();
      pin(sums);
    };
    left.has_low ? run(std::true_type{}) : run(std::false_type{});
  }

  template <int kSlices, class Load>
  static SUREKERN_DEVICE void add_block(float* sums, const PanelRows<kSlices>& left, Load load) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto right = load(slice);
      add_outer(sums, left.slices[slice].high, right);
      if (!left.has_low) continue;
      if constexpr (std::is_same_v<decltype(right), const Fine>) {
        add_outer(sums, left.slices[slice].low, right.high);
      } else {
        add_outer(sums, left.slices[slice].low, right);
      }
    }
  }
};

}  // namespace surekern::detail::scan
