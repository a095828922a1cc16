// The limits of each kind of GPU.
#pragma once

#include "expect.h"
#include "surekern/core/device.h"

struct Card {
  const char* name;
  surekern::detail::GpuFacts gpu;
};

// From 10.0 on, a card has clusters only if the kernels were built for it, and not from sm_80's PTX.
constexpr Card kCards[] = {
    {"8.0, A100", {108, 163 << 10, 40 << 20, false, false}},
    {"8.6, A10", {72, 99 << 10, 6 << 20, false, false}},
    {"8.9, L4", {58, 99 << 10, 48 << 20, false, false}},
    {"9.0, H100", {132, 227 << 10, 50 << 20, true, true}},
    {"9.0 from PTX", {132, 227 << 10, 50 << 20, false, false}},
    {"10.0, B200", {148, 227 << 10, 126 << 20, true, false}},
    {"10.0 from PTX", {148, 227 << 10, 126 << 20, false, false}},
    {"12.0, RTX 5090", {170, 99 << 10, 96 << 20, true, false}},
    {"12.0 from PTX", {170, 99 << 10, 96 << 20, false, false}},
};
