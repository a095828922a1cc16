// What each instruction set does in its own way, against the scalar code and double precision.
#include <cmath>
#include <cstring>
#include <vector>

#include "expect.h"
#include "surekern/cpu/lanes.h"
#include "surekern/cpu/parallel.h"

using namespace surekern;
using namespace surekern::detail;

/// NaNs may differ in their bits.
static bool same(float a, float b) {
  return bit_cast<uint32_t>(a) == bit_cast<uint32_t>(b) || (a != a && b != b);
}

template <class T>
static void test_conversions() {
  using Bits = decltype(T::bits);
  std::vector<float> floats{kInfinity, -kInfinity, kNaN, 3e38f, 65520, 1e-45f, -1e-40f};
  for (int first = 0; first < 1 << 8 * sizeof(Bits); first += kLanes) {
    T elements[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) elements[lane].bits = Bits(first + lane);
    const Floats loaded = load_vector(elements);
    for (int lane = 0; lane < kLanes; ++lane) {
      const float value = to_float(elements[lane]), next = to_float(T{Bits(first + lane + 1)});
      EXPECT(same(loaded[lane], value));
      const float tie = float((double(value) + next) / 2);
      floats.insert(floats.end(), {value, tie, std::nextafter(tie, value), std::nextafter(tie, next)});
    }
  }
  floats.resize(round_up<size_t>(floats.size(), kLanes));
  for (size_t first = 0; first < floats.size(); first += kLanes) {
    T stored[kLanes + 1];
    stored[kLanes].bits = 77;
    store_vector(stored, load_vector(&floats[first]));
    EXPECT(stored[kLanes].bits == 77);
    const Floats rounded = rounded_to<T>(load_vector(&floats[first]));
    for (int lane = 0; lane < kLanes; ++lane) {
      const float expected = to_float(from_float<T>(floats[first + lane]));
      EXPECT(same(to_float(stored[lane]), expected) && same(rounded[lane], expected));
    }
  }
}

static void test_lanes() {
  EXPECT(!any(Ints{}));
  Floats rows[kLanes], transposed[kLanes];
  for (int row = 0; row < kLanes; ++row) {
    EXPECT(any(lane_numbers() == row));
    transposed[row] = rows[row] = __builtin_convertvector(lane_numbers() + 100 * row, Floats);
    EXPECT(truncate(-0.75f - rows[row])[kLanes - 1] == 1 - kLanes - 100 * row);
  }
  transpose(transposed);
  const float first_sum = sum_lanes(rows[0]);
  EXPECT(first_sum == kLanes * (kLanes - 1) / 2);
  const Floats sums = sum_rows(rows);
  for (int row = 0; row < kLanes; ++row) {
    EXPECT(sums[row] == first_sum + 100 * row * kLanes);
    for (int lane = 0; lane < kLanes; ++lane) EXPECT(transposed[row][lane] == 100 * lane + row);
  }
  const Floats nan = broadcast(kNaN), one = broadcast(1);
  EXPECT(maximum(nan, one)[0] == 1 && minimum(nan, one)[0] == 1);
  EXPECT(std::isnan(maximum(one, nan)[0]) && std::isnan(minimum(one, nan)[0]));
}

static void test_arithmetic() {
#ifdef __FP_FAST_FMAF
  const Floats near_one = broadcast(1 + 0x1p-20f);
  EXPECT(multiply_add(near_one, near_one, broadcast(-1))[0] == 0x1p-19f + 0x1p-40f);
#endif
  for (float x = -120; x < 120; x += 0.0137f) {
    EXPECT(std::abs(power_of_two(broadcast(x))[kLanes - 1] / std::exp2(double(x)) - 1) < 3e-7);
    EXPECT(std::abs(hyperbolic_tangent(broadcast(x / 16))[kLanes - 1] / std::tanh(x / 16.0) - 1) < 1e-6);
  }
  EXPECT(power_of_two(broadcast(-kInfinity))[0] == 0 && std::isnan(power_of_two(broadcast(kNaN))[0]));
}

/// Flushing subnormals, rounding towards zero, and on Arm the float16 that has no infinity.
static void set_odd_float_mode() {
#ifdef __aarch64__
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{0x5c00000}) : "memory");
#else
  __builtin_ia32_ldmxcsr(0xffc0);
#endif
}

static void test_float_mode() {
  static volatile float tiny = 1e-20f, large = 1e5f, three = 3;
  struct Results {
    float product, narrowed, third;
  };
  const auto compute = [] {
    return Results{tiny * tiny, rounded_to<Float16>(broadcast(large))[0], 1 / three};
  };
  Results inside{};
  set_odd_float_mode();
  EXPECT(parallel_for(Cpu{}, {1, 1}, [&](int64_t, float*) { inside = compute(); }));
  EXPECT(bit_cast<uint32_t>(inside.product) != 0 && inside.narrowed == kInfinity);
  EXPECT(inside.third == 0x1.555556p-2f);
  const Results after = compute();
  EXPECT(bit_cast<uint32_t>(after.product) == 0 && after.third == 0x1.555554p-2f);
}

int main() {
  test_conversions<Float16>();
  test_conversions<BFloat16>();
  test_conversions<Float8>();
  test_lanes();
  test_arithmetic();
  test_float_mode();
  return failures != 0;
}
