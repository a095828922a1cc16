# The headers, instantiated for the wheel.

add_library(surekern_kernels INTERFACE)

# Gives a library the function `surekern_fill_<name>`, which puts its kernels into the table.
function(add_fill target name device)
  list(TRANSFORM families REPLACE ".+" "fill_\\0<Device>" OUTPUT_VARIABLE fills)
  list(JOIN fills "," fills)
  add_library(${target}_fill OBJECT fill.cpp)
  target_compile_definitions(${target}_fill PRIVATE
    SUREKERN_FILL=surekern_fill_${name} SUREKERN_FILLED_DEVICE=${device} "SUREKERN_FAMILIES=${fills}")
  target_link_libraries(${target}_fill PRIVATE surekern_options)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_fill>)
endfunction()

# Each CUDA kernel is a unit of its own, so that a change to one rebuilds little else.
set(cuda_units
  conv1d/backward conv1d/ends conv1d/across_channels conv1d/along_time conv1d/step
  fmha/general fmha/backward/general fmha/append fmha/merge scan/recurrent scan/backward/general
  scan topp rope activation conv1d fmha norm)
# The slowest are one for each type.
set(float_units fmha/portable fmha/backward/portable norm/backward norm/buffered norm/resident topp/rows
  scan/backward/narrow)
set(Float16_units fmha/hopper fmha/decoding fmha/backward/hopper scan/chunked scan/step
  scan/backward/walks scan/backward/spans ${float_units})
set(BFloat16_units ${Float16_units})

# Turns a list of units into the files of those whose family is built.
function(to_sources units)
  list(JOIN families "|" chosen)
  list(FILTER ${units} INCLUDE REGEX "^(${chosen})(/|$)")
  list(TRANSFORM ${units} REPLACE ".+" "cuda/\\0.cu")
  set(${units} ${${units}} PARENT_SCOPE)
endfunction()

# The CUDA units take longest, so they come first.
if(with_cuda)
  to_sources(cuda_units)
  add_library(surekern_cuda STATIC ${cuda_units} cuda/runtime.cu)
  add_fill(surekern_cuda cuda Cuda)
  foreach(type BFloat16 Float16 float)
    to_sources(${type}_units)
    if(${type}_units)
      set(target surekern_cuda_${type})
      add_library(${target} OBJECT ${${type}_units})
      target_compile_definitions(${target} PRIVATE SUREKERN_ELEMENT=${type})
      target_link_libraries(${target} PRIVATE surekern_options)
      target_sources(surekern_cuda PRIVATE $<TARGET_OBJECTS:${target}>)
    endif()
  endforeach()
else()
  add_library(surekern_cuda STATIC cuda/absent.cpp)
endif()
target_link_libraries(surekern_cuda PRIVATE surekern_options)
target_link_libraries(surekern_kernels INTERFACE surekern_cuda)

list(TRANSFORM families REPLACE ".+" "cpu/\\0.cpp" OUTPUT_VARIABLE cpu_sources)
foreach(name IN LISTS instruction_sets)
  set(target surekern_${name})
  add_library(${target} SHARED ${cpu_sources})
  add_fill(${target} ${name} Cpu)
  # Fused operations are written out, so that the compiler's choices cannot change a result.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno ${${name}_flags})
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cpu/exports.map)
  target_link_libraries(${target} PRIVATE surekern_options OpenMP::OpenMP_CXX)
  target_link_libraries(surekern_kernels INTERFACE ${target})
  target_compile_definitions(surekern_kernels INTERFACE SUREKERN_BUILDS_${name})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endforeach()
