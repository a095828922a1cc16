# A project of its own, as a user would write it. Tell it where surekern is in one of three ways:
#
#   -DCMAKE_PREFIX_PATH=PREFIX   after `cmake --install` of surekern
#   -Dsurekern_DIR=FOLDER        the wheel's copy, from sk.get_cmake_dir()
#   -DSUREKERN_ARCHIVE=URL       an archive of the source, which FetchContent downloads
cmake_minimum_required(VERSION 3.26)
project(surekern_examples LANGUAGES CXX)

if(SUREKERN_ARCHIVE)
  include(FetchContent)
  FetchContent_Declare(surekern URL ${SUREKERN_ARCHIVE})
  FetchContent_MakeAvailable(surekern)
else()
  find_package(surekern 0.1 CONFIG REQUIRED)
endif()

add_executable(on_cpu on_cpu.cpp)
target_link_libraries(on_cpu PRIVATE surekern::surekern)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  target_link_libraries(on_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "90a has the fastest kernels for an H100")
  enable_language(CUDA)
  add_executable(on_gpu on_gpu.cu)
  target_link_libraries(on_gpu PRIVATE surekern::surekern)
endif()
