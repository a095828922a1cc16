// The one function that g++ 12's headers call here and manylinux_2_28's libstdc++ lacks.
//
// The rest stays the system's. A static copy would be a second runtime for exceptions, beside the one with
// which nanobind's backend catches ours.
#include <new>

namespace std {
[[noreturn]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
