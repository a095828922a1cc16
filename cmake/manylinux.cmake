# What `make wheel` adds, beside its compiler for glibc 2.28, so that the wheel needs nothing newer.

# The wheel brings an OpenMP runtime, for a system that has none. It keeps its name, as PyTorch's copy does, so
# a process loads only the first of the two. auditwheel would rename it, and two pools of threads would spin on
# the same cores. It is of a recent release, because libraries that are loaded later may get it too.
set(openmp_runtime ${PROJECT_BINARY_DIR}/cpp/libgomp.so.1)
add_custom_command(OUTPUT ${openmp_runtime} DEPENDS ${OpenMP_gomp_LIBRARY}
  COMMAND ${CMAKE_STRIP} -o ${openmp_runtime} ${OpenMP_gomp_LIBRARY})
add_custom_target(openmp_runtime DEPENDS ${openmp_runtime})
install(PROGRAMS ${openmp_runtime} DESTINATION lib)

add_library(surekern_old_libstdcxx STATIC cpp/old_libstdcxx.cpp)
add_dependencies(surekern_old_libstdcxx openmp_runtime)
target_link_libraries(surekern_options INTERFACE surekern_old_libstdcxx)
