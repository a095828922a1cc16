# An outside project, as a user of the installed headers would write it.
cmake_minimum_required(VERSION 3.18)
project(user_program LANGUAGES CXX)
find_package(surekern 0.1 CONFIG REQUIRED)
add_executable(user_program user_program.cpp)
target_link_libraries(user_program PRIVATE surekern::surekern)
target_compile_options(user_program PRIVATE -Wall -Wextra -Werror)
