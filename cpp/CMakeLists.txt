# The headers, instantiated for the wheel.

add_library(surekern_kernels INTERFACE)

# Builds units that instantiate a kernel for the one type SUREKERN_ELEMENT.
function(add_element_type type)
  set(target surekern_cuda_${type})
  add_library(${target} OBJECT ${ARGN})
  target_compile_definitions(${target} PRIVATE SUREKERN_ELEMENT=${type})
  target_link_libraries(${target} PRIVATE surekern_options)
  target_sources(surekern_cuda PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# Each kernel is a unit of its own, so that a change to one rebuilds little else. The slowest are one for each
# type. The CUDA units take longest, so they come first.
if(with_cuda)
  add_library(surekern_cuda STATIC
    cuda/conv1d/backward.cu cuda/conv1d/ends.cu cuda/conv1d/across_channels.cu cuda/conv1d/along_time.cu
    cuda/conv1d/step.cu cuda/fmha/general.cu cuda/fmha/backward/general.cu cuda/fmha/append.cu cuda/fmha/merge.cu
    cuda/topp.cu cuda/conv1d.cu cuda/fmha.cu cuda/norm.cu cuda/runtime.cu)
  set(norms cuda/norm/backward.cu cuda/norm/staged.cu cuda/norm/resident.cu)
  set(on_tensor_cores cuda/fmha/hopper.cu cuda/fmha/portable.cu cuda/fmha/decoding.cu
    cuda/fmha/backward/hopper.cu cuda/fmha/backward/portable.cu)
  add_element_type(BFloat16 ${on_tensor_cores} ${norms})
  add_element_type(Float16 ${on_tensor_cores} ${norms})
  add_element_type(float ${norms})
else()
  add_library(surekern_cuda STATIC cuda/absent.cpp)
endif()
target_link_libraries(surekern_cuda PRIVATE surekern_options)
target_link_libraries(surekern_kernels INTERFACE surekern_cuda)

function(add_instruction_set name)
  set(target surekern_${name})
  add_library(${target} SHARED cpu/fmha.cpp cpu/norm.cpp cpu/conv1d.cpp cpu/topp.cpp cpu/kernels.cpp)
  target_compile_definitions(${target} PRIVATE SUREKERN_FILL=surekern_fill_${name})
  # Fused operations are written out, so that the compiler's choices cannot change a result.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cpu/exports.map)
  target_link_libraries(${target} PRIVATE surekern_options OpenMP::OpenMP_CXX)
  target_link_libraries(surekern_kernels INTERFACE ${target})
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
