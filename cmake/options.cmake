# What every compiled target of the wheel shares.
option(SUREKERN_STRICT "Make warnings, register spills and ptxas's performance notices errors" OFF)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(surekern_options INTERFACE)
target_link_libraries(surekern_options INTERFACE surekern)
target_include_directories(surekern_options INTERFACE ${CMAKE_CURRENT_LIST_DIR}/../cpp)
target_compile_options(surekern_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
if(SUREKERN_STRICT)
  target_compile_options(surekern_options INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror>
    $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings -Xptxas=--warn-on-spills>)
  # Around a compiler cache, which repeats the notices of what it has stored.
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/refuse-ptxas-notices.sh)
endif()
