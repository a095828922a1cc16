#pragma once

#include "kernels.h"
#include "surekern/scan.cuh"

template <class Device>
void surekern::compiled::fill_scan(Kernels& kernels) {
  kernels.selective_scan.on(Device{}) = selective_scan;
  kernels.selective_state_update.on(Device{}) = selective_state_update;
  kernels.gated_delta_rule.on(Device{}) = gated_delta_rule;
  kernels.gated_delta_update.on(Device{}) = gated_delta_update;
  kernels.selective_scan_backward.on(Device{}) = selective_scan_backward;
  kernels.gated_delta_rule_backward.on(Device{}) = gated_delta_rule_backward;
}
