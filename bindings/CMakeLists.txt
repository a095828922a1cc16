find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# dlpack.h comes with the apache-tvm-ffi package, which is located without being imported.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.util import find_spec; print(find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(dlpack_folder dlpack/dlpack.h HINTS ${tvm_ffi_folder}/include NO_CACHE)
if(NOT dlpack_folder)
  message(FATAL_ERROR "dlpack/dlpack.h was not found. Install the build requirement apache-tvm-ffi.")
endif()

nanobind_add_module(_core BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
  signatures.cpp module.cpp backends.cpp call.cpp caster.cpp function.cpp huge_pages.cpp sampler.cpp shortcut.cpp)
target_include_directories(_core SYSTEM PRIVATE ${dlpack_folder})
target_link_libraries(_core PRIVATE surekern_options surekern_kernels OpenMP::OpenMP_CXX)
# The static CUDA runtime must not be confused with the one that a framework has loaded.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)

set(architectures "")
if(with_cuda)
  string(REPLACE ";" " " architectures "${SUREKERN_CUDA_ARCHITECTURES}")
endif()
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "SUREKERN_VERSION=\"${PROJECT_VERSION}\";SUREKERN_CUDA_ARCHITECTURES=\"${architectures}\"")

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION .)
# A build with sanitizers cannot be imported to make the stub, and leaves it out.
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION . OPTIONAL)
