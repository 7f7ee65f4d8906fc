# A project of its own, which knows flag_gems only as installed.
cmake_minimum_required(VERSION 3.25)
project(Multiply LANGUAGES CXX)

find_package(FlagGems 0.1 CONFIG REQUIRED)
add_executable(multiply multiply.cpp)
target_link_libraries(multiply PRIVATE FlagGems::flag_gems)
