# The headers, instantiated for the wheel.

add_library(surekern_kernels INTERFACE)

# The CUDA units take longest, so they come first.
if(with_cuda)
  add_library(surekern_cuda STATIC
    cuda/fmha/hopper_bfloat16.cu cuda/fmha/hopper_float16.cu
    cuda/fmha/portable_bfloat16.cu cuda/fmha/portable_float16.cu
    cuda/fmha/decoding_bfloat16.cu cuda/fmha/decoding_float16.cu
    cuda/fmha/backward_bfloat16.cu cuda/fmha/backward_float16.cu
    cuda/norm/bfloat16.cu cuda/norm/float16.cu
    cuda/norm/backward_bfloat16.cu cuda/norm/backward_float16.cu
    cuda/conv1d/backward.cu cuda/conv1d.cu cuda/fmha.cu cuda/norm.cu cuda/topp.cu cuda/runtime.cu)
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
