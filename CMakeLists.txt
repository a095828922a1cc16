cmake_minimum_required(VERSION 3.26)
project(surekern VERSION 0.1.0 LANGUAGES CXX)

# The library is its headers. Link OpenMP::OpenMP_CXX beside it for threads on the CPU.
add_library(surekern INTERFACE)
add_library(surekern::surekern ALIAS surekern)
target_include_directories(surekern INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:include>)
target_compile_features(surekern INTERFACE cxx_std_17)

if(PROJECT_IS_TOP_LEVEL)
  include(CMakePackageConfigHelpers)
  set(config_folder share/cmake/surekern)
  write_basic_package_version_file(surekernConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
  install(DIRECTORY include/surekern DESTINATION include)
  install(TARGETS surekern EXPORT surekern)
  install(EXPORT surekern NAMESPACE surekern:: FILE surekernConfig.cmake DESTINATION ${config_folder})
  install(FILES ${PROJECT_BINARY_DIR}/surekernConfigVersion.cmake DESTINATION ${config_folder})
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  include(cmake/cuda.cmake)
  include(cmake/selection.cmake)
  include(cmake/options.cmake)
  if(SUREKERN_MANYLINUX)
    include(cmake/manylinux.cmake)
  endif()
  add_subdirectory(cpp)
  add_subdirectory(bindings)
endif()
